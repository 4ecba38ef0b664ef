"""Plain loops that run the same with a run and without one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.support import adam, loader, network, wait_until


class Script:
    """The loop of ``support.plain_loop``, with a scheduler and accumulation if asked for."""

    def __init__(self, epochs=3, *, optimizer=adam, scheduler=None, accumulate=1, each=None):
        self.model, self.data = network(), loader(96)  # six batches
        self.optimizer = optimizer(self.model)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.epochs, self.accumulate, self.each = epochs, accumulate, each
        self.losses, self.weight = [], tw.Knob("weight", 1.0, low=0.0, high=4.0)

    def __call__(self, run=None):
        for _ in run.epochs(self.epochs) if run else range(self.epochs):
            for x, y in self.data:
                loss = self.weight.value * cross_entropy(self.model(x), y)
                loss.backward()
                self.losses.append(loss.item())
                steps = len(self.losses) % self.accumulate == 0
                if steps:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                if run:
                    run.log(loss=loss)
                if steps and self.scheduler:
                    self.scheduler.step()
                if self.each:
                    self.each(run, len(self.losses))
        return self

    def watch(self, **options):
        return tw.watch(self.optimizer, model=self.model, show=False, **options)

    def watched(self, **options):
        with self.watch(**options) as self.run:
            self(self.run)
        return self

    def start(self, **options):
        return self.watch(**options).start(self)


def halving(optimizer):
    """Recursive: it would compound any rate that it was allowed to see."""
    return torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


def hooks_of(optimizer):
    return [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]


def told(run):
    return [(event["step"], event["kind"]) for event in run.events]


@contextmanager
def steered(get_run, steer):
    """Call ``steer(run)`` on another thread once the run is paused, as the controls would."""

    def hand():
        run = wait_until(get_run)
        try:
            wait_until(lambda: run.state != "running")
            return steer(run)
        except BaseException:
            run.stop()
            raise

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(hand)
        yield
        done.result()


def on_a_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
