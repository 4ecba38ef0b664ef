"""Healthy runs whose loss rises or leaps by design. None of them should sound the alarm.

Each is written once, as batches and a loss, and runs under ``tw.watch`` and under ``tw.Trainer``.
"""

import copy
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, lr_scheduler

import trainwidget as tw

from . import cases


@dataclass
class Task:
    model: nn.Module
    optimizer: Any
    batches: Iterator
    loss: Callable | None = None
    step: Callable | None = None  # in place of the loss, it makes the update itself


def mlp(*widths: int) -> nn.Module:
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class CartPole:
    """The equations of Barto et al. (1983). ``reward`` is for each step, ``fall`` for the last."""

    def __init__(self, reward: float = 1, fall: float = 0) -> None:
        self.reward, self.fall = reward, fall
        self.reset()

    def reset(self) -> None:
        self.state, self.age = [random.uniform(-0.05, 0.05) for _ in range(4)], 0

    def step(self, action: int) -> tuple[float, list[float], bool]:
        x, speed, angle, spin = self.state
        push = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
        turn = 9.8 * math.sin(angle) - math.cos(angle) * push
        turn /= 0.5 * (4 / 3 - 0.1 * math.cos(angle) ** 2 / 1.1)
        changes = speed, push - 0.05 * turn * math.cos(angle) / 1.1, spin, turn
        self.state = after = [a + 0.02 * b for a, b in zip(self.state, changes, strict=True)]
        fell, self.age = abs(x) > 2.4 or abs(angle) > 0.21, self.age + 1
        if fell or self.age == 500:
            self.reset()
        return self.reward + fell * self.fall, after, fell


def dqn(lr=1e-3, sync=50, criterion=functional.mse_loss, size=64, **rewards) -> Task:
    model, world, memory = mlp(4, 64, 64, 2), CartPole(**rewards), deque(maxlen=5000)
    target = copy.deepcopy(model)

    def batches():
        for step in itertools.count():
            state, explores = world.state, random.random() < max(1 - step / 1000, 0.05)
            with torch.no_grad():
                action = random.randrange(2) if explores else model(torch.tensor(state)).argmax()
            memory.append((state, int(action), *world.step(int(action))))
            if step % sync == 0:
                target.load_state_dict(model.state_dict())
            if len(memory) >= size:
                yield [*map(torch.tensor, zip(*random.sample(memory, size), strict=True))]

    def loss(model, batch):
        states, actions, rewards, afters, ends = batch
        with torch.no_grad():
            wanted = rewards + 0.99 * target(afters).max(1).values * ~ends
        return criterion(model(states).gather(1, actions[:, None])[:, 0], wanted)

    return Task(model, Adam(model.parameters(), lr), batches(), loss)


def ppo(lr=1e-3, size=64, entropy=0.01, gamma=0.99, **rewards) -> Task:
    model = nn.ModuleDict({"actor": mlp(4, 32, 32, 2), "critic": mlp(4, 32, 32, 1)})
    world = CartPole(**rewards)

    def batches():
        while True:
            rollout, later, returns = [], 0.0, []
            with torch.no_grad():
                for _ in range(256):
                    state, logs = world.state, model.actor(torch.tensor(world.state)).log_softmax(0)
                    action = int(random.random() < logs[1].exp())
                    rollout.append((state, action, logs[action].item(), *world.step(action)))
                for *_, reward, _, fell in reversed(rollout):
                    returns.insert(0, later := reward + gamma * later * (not fell))
                columns = [*map(torch.tensor, [*zip(*rollout, strict=True)][:3])]
                gains = (returns := torch.tensor(returns)) - model.critic(columns[0])[:, 0]
            columns += [returns, (gains - gains.mean()) / gains.std()]
            for _ in range(8):
                for rows in torch.randperm(256).split(size):
                    yield [each[rows] for each in columns]

    def loss(model, batch):
        states, actions, before, returns, gains = batch
        policy = torch.distributions.Categorical(logits=model.actor(states))
        ratios = (policy.log_prob(actions) - before).exp()
        gain = torch.minimum(ratios * gains, ratios.clamp(0.8, 1.2) * gains).mean()
        error = functional.mse_loss(model.critic(states)[:, 0], returns)
        return error / 2 - gain - entropy * policy.entropy().mean()

    return Task(model, Adam(model.parameters(), lr), batches(), loss)


def digit_batches(size: int = 32) -> Iterator:
    (x, y), _ = cases.digits()
    while True:
        for rows in torch.randperm(len(y)).split(size):
            yield x[rows], y[rows]


def gan(kind="logistic", lr=2e-4, judge_lr=2e-4, set_to_none=True) -> Task:
    model = nn.ModuleDict({"maker": mlp(8, 64, 64, 64), "judge": mlp(64, 64, 64, 1)})
    rates = {"judge": judge_lr, "maker": lr}
    optimizers = {name: Adam(model[name].parameters(), rates[name], (0.5, 0.999)) for name in rates}
    cost = {
        "logistic": lambda score: functional.softplus(-score).mean(),
        "hinge": lambda score: (1 - score).relu().mean(),
        "squares": lambda score: (1 - score).square().mean(),
        "wasserstein": lambda score: -score.mean(),
    }[kind]

    def update(name, loss):
        model.zero_grad(set_to_none), loss.backward(), optimizers[name].step()
        return loss.detach()

    def step(model, batch):
        real, fake = 2 * batch[0] - 1, model.maker(torch.randn(len(batch[0]), 8)).tanh()
        judge = cost(model.judge(real)) + cost(-model.judge(fake.detach()))
        if kind == "wasserstein":
            between = real.lerp(fake.detach(), torch.rand(len(real), 1)).requires_grad_()
            (slopes,) = torch.autograd.grad(model.judge(between).sum(), between, create_graph=True)
            judge = judge + 10 * (slopes.norm(dim=1) - 1).square().mean()
        judge = update("judge", judge)
        return {"judge_loss": judge, "maker_loss": update("maker", cost(model.judge(fake)))}

    return Task(model, optimizers, digit_batches(), step=step)


def diffusion(lr=1e-3, size=32, weighted=False, zero_init=False) -> Task:
    """``weighted`` predicts the image, with each error times its signal-to-noise ratio."""
    model, signal = mlp(65, 128, 128, 64), (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    if zero_init:
        nn.init.zeros_(model[-1].weight)

    def loss(model, batch):
        times, noise = torch.randint(1000, (len(batch[0]), 1)), torch.randn_like(batch[0])
        share = signal[times]
        noisy = share.sqrt() * batch[0] + (1 - share).sqrt() * noise
        guess = model(torch.cat([noisy, times / 1000], 1))
        errors = (guess - (batch[0] if weighted else noise)).square()
        return (errors * share / (1 - share) if weighted else errors).mean()

    return Task(model, Adam(model.parameters(), lr), digit_batches(size), loss)


def longer_sums(length: Callable[[int], int], lr=3e-3) -> Task:
    """A curriculum: the sum of ever more numbers."""
    model = mlp(32, 64, 1)

    def batches():
        for step in itertools.count():
            x = torch.rand(32, 32) * (torch.arange(32) < length(step))
            yield x, x.sum(1, keepdim=True)

    def loss(model, batch):
        return functional.mse_loss(model(batch[0]), batch[1])

    return Task(model, Adam(model.parameters(), lr), batches(), loss)


def classifier(optimize, schedule=None, harder=lambda step, x, y: (x, y)) -> Task:
    model = mlp(64, 64, 64, 10)
    optimizer = optimize(model.parameters())
    scheduler = schedule and schedule(optimizer)

    def batches():
        for step, (x, y) in enumerate(digit_batches()):
            if scheduler and step:
                scheduler.step()
            yield harder(step, x, y)

    def loss(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    return Task(model, optimizer, batches(), loss)


def more_classes(step, x, y):
    return x, y.clamp(max=1 + 2 * (step // 150))


def more_noise(step, x, y):
    return x + step // 200 * 0.7 * torch.randn_like(x), y


def other_labels(step, x, y):
    return x, (y + step // 300) % 10


def sgd(lr):
    return partial(SGD, lr=lr, momentum=0.9)


def restarts(period, growth=1):
    return partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=period, T_mult=growth)


def cycles(low, high, steps):
    return partial(lr_scheduler.CyclicLR, base_lr=low, max_lr=high, step_size_up=steps)


# The thresholds were chosen on the first half.
HALVES = {
    "tuning": {
        "DQN": dqn,
        "DQN, Huber, rewards of 10": partial(dqn, criterion=functional.smooth_l1_loss, reward=10),
        "PPO": ppo,
        "PPO, small batches, no entropy bonus": partial(ppo, 3e-3, size=8, entropy=0),
        "GAN, a quicker judge": partial(gan, judge_lr=2e-3),
        "GAN, Wasserstein": partial(gan, "wasserstein", 1e-3, 1e-3, set_to_none=False),
        "diffusion, weighted": partial(diffusion, weighted=True),
        "curriculum, sums that double": partial(longer_sums, lambda step: 2 ** (step // 200)),
        "curriculum, more classes": partial(classifier, partial(Adam, lr=1e-2), None, more_classes),
        "restarts, SGD": partial(classifier, sgd(0.1), restarts(130)),
    },
    "held-out": {
        "DQN, quick, rare syncs": partial(dqn, 5e-3, sync=200, size=32),
        "DQN, a fall costs 100": partial(dqn, 5e-4, sync=20, fall=-100),
        "PPO, rewards of 0.1": partial(ppo, 1e-2, gamma=0.999, reward=0.1),
        "GAN, hinge": partial(gan, "hinge", 1e-4, 4e-4),
        "GAN, least squares": partial(gan, "squares", 2e-3, 2e-3, set_to_none=False),
        "diffusion, last layer at zero": partial(diffusion, 3e-3, size=4, zero_init=True),
        "curriculum, sums of 2 and then 20": partial(longer_sums, lambda n: 2 if n < 500 else 20),
        "curriculum, more noise": partial(classifier, sgd(0.02), None, more_noise),
        "restarts, Adam, new labels": partial(
            classifier, partial(Adam, lr=1e-2), restarts(33, 2), other_labels
        ),
        "restarts, a cyclic rate": partial(classifier, sgd(0.1), cycles(1e-3, 0.2, 100)),
    },
}


def under_watch(task: Task, steps: int) -> tw.Run:
    with tw.watch(task.optimizer, model=task.model, rescue=True, show=False) as run:
        for _ in run.steps(steps):
            batch = next(task.batches)
            if task.step:
                run.log(task.step(task.model, batch))
            else:
                loss = task.loss(task.model, batch)
                task.optimizer.zero_grad(), loss.backward(), task.optimizer.step()
                run.log(loss=loss)
    return run


def under_trainer(task: Task, steps: int) -> tw.Run:
    trainer = tw.Trainer(task.model, task.optimizer, forward=task.loss, step=task.step)
    return trainer.fit(task.batches, steps=steps, rescue=True, show=False)


def train(make: Callable[[], Task], loop: Callable, steps: int = 1200, seed: int = 0) -> tw.Run:
    random.seed(seed), torch.manual_seed(seed)
    return loop(make(), steps)
