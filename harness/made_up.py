"""Records filled in by hand, and a run that only notes the commands it is sent."""

from concurrent.futures import Future

import numpy as np

from trainwidget.core import history as histories
from trainwidget.core.commands import ARGUMENTS
from trainwidget.core.facts import Best, Branch, PhaseStatus, Progress
from trainwidget.core.host import Host
from trainwidget.core.record import Record
from trainwidget.core.run import Run


class NotingLink:
    def __init__(self):
        self.sent, self.answers = [], []

    def submit(self, command):
        self.sent.append((command.kind, dict(command.args)))
        self.answers.append(Future())
        return self.answers[-1]

    def answer_all(self):
        for answer in self.answers:
            if not answer.done():
                answer.set_result(None)


def run_of(record):
    link = NotingLink()
    return Run(record, link, Host(), None), link


def add_points(record, name, values):
    """Append a point for each of the next steps of that series."""
    start = len(record.history[name]) if name in record.history else 0
    steps = np.arange(start + 1, start + 1 + len(values), dtype=np.int32)
    histories.extend(record.history, name, steps, np.asarray(values, float))
    record.progress = Progress(int(steps[-1]), record.progress.epoch, record.progress.phase)


def blank_record():
    record = Record()
    record.commands, record.lr, record.earliest = dict.fromkeys(ARGUMENTS), 1e-3, 0
    return record


def steered_record(seed=0):
    """Three phases of 45-step epochs, with a spike, a change of rate and an undone branch."""
    record, random = blank_record(), np.random.default_rng(seed)
    steps = np.arange(1, 631)
    trend = 0.15 + 2.1 * np.exp(-steps / (120 + 60 * seed))
    loss = trend * random.lognormal(0, 0.15, len(steps))
    loss[400] = 300
    add_points(record, "train/loss", loss)
    add_points(record, "train/accuracy", random.binomial(32, 1 - trend / 2.5) / 32)
    add_points(record, "lr", np.select([steps <= 135, steps <= 210], [3e-3, 1e-3], 3e-4))
    ends = steps[44::45]
    histories.extend(record.history, "valid/loss", ends, trend[44::45] + 0.08)
    histories.extend(record.history, "valid/accuracy", ends, 0.97 - trend[44::45] / 2.5)
    for epoch, end in enumerate(ends.tolist(), start=1):
        row = {"epoch": epoch, "phase": "head" if end <= 135 else "fine-tune", "step": end}
        metrics = {"train/loss": trend[end - 1], "valid/loss": trend[end - 1] + 0.08}
        histories.add_epoch(record.history, {**row, "steps": 45, "seconds": 0.1, **metrics})
    record.plan = (
        PhaseStatus("head", 3, 135, 3e-3, 650, start=0, over=True),
        PhaseStatus("fine-tune", 20, 900, 1e-3, 9610, start=135),
        PhaseStatus("polish", None, None, 1e-5, 9610),
    )
    record.progress, record.lr, record.speed = Progress(630, 14, "fine-tune", 11), 3e-4, 412.0
    record.best = Best(14, 630, float(trend[-1] + 0.08))
    record.events = [
        {"step": 210, "kind": "set_lr", "source": "control", "lr": 3e-4, "previous": 1e-3},
        {"step": 300, "kind": "undo", "source": "control", "from_step": 380},
    ]
    ghost = histories.History()
    histories.extend(ghost, "train/loss", steps[299:380], loss[299:380] + np.arange(81) / 50)
    record.branches = (Branch(300, ghost, [], "lr 0.1 at step 300"),)
    return record
