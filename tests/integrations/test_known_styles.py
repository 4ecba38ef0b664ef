"""Loops in the styles of well-known programs. Each is exact once ``run.untracked`` is in state=."""

import pytest

from tests.fixtures import copies_are_dead, quiet_and_strict  # noqa: F401
from tests.integrations.cells import assert_same, can_be_reached, cell, copy_as_killed  # noqa: F401

STYLES = {
    "torchvision's reference": """
        import time
        from collections import defaultdict, deque
        from torch.optim import lr_scheduler, swa_utils

        class Smoothed:
            def __init__(self):
                self.window, self.total, self.count = deque(maxlen=4), 0.0, 0

            def update(self, value, n):
                self.window.append(value)
                self.total, self.count = self.total + value * n, self.count + n

        class MetricLogger:
            def __init__(self):
                self.meters = defaultdict(Smoothed)

            def log_every(self, iterable):
                i, end = 0, time.time()
                for item in iterable:
                    yield item
                    line = f"{i}/{len(iterable)} {time.time() - end}"
                    i, end = i + 1, time.time()

        def train_one_epoch(model, optimizer, data_loader, epoch, model_ema, scaler):
            model.train()
            metric_logger = MetricLogger()
            for i, (image, target) in metric_logger.log_every(run.enumerate(data_loader)):
                loss = F.cross_entropy(model(image), target)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                if i % 2 == 0:
                    model_ema.update_parameters(model)
                    if epoch < 1:
                        model_ema.n_averaged.fill_(0)
                metric_logger.meters["loss"].update(loss.item(), n=len(image))
                run.log(loss=loss)
            return metric_logger.meters["loss"].total + sum(metric_logger.meters["loss"].window)

        def main():
            global run
            warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=1)
            decay = lr_scheduler.CosineAnnealingLR(optimizer, 3)
            scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [1])
            average = lambda old, new, count: 0.9 * old + 0.1 * new
            model_ema = swa_utils.AveragedModel(model, use_buffers=True, avg_fn=average)
            scaler, total = torch.amp.GradScaler("cpu", growth_interval=4), 0
            with watch() as run:
                for epoch in run.epochs(4):
                    figure = train_one_epoch(model, optimizer, data, epoch, model_ema, scaler)
                    total += figure
                    scheduler.step()
                    checkpoint = {"model": model.state_dict(), "epoch": epoch}
                    if not run.in_trial:
                        torch.save(checkpoint, home / "checkpoint.pth")
            return [total, model_ema.module[0].bias.tolist()]

        result = main()
    """,
    "a word-level language model": """
        import time

        class Words(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.rnn = torch.nn.Embedding(20, 8), torch.nn.LSTM(8, 8)
                self.drop, self.decoder = torch.nn.Dropout(0.2), torch.nn.Linear(8, 20)

            def forward(self, words, hidden):
                output, hidden = self.rnn(self.drop(self.encoder(words)), hidden)
                return self.decoder(output).view(-1, 20), hidden

        model, corpus = Words(), torch.randint(20, (31, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr := 2.0)

        def get_batch(source, i):
            return source[i : i + 5], source[i + 1 : i + 6].view(-1)

        def evaluate():
            model.eval()
            with torch.no_grad():
                return F.cross_entropy(model(corpus[:-1], None)[0], corpus[1:].view(-1)).item()

        def train():
            model.train()
            total_loss, start_time = 0.0, time.time()
            hidden = torch.zeros(1, 4, 8), torch.zeros(1, 4, 8)
            for batch, i in run.enumerate(range(0, 30, 5)):
                words, targets = get_batch(corpus, i)
                model.zero_grad()
                hidden = tuple(each.detach() for each in hidden)
                output, hidden = model(words, hidden)
                loss = F.cross_entropy(output, targets)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
                optimizer.step()
                total_loss += loss.item()
                if batch % 2 == 1:
                    run.log(loss=total_loss / 2, elapsed=time.time() - start_time)
                    total_loss, start_time = 0, time.time()

        best_val_loss = None
        with watch() as run:
            try:
                for epoch in run.epochs(1, 5):
                    train()
                    val_loss = evaluate()
                    if not best_val_loss or val_loss < best_val_loss - 0.03:
                        if not run.in_trial:
                            torch.save(model.state_dict(), home / "model.pt")
                        best_val_loss = val_loss
                    else:
                        lr /= 4.0
                        optimizer.param_groups[0]["lr"] = lr
            except KeyboardInterrupt:
                print("Exiting from training early")
        result = [best_val_loss, lr]
    """,
    "nanoGPT": """
        import time

        np.random.rand(400, 8).astype("float32").tofile(home / "train.bin")
        scaler = torch.amp.GradScaler("cpu", growth_interval=5)

        def get_batch():
            stored = np.memmap(home / "train.bin", "float32", "r").reshape(-1, 8)
            x = torch.stack([torch.from_numpy(stored[i].copy()) for i in torch.randint(400, (16,))])
            return x, x[:, :3].argmax(1)

        @torch.no_grad()
        def estimate_loss():
            model.eval()
            out = {}
            for split in ["train", "val"]:
                x, y = get_batch()
                out[split] = F.cross_entropy(model(x), y)
            model.train()
            return out

        best_val_loss, running_mfu, t0 = 1e9, -1.0, time.time()
        X, Y = get_batch()
        with watch() as run:
            for iter_num in run.steps(24):
                for param_group in optimizer.param_groups:
                    param_group["lr"] = 1e-2 * min((iter_num + 1) / 4, 1 - iter_num / 30)
                if iter_num % 5 == 0:
                    losses = estimate_loss()
                    if losses["val"] < best_val_loss:
                        best_val_loss = losses["val"]
                        checkpoint = {"model": model.state_dict(), "iter_num": iter_num}
                        if not run.in_trial:
                            torch.save(checkpoint, home / "ckpt.pt")
                for micro_step in range(2):
                    logits = model(X)
                    loss = F.cross_entropy(logits, Y) / 2
                    X, Y = get_batch()
                    scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=True)
                t1 = time.time()
                dt, t0 = t1 - t0, t1
                running_mfu = 0.9 * running_mfu + 0.1 * dt
                run.log(loss=loss)
        result = [best_val_loss.item(), checkpoint["iter_num"], scaler.get_scale()]
    """,
    "DQN": """
        from collections import deque, namedtuple

        Transition = namedtuple("Transition", "state action next_state reward")

        class Corridor:
            def __init__(self):
                self.np_random, self.place, self.age = np.random.default_rng(0), np.zeros(8), 0

            def reset(self):
                self.place, self.age = self.np_random.normal(size=8), 0
                return self.place

            def step(self, action):
                self.place, self.age = np.roll(self.place, action) * 0.9, self.age + 1
                return self.place, float(self.place[0]), self.age == 7

        class ReplayMemory:
            def __init__(self, capacity):
                self.memory = deque([], maxlen=capacity)

            def push(self, *args):
                self.memory.append(Transition(*args))

        env, memory, episode_rewards, steps_done = Corridor(), ReplayMemory(12), [0.0], 0
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
        optimizer, target_net = adam(model), copy.deepcopy(model)

        def select_action(state):
            global steps_done
            steps_done += 1
            if random.random() > 0.9**steps_done:
                with torch.no_grad():
                    return model(state).argmax().item()
            return random.randrange(3)

        def optimize_model():
            batch = Transition(*zip(*random.choices(memory.memory, k=8)))
            values = model(torch.stack(batch.state))[range(8), batch.action]
            with torch.no_grad():
                ahead = target_net(torch.stack(batch.next_state)).max(1).values
            loss = F.smooth_l1_loss(values, torch.tensor(batch.reward) + 0.9 * ahead)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        state = torch.tensor(env.reset(), dtype=torch.float32)
        with watch() as run:
            for step in run.steps(24):
                action = select_action(state)
                observation, reward, done = env.step(action)
                next_state = torch.tensor(observation, dtype=torch.float32)
                memory.push(state, action, next_state, reward)
                state = next_state
                episode_rewards[-1] += reward
                run.log(loss=optimize_model())
                if step % 5 == 0:
                    target_net.load_state_dict(model.state_dict())
                if done:
                    state = torch.tensor(env.reset(), dtype=torch.float32)
                    episode_rewards.append(0.0)
        result = [episode_rewards, steps_done, memory.memory.maxlen, memory.memory[0].reward]
    """,
    "diffusion with an average": """
        model = torch.nn.Sequential(torch.nn.Linear(9, 16), torch.nn.SiLU(), torch.nn.Linear(16, 8))
        optimizer = adam(model)
        lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 5))
        alphas = torch.linspace(0.99, 0.5, 10).cumprod(0)
        ema, global_step = [each.detach().clone() for each in model.parameters()], 0
        with watch() as run:
            for epoch in run.epochs(4):
                progress_bar = tqdm(total=len(data), file=open(home / "bar", "w"))
                for images, _ in run.batches(data):
                    noise, t = torch.randn_like(images), torch.randint(10, (len(images), 1))
                    noisy = alphas[t].sqrt() * images + (1 - alphas[t]).sqrt() * noise
                    loss = F.mse_loss(model(torch.cat([noisy, t / 10], 1)), noise)
                    loss.backward()
                    optimizer.step()
                    lr_scheduler.step()
                    optimizer.zero_grad()
                    decay = min(0.999, (1 + global_step) / (10 + global_step))
                    for kept, live in zip(ema, model.parameters()):
                        kept.data.mul_(decay).add_(live.data, alpha=1 - decay)
                    progress_bar.update(1)
                    logs = {"loss": loss.detach().item(), "step": global_step}
                    progress_bar.set_postfix(**logs)
                    global_step += 1
                    run.log(loss=loss)
        result = [each.tolist() for each in ema]
    """,
}
UNTRACKED = {
    "torchvision's reference": {"metric_logger"},
    "a word-level language model": {"hidden"},
    "nanoGPT": {"X", "Y", "best_val_loss", "losses", "checkpoint"},
    "DQN": {"env", "memory", "state", "episode_rewards"},
    "diffusion with an average": {"ema"},
}


@pytest.mark.parametrize("name", STYLES)
def test_it_is_exact_through_undo_trials_and_a_kill_once_its_names_are_listed(name, tmp_path):
    def steer(run):
        run.advance(8), run.set_lr(1e-5), run.advance(13), run.undo()
        run.try_out("lr", [1e-4, 1e-3], steps=7), run.undo(), run.rewind(1), run.advance(14)
        copy_as_killed(run, tmp_path / "steered", tmp_path / "killed")

    code = STYLES[name]
    plain, (run,) = cell(code, tmp_path / "plain"), cell(code, tmp_path, name="first")["runs"]
    assert set(run.untracked) == UNTRACKED[name]
    options = {"state": run.untracked, "if_exists": "resume"}
    home = tmp_path / "steered"
    steered = cell(code, home, steer, paused=True, folder=home / "run", **options)
    assert_same(steered, plain)
    assert steered["runs"][0].untracked == ()
    assert_same(cell(code, tmp_path / "killed", folder=tmp_path / "killed/run", **options), plain)
