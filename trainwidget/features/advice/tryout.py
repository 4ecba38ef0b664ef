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
from .rollout import Rollout, first_loss, schedule_ahead
from .selection import Candidate, Selection

_DIVERGED_AFTER = 3  # non-finite batches in a row. No more steps will come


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
        self._skipped = 0, -1  # non-finite batches in a row, and at which step
        self._rollout: Rollout | None = None  # of the value that is training

    def commands(self) -> dict[str, Handler]:
        return {"try_out": Handler(self._begin, self._timeline.cannot_rewind, self._check)}

    def on_skipped_batch(self, what: str) -> None:
        (count, at), step = self._skipped, self._record.progress.step
        self._skipped = (count + 1 if at == step else 1), step

    def due(self, step: int) -> float:
        return step + 1 if self._rollout else math.inf

    def on_update(self, scheduled: float) -> None:
        if self._rollout:
            self._rollout.check_gradients(self._loop)

    def on_end(self) -> None:
        self._record.in_trial, self._rollout = False, None

    def _change_to(self, value: Any, sent: Command) -> Command:
        name = sent.args["name"]
        if name == "lr":
            return command("set_lr", sent.source, lr=value)
        return command("set_knob", sent.source, name=name, value=value)

    def _check(self, sent: Command) -> None:
        if obstacle := self._state.trial_obstacle():
            raise CommandError(obstacle)
        if sent.args["name"] == "lr" and (cooling := self._cool_down.obstacle()):
            raise CommandError(cooling)
        for value in sent.args["values"]:
            self._control.check(self._change_to(value, sent))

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
        several = any(each.kind == "rate" for each in record.knobs)
        maximizes = self._loop.record.beats(1.0, 0.0)
        self._selection = Selection(
            name, present[name], sent.args["values"], record.monitor, maximizes, several
        )
        self._seconds: float | None = None  # of a step. It is measured once, so all rollouts match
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
        """Set the next value, and let the loop train with it."""
        record, sent, selection = self._record, self._sent, self._selection
        unit, values = "step" if "steps" in sent.args else "epoch", selection.values
        now = record.progress.step if unit == "step" else self._loop.epochs_passed()
        goal, index = now + sent.args[f"{unit}s"], len(selection.tried)

        def is_done() -> bool:
            has_arrived = getattr(record.progress, unit) >= goal
            return (
                has_arrived or self._skipped[0] >= _DIVERGED_AFTER or self._state.is_last_chance()
            )

        def cancel() -> None:
            record.activity, self._rollout = "", None

        self._skipped, self._rollout = (0, -1), Rollout(0.0)
        change = self._change_to(values[index], sent)
        if selection.is_present(values[index]):
            # Setting it would change how a schedule goes on. Undo still returns to here.
            self._control.note(change, previous=selection.present, is_as_before=True)
        else:
            self._control.apply(change)
        self._loop.plugins.wake()
        self._before = self._trials.validate() if selection.name != "lr" else {}
        record.activity = f"trying {selection.label(values[index])}, {index + 1} of {len(values)}"
        self._control.resume(RunUntil(is_done, self._evaluate, cancel, Pace.TRIAL))

    def _evaluate(self) -> None:
        """Note how the value has done, once its steps are taken."""
        record, selection, start = self._record, self._selection, self._origin.step
        self._loop.publish()
        step, curves = record.progress.step, record.history
        for name, value in self._trials.validate().items():
            if name not in curves or curves[name].steps[-1] != step:
                history.extend(curves, name, [step], [value])
        own = {name: each.values[each.steps > start].tolist() for name, each in curves.items()}
        valid = {name: x[-1] for name, x in own.items() if name.startswith("valid") and x}
        losses = own.get(self._loop.log.loss or "train/loss", [])
        rollout, self._rollout = self._rollout or Rollout(0.0), None
        tried, branch = selection.values[len(selection.tried)], branches.current(record)
        rollout.rate = float(tried) if selection.name == "lr" else record.lr
        rollout.train_losses = losses[len(losses) * 3 // 4 :]
        rollout.has_diverged = self._skipped[0] >= _DIVERGED_AFTER
        selection.first_loss = first_loss(self._loop)
        selection.tried.append(Candidate(tried, branch, rollout, valid, losses[:1], self._before))
        is_over = self._state.is_last_chance() or self._control.ending
        is_one_rate = selection.name == "lr" and not selection.has_several_optimizers
        if is_one_rate and math.isfinite(rollout.loss) and not is_over:
            self._roll_out(rollout, step - start)
        self._next_or_finish()

    def _roll_out(self, rollout: Rollout, steps: int) -> None:
        """Follow the rate's schedule further. Without a trial, the value is judged as it stands."""
        loop, trials = self._loop, self._trials
        if trials.prepare() or not trials.longest_trial(steps):
            return
        self._seconds = self._seconds or self._record.times.batch
        if ahead := schedule_ahead(loop, trials, steps, self._seconds, taken=True):
            with suppress(Exception):
                rollout.run(loop, trials, ahead)
        else:
            self._selection.has_unknown_rise = True

    def _next_or_finish(self) -> None:
        """Rewind for the next value, or after the last one go to the branch that is kept."""
        record, origin, selection = self._record, self._origin, self._selection
        record.activity, self._rows[:] = "", selection.rows()
        more = len(selection.tried) < len(selection.values) and not self._has_ended
        kept, text = (None, "") if more else selection.choose(record.inexact)
        report = partial(self._report, text)
        if kept is None:
            then = self._try_next if more else report
            self._timeline.rewind(origin, origin.step, origin.events, then)
        elif kept.branch.number != record.branch_number:
            (winner,) = [each for each in record.branches if each.number == kept.branch.number]
            self._timeline.switch_to(winner, self._sent.source, report)
        else:
            report()

    def _report(self, text: str) -> None:
        if self._has_ended:
            last = self._selection.label(self._selection.tried[-1].value)
            text = f"The loop ended by itself while trying {last}. {text}"
        if self._has_ended or self._record.inexact:
            self._record.warn(text)
        else:
            self._record.notice = Notice("info", text)
        self._snapshots.warn_of_caveats(self._sent.source)
