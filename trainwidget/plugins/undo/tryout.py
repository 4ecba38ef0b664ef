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
from ..protocols import AnyLoop, ExternalLoop, Trials
from .rewinder import Destination
from .snapshots import SnapshotKeeper
from .timeline import Timeline

_BAD_IN_A_ROW = 3  # such a value has diverged, and no more steps will come


class TryOut(Plugin):
    def __init__(
        self,
        loop: AnyLoop,
        timeline: Timeline,
        snapshots: SnapshotKeeper,
        trials: Trials,
        external: ExternalLoop | None,
    ) -> None:
        self._external, self._has_ended = external, False
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._timeline, self._snapshots, self._trials = timeline, snapshots, trials
        self._bad = 0, -1  # non-finite batches in a row, and at which step

    def commands(self) -> dict[str, Handler]:
        return {"try_out": Handler(self._begin, self._timeline.cannot_rewind, self._check)}

    def left_out_batch(self, what: str) -> None:
        (count, at), step = self._bad, self._record.progress.step
        self._bad = (count + 1 if at == step else 1), step

    def left(self) -> None:
        self._has_ended = True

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
        if self._external and self._external.is_last_chance():
            raise CommandError(
                "The loop is about to end, so no steps are left to try. Rewind first."
            )
        self._has_ended = False
        self._sent, self._origin, record.notice = sent, origin, None
        self._rows: list[dict[str, Any]] = []
        self._tried: list[tuple[bool, int]] = []  # whether each stayed finite, and its branch
        self._try_next()
        return self._rows

    def _try_next(self) -> None:
        record, sent, index = self._record, self._sent, len(self._rows)
        unit = "step" if "steps" in sent.args else "epoch"
        now = record.progress.step if unit == "step" else self._loop.epochs_passed()
        goal = now + sent.args[f"{unit}s"]

        def is_done() -> bool:
            if self._external and self._external.is_last_chance():
                return True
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
        record.activity, name = "", branches.current(record).name
        value = sent.args["values"][len(self._rows)]
        self._rows.append({sent.args["name"]: value, "branch": name, **self._figures()})
        self._tried.append((self._bad[0] < _BAD_IN_A_ROW, record.branch_number))
        more = len(self._rows) < len(sent.args["values"]) and not self._has_ended
        best = None if more else self._best()
        if best is None:
            to = Destination(
                origin, record.history, record.events, origin.step, origin.events, None
            )
            regraft = partial(branches.fork, record, origin.step, origin.events)
            self._timeline.rewinder.go(to, regraft, self._try_next if more else self._tell)
        elif (number := self._tried[best][1]) != record.branch_number:
            (winner,) = [each for each in record.branches if each.number == number]
            self._timeline.switch_to(winner, sent.source, self._tell)
        else:
            self._tell()

    def _metric(self) -> str:
        monitor = self._record.monitor
        validated = monitor.startswith("valid") and all(monitor in row for row in self._rows)
        return monitor if validated else "train/loss"

    def _best(self) -> int | None:
        """None if all diverged, or if they cannot be compared."""
        metric = self._metric()
        sign = -1 if metric != "train/loss" and self._trials.higher_is_better() else 1
        scores = {i: sign * row.get(metric, math.nan) for i, row in enumerate(self._rows)}
        sound = [i for i, score in scores.items() if math.isfinite(score) and self._tried[i][0]]
        return None if self._record.inexact else min(sound, key=scores.__getitem__, default=None)

    def _figures(self) -> dict[str, float]:
        """Validation now, or else what the loop has logged since the fork."""
        record, start = self._record, self._origin.step
        self._loop.publish()
        step, curves = record.progress.step, record.history
        for name, value in self._trials.validate().items():
            if name not in curves or curves[name].steps[-1] != step:
                history.extend(curves, name, [step], [value])
        own = {name: each.values[each.steps > start] for name, each in curves.items()}
        figures = {n: float(v[-1]) for n, v in own.items() if n.startswith("valid") and len(v)}
        if len(losses := own.get(self._loop.log.loss or "train/loss", np.empty(0))):
            figures["train/loss"] = float(losses[len(losses) * 3 // 4 :].mean())
        return figures

    def _tell(self) -> None:
        record, best, metric = self._record, self._best(), self._metric()
        if best is not None:
            text = f"Kept {self._words(best)}, the best by {metric}."
            if metric == "train/loss":
                text += (
                    " There was no validation, so the last quarter of the training loss decided."
                )
        elif record.inexact:
            text = "The values did not see the same batches, so none is kept, and the run is back "
            text += f"where they began. {record.inexact}"
        else:
            text = "Every value diverged, so the run is back where they began."
        if self._has_ended:
            text = (
                f"The loop ended by itself while trying {self._words(len(self._rows) - 1)}. {text}"
            )
        if self._has_ended or record.inexact:
            record.warn(text)
        else:
            record.notice = Notice("info", text)
