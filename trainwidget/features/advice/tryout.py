"""Trying several values from one point, on the same batches, and keeping one that is better.

Leaving things as they are is always among the candidates, whether or not it was asked for.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...core import branches, history
from ...core.commands import Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.control.state import Pace, RunUntil, Stage
from ...core.facts import Notice
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.protocols import Trials
from ...loop.state import LoopState
from ..undo.snapshots import SnapshotKeeper
from ..undo.timeline import Timeline
from .cool_down import CoolDown
from .outlook import Outlook, first_loss, forecast
from .verdict import Attempt, Trial

_BAD_IN_A_ROW = 3  # such a value has diverged, and no more steps will come


class TryOut(Plugin):
    def __init__(
        self,
        loop: Loop,
        timeline: Timeline,
        snapshots: SnapshotKeeper,
        trials: Trials,
        state: LoopState,
        cool_down: CoolDown,
    ) -> None:
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._timeline, self._snapshots = timeline, snapshots
        self._trials, self._state, self._cool_down = trials, state, cool_down
        self._bad = 0, -1  # non-finite batches in a row, and at which step
        self._outlook: Outlook | None = None  # of the value that is training

    def commands(self) -> dict[str, Handler]:
        return {"try_out": Handler(self._begin, self._timeline.cannot_rewind, self._check)}

    def on_skipped_batch(self, what: str) -> None:
        (count, at), step = self._bad, self._record.progress.step
        self._bad = (count + 1 if at == step else 1), step

    def due(self, step: int) -> float:
        return step + 1 if self._outlook else math.inf

    def on_update(self, scheduled: float) -> None:
        if self._outlook:
            self._outlook.check_gradients(self._loop)

    def on_end(self) -> None:
        self._record.in_trial, self._outlook = False, None

    def _changes(self, sent: Command, values: list[Any]) -> list[Command]:
        name = sent.args["name"]
        if name == "lr":
            return [command("set_lr", sent.source, lr=each) for each in values]
        return [command("set_knob", sent.source, name=name, value=each) for each in values]

    def _check(self, sent: Command) -> None:
        if obstacle := self._state.trial_obstacle():
            raise CommandError(obstacle)
        if sent.args["name"] == "lr" and (cooling := self._cool_down.obstacle()):
            raise CommandError(cooling)
        for change in self._changes(sent, sent.args["values"]):
            self._control.check(change)

    @property
    def _has_ended(self) -> bool:
        return self._control.stage is Stage.LEAVING

    def _begin(self, sent: Command) -> list[dict[str, Any]]:
        record, name = self._record, sent.args["name"]
        if self._state.is_last_chance():
            raise CommandError("The loop is about to end, so no steps are left to try.")
        if (origin := self._snapshots.take("anchor")) is None:
            raise CommandError(f"There is no way back to this point. {self._snapshots.why_none}")
        self._loop.checkpoint()  # after a kill, the run goes on from here
        self._sent, self._origin, record.notice = sent, origin, None
        present = {"lr": record.lr} | {each.name: each.value for each in record.knobs}
        has_rivals = any(each.kind == "rate" for each in record.knobs)
        maximizes = self._loop.record.beats(1.0, 0.0)
        self._trial = Trial(
            name, present[name], sent.args["values"], record.monitor, maximizes, has_rivals
        )
        self._seconds: float | None = None  # of a step. All values are played out alike
        self._rows: list[dict[str, Any]] = []
        self._as_trial(self._try_next)
        return self._rows

    def _as_trial(self, stage: Callable[[], None]) -> None:
        """Keep ``in_trial`` true through a stage, and through the steps that it sets going."""
        control, self._record.in_trial = self._control, True
        try:
            stage()
        finally:
            if control.busy and (until := control.until):
                then, cancel = (partial(self._as_trial, x) for x in (until.then, until.cancel))
                control.resume(replace(until, then=then, cancel=cancel))
            else:
                self._record.in_trial = False

    def _try_next(self) -> None:
        record, sent, trial = self._record, self._sent, self._trial
        unit, values = "step" if "steps" in sent.args else "epoch", trial.candidates
        now = record.progress.step if unit == "step" else self._loop.epochs_passed()
        goal, index = now + sent.args[f"{unit}s"], len(trial.attempts)

        def is_done() -> bool:
            has_diverged = self._bad[0] >= _BAD_IN_A_ROW
            return (
                getattr(record.progress, unit) >= goal
                or has_diverged
                or self._state.is_last_chance()
            )

        def call_off() -> None:
            record.activity, self._outlook = "", None

        self._bad, self._outlook = (0, -1), Outlook(0.0)
        (change,) = self._changes(sent, [values[index]])
        if trial.is_present(values[index]):
            # Setting it would change how a schedule goes on. Undo still returns to here.
            self._control.note(change, previous=trial.present, is_as_before=True)
        else:
            self._control.apply(change)
        self._loop.plugins.wake()
        self._before = self._trials.validate() if trial.name != "lr" else {}
        record.activity = f"trying {trial.words(values[index])}, {index + 1} of {len(values)}"
        self._control.resume(RunUntil(is_done, self._look_ahead, call_off, Pace.TRIAL))

    def _look_ahead(self) -> None:
        record, trial, start = self._record, self._trial, self._origin.step
        self._loop.publish()
        step, curves = record.progress.step, record.history
        for name, value in self._trials.validate().items():
            if name not in curves or curves[name].steps[-1] != step:
                history.extend(curves, name, [step], [value])
        own = {name: each.values[each.steps > start].tolist() for name, each in curves.items()}
        valid = {name: x[-1] for name, x in own.items() if name.startswith("valid") and x}
        losses = own.get(self._loop.log.loss or "train/loss", [])
        outlook, self._outlook = self._outlook or Outlook(0.0), None
        tried, branch = trial.candidates[len(trial.attempts)], branches.current(record)
        outlook.rate = float(tried) if trial.name == "lr" else record.lr
        outlook.tip = losses[len(losses) * 3 // 4 :]
        outlook.has_diverged, trial.first_loss = (
            self._bad[0] >= _BAD_IN_A_ROW,
            first_loss(self._loop),
        )
        trial.attempts.append(Attempt(tried, branch, outlook, valid, losses[:1], self._before))
        is_over = self._state.is_last_chance() or self._control.ending
        if trial.name == "lr" and math.isfinite(outlook.loss) and not (is_over or trial.has_rivals):
            self._play_out(outlook, step - start)
        self._go_on()

    def _play_out(self, outlook: Outlook, steps: int) -> None:
        """Where no unseen steps can be taken, the values are judged as they stand."""
        loop, trials = self._loop, self._trials
        if trials.prepare() or not trials.longest_trial(steps):
            return
        self._seconds = self._seconds or self._record.times.batch
        if ahead := forecast(loop, trials, steps, self._seconds, taken=True):
            with suppress(Exception):
                outlook.play(loop, trials, ahead)
        else:
            self._trial.is_blind = True

    def _go_on(self) -> None:
        record, origin, trial = self._record, self._origin, self._trial
        record.activity, self._rows[:] = "", trial.rows()
        more = len(trial.attempts) < len(trial.candidates) and not self._has_ended
        kept, text = (None, "") if more else trial.verdict(record.inexact)
        tell = partial(self._tell, text)
        if kept is None:
            then = self._try_next if more else tell
            self._timeline.rewind(origin, origin.step, origin.events, then)
        elif kept.branch.number != record.branch_number:
            (winner,) = [each for each in record.branches if each.number == kept.branch.number]
            self._timeline.switch_to(winner, self._sent.source, tell)
        else:
            tell()

    def _tell(self, text: str) -> None:
        if self._has_ended:
            last = self._trial.words(self._trial.attempts[-1].value)
            text = f"The loop ended by itself while trying {last}. {text}"
        if self._has_ended or self._record.inexact:
            self._record.warn(text)
        else:
            self._record.notice = Notice("info", text)
        self._snapshots.warn_of_caveats(self._sent.source)
