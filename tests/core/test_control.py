"""The command path, on a loop that only counts."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support import wait_until
from trainwidget.core.commands import CommandError, command
from trainwidget.core.control.control import Control
from trainwidget.core.control.handlers import Handler, Steered
from trainwidget.core.facts import Progress
from trainwidget.core.host import Host
from trainwidget.core.record import Record
from trainwidget.core.run import Run


class Counting(Steered):
    def __init__(self, paused=False):
        self.record = Record()
        self.control = Control(self.record, self, paused=paused)
        self.control.register({"set_lr": Handler(self.control.note)})
        self.handle = Run(self.record, self.control, Host(), None)
        self.control.mailbox.start_reader()

    def run(self):
        going = self.control.serve()
        while going:
            self.record.progress = Progress(self.record.progress.step + 1)
            going = self.control.boundary()
        self.control.finish()


@pytest.fixture
def loop():
    made = Counting(paused=True)
    yield made
    made.handle.stop()


def test_a_loops_handlers_are_its_capabilities(loop):
    loop.handle.advance(3), loop.handle.set_lr(0.5)
    assert loop.handle.events[-1] == {"step": 3, "kind": "set_lr", "source": "code", "lr": 0.5}
    assert "set_lr" in loop.record.commands and "undo" not in loop.record.commands
    with pytest.raises(CommandError, match="does not support undo"):
        loop.handle.undo()


def test_holds_and_commands_in_a_tight_loop_do_not_starve_the_training(loop):
    loop.handle.resume()
    steps = []
    for _ in range(20):
        with loop.control.hold():
            steps.append(loop.record.progress.step)
            loop.handle.set_lr(0.1)
    assert steps == sorted(set(steps))


def test_a_pause_from_elsewhere_answers_an_advance(loop):
    far = loop.control.submit(command("advance", "control", steps=10**12))
    wait_until(lambda: loop.record.progress.step)
    loop.handle.pause()
    assert far.result(60) is None and loop.handle.state == "paused"


@pytest.mark.parametrize("seed", range(4))
def test_random_commands_from_several_threads_are_each_applied_once_or_refused(seed, loop):
    run = loop.handle

    def steer(thread):
        chance, applied = random.Random(seed * 10 + thread), []
        for turn in range(25):
            move = chance.randrange(6)
            with suppress(CommandError):
                if move < 3:
                    (run.pause, run.resume, run.advance)[move]()
                elif move == 3:
                    with loop.control.hold():
                        step = run.progress.step
                        sum(range(2000))
                        assert run.progress.step == step
                elif (thread, turn) > (3, 15):
                    run.stop()
                else:
                    run.set_lr(rate := thread + turn / 100)
                    applied.append(rate)
        return applied

    pool = ThreadPoolExecutor(4)
    applied = list(pool.map(steer, range(4), timeout=60))
    pool.shutdown(), run.stop()
    noted = [event["lr"] for event in run.events if event["kind"] == "set_lr"]
    assert [[lr for lr in noted if int(lr) == thread] for thread in range(4)] == applied
    assert [event["kind"] for event in run.events].index("stop") == len(run.events) - 1
    assert run.state == "stopped"
