"""Trying several values from one point, on the same batches, and keeping the best."""

import math
from functools import partial
from typing import Any

import numpy as np

from ...core import branches, history
from ...core.commands import Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.control.state import RunUntil
from ...core.facts import Notice
from ...core.present.text import knob_text, rate_text
from ..plugin import Plugin
from ..protocols import AnyLoop, Trials
from .rewinder import Destination
from .snapshots import SnapshotKeeper
from .timeline import Timeline

_BAD_IN_A_ROW = 3  # such a value has diverged, and no more steps will come


class TryOut(Plugin):
    def __init__(
        self, loop: AnyLoop, timeline: Timeline, snapshots: SnapshotKeeper, trials: Trials | None
    ) -> None:
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._timeline, self._snapshots, self._trials = timeline, snapshots, trials
        self._bad = 0, -1  # non-finite batches in a row, and at which step

    def commands(self) -> dict[str, Handler]:
        return {"try_out": Handler(self._begin, self._timeline.cannot_rewind, self._check)}

    def left_out_batch(self, what: str) -> None:
        (count, at), step = self._bad, self._record.progress.step
        self._bad = (count + 1 if at == step else 1), step

    def _changes(self, sent: Command) -> list[Command]:
        name, values = sent.args["name"], sent.args["values"]
        if name == "lr":
            return [command("set_lr", sent.source, lr=each) for each in values]
        return [command("set_knob", sent.source, name=name, value=each) for each in values]

    def _check(self, sent: Command) -> None:
        for change in self._changes(sent):
            self._control.check(change)

    def _begin(self, sent: Command) -> list[dict[str, Any]]:
        record = self._record
        if (origin := self._snapshots.take("anchor")) is None:
            raise CommandError(f"There is no way back to this point. {self._snapshots.why_none}")
        self._sent, self._origin, record.notice = sent, origin, None
        self._rows: list[dict[str, Any]] = []
        self._tried: list[tuple[float, int]] = []  # each one's score, lowest best, and branch
        self._try_next()
        return self._rows

    def _try_next(self) -> None:
        record, sent, index = self._record, self._sent, len(self._rows)
        unit = "step" if "steps" in sent.args else "epoch"
        goal = getattr(record.progress, unit) + sent.args[f"{unit}s"]

        def is_done() -> bool:
            return getattr(record.progress, unit) >= goal or self._bad[0] >= _BAD_IN_A_ROW

        def call_off() -> None:
            record.activity = ""

        self._bad, count = (0, -1), len(sent.args["values"])
        self._control.apply(self._changes(sent)[index])
        record.activity = f"trying {self._words(index)}, {index + 1} of {count}"
        self._control.resume(RunUntil(is_done, self._judge, call_off))

    def _words(self, index: int) -> str:
        name, value = self._sent.args["name"], self._sent.args["values"][index]
        return f"{name} {rate_text(value) if name == 'lr' else knob_text(value)}"

    def _judge(self) -> None:
        record, sent, origin = self._record, self._sent, self._origin
        record.activity, figures = "", self._figures()
        validated = record.monitor in figures and record.monitor.startswith("valid")
        self._metric = record.monitor if validated else "train/loss"
        score = figures.get(self._metric, math.nan)
        score *= -1 if validated and self._trials and self._trials.higher_is_better() else 1
        sound = math.isfinite(score) and self._bad[0] < _BAD_IN_A_ROW
        self._tried.append((score if sound else math.inf, record.branch_number))
        value = sent.args["values"][len(self._rows)]
        name = branches.current(record).name
        self._rows.append({sent.args["name"]: value, "branch": name, **figures})
        score, best = min(self._tried)
        more = len(self._rows) < len(sent.args["values"])
        if more or score == math.inf:
            to = Destination(
                origin, record.history, record.events, origin.step, origin.events, None
            )
            regraft = partial(branches.fork, record, origin.step, origin.events)
            self._timeline.rewinder.go(to, regraft, self._try_next if more else self._tell)
        elif best != record.branch_number:
            (winner,) = [each for each in record.branches if each.number == best]
            self._timeline.switch_to(winner, sent.source, self._tell)
        else:
            self._tell()

    def _figures(self) -> dict[str, float]:
        """Validation now, or else what the loop has logged since the fork."""
        record, start = self._record, self._origin.step
        self._loop.publish()
        step, curves = record.progress.step, record.history
        for name, value in (self._trials.validate() if self._trials else {}).items():
            if name not in curves or curves[name].steps[-1] != step:
                history.extend(curves, name, [step], [value])
        own = {name: each.values[each.steps > start] for name, each in curves.items()}
        figures = {n: float(v[-1]) for n, v in own.items() if n.startswith("valid") and len(v)}
        if len(losses := own.get("train/loss", np.empty(0))):
            figures["train/loss"] = float(losses[len(losses) * 3 // 4 :].mean())
        return figures

    def _tell(self) -> None:
        score, _ = best = min(self._tried)
        text = f"Kept {self._words(self._tried.index(best))}, the best by {self._metric}."
        if score == math.inf:
            text = "Every value diverged, so the run is back where they began."
        elif self._metric == "train/loss":
            text += " There was no validation, so the last quarter of the training loss decided."
        self._record.notice = Notice("info", text)
