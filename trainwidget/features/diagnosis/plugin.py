"""The ``diagnose`` command: experiment on recorded steps, and report what is wrong."""

import math
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch

from ...core.commands import STOPPED, SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler
from ...core.present.report import FAILED, Finding, Report
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ..activity import activity, is_stopping
from ..capabilities import LoopCapabilities
from ..options import RunOptions
from ..undo.snapshots import SnapshotKeeper
from .case import BYTES_TO_GATHER, SECONDS_TO_GATHER, TRIAL_STEPS, listed
from .datasets import generators_kept
from .examination import ALL, examine
from .lab import CalledOff, Lab
from .recorder import StepRecorder
from .replay import RecordedStep
from .tracing import LoopTraits, StepTracer

_SECONDS = 24
_NO_STEP = (
    "The loop has ended without one call of optimizer.step(), so no weight has changed. Call it "
    "after loss.backward()."
)


class Diagnosis(Plugin):
    def __init__(
        self,
        loop: Loop,
        state: LoopState,
        snapshots: SnapshotKeeper,
        recorder: StepRecorder,
        has: LoopCapabilities,
        options: RunOptions,
    ) -> None:
        self._loop, self._state, self._snapshots = loop, state, snapshots
        self._recorder, self._has, self._options = recorder, has, options
        self._change_before: list[Any] = []  # the last one before the latest report

    def commands(self) -> dict[str, Handler]:
        return {"diagnose": Handler(self._diagnose, self._refusal, after_end=True)}

    def setup(self) -> None:
        # Without trials it needs no boundary, and can answer the loop at once.
        if self._has.trials is None and self._loop.ranks == 1:
            self._loop.record.diagnose_here = self._diagnose_here

    def publish(self) -> None:
        record = self._loop.record
        if (report := record.report) is not None and self._change_before:
            has_changed = [record.undo_to] != self._change_before
            if (is_stale := has_changed or record.progress.step < report.step) != report.is_stale:
                record.report = replace(report, is_stale=is_stale)

    def _refusal(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else None

    def _diagnose_here(self) -> Report | None:
        """The loop's own code has asked, and so cannot wait for a boundary."""
        control = self._loop.control
        if not control.mailbox.on_reader() or control.busy or self._loop.superseded:
            return None
        self._loop.publish()
        with suppress(CommandError):
            report = self._diagnose()
            self._loop.record.announce()
            return report
        return None

    def _diagnose(self, _: Command | None = None) -> Report:
        loop, record, recorder = self._loop, self._loop.record, self._recorder
        recorder.stop()
        recorder.look_for_data()
        try:
            with activity(loop, "diagnosing"), ExitStack() as block:
                block.enter_context(loop.randomness.untouched())
                block.enter_context(generators_kept(recorder.data))
                block.enter_context(torch.compiler.set_stance("force_eager"))
                record.report = self._examine(perf_counter() + _SECONDS)
                self._change_before = [record.undo_to]
        except CalledOff:
            raise CommandError(STOPPED) from None
        return record.report

    def _examine(self, deadline: float) -> Report:
        loop, recorder = self._loop, self._recorder
        steps = self._take_steps() or recorder.steps_to_replay()
        hooks = recorder.traits.active_hooks
        if is_stopping(loop):
            raise CalledOff
        lab = Lab(self._state, loop.randomness, steps, hooks, partial(is_stopping, loop), deadline)
        case = recorder.case(
            steps,
            lab=lab if loop.ranks == 1 else None,
            data=recorder.data,
            left_out=self._has.left_out,
            earlier=self._earlier(),
            steps_left=None if loop.control.ending else loop.steps_left(),
            keeps_best=self._options.restore_best,
        )
        report = examine(case, ALL)
        if failed := [kind for kind, why in report.skipped.items() if why.startswith(FAILED)]:
            text = f"{listed(failed)} could not be checked, so a fault may have been missed."
            last = Finding("check_failed", f"{text} {report.skipped[failed[0]]}")
            report = replace(report, findings=(*report, last))
        if loop.control.ending == "finished" and not case.step:
            return replace(report, findings=(Finding("no_gradient", _NO_STEP), *report))
        return report

    def _take_steps(self) -> list[RecordedStep]:
        """Our own loop can take some to be recorded. A loop of the user's is never run for that."""
        loop, recorder, trials = self._loop, self._recorder, self._has.trials
        if trials is None or trials.prepare() or loop.ranks > 1:
            return []
        traits = LoopTraits(starts_outside=True, active_hooks=recorder.traits.active_hooks)
        with suppress(Exception), trials.trial() as take_step:
            end = perf_counter() + SECONDS_TO_GATHER
            parts = loop.model, recorder.optimizers(), traits
            with closing(StepTracer(*parts, count=TRIAL_STEPS, room=math.inf)) as tracer:
                for index in range(TRIAL_STEPS):
                    take_step({"lr": 0.0})
                    is_full = tracer.size > BYTES_TO_GATHER
                    is_enough = (index >= 1 and perf_counter() > end) or (index >= 2 and is_full)
                    if is_enough or not tracer.is_on or is_stopping(loop):
                        break
            return tracer.steps
        return []  # what was recorded earlier has to do

    def _earlier(self) -> tuple[int, dict[str, Any]] | None:
        """The weights from before the rate was last raised by hand, or else the first ones."""
        events = self._loop.record.events
        raised = (e for e in events if e["kind"] == "set_lr" and e["source"] != "rescue")
        steps = [
            e["step"]
            for e in raised
            if _largest(e.get("now") or e["lr"]) > _largest(e.get("previous", 0))
        ]
        kept = [each for each in self._snapshots.of_branch() if each.state]
        before = [each for each in kept if each.step <= max(steps, default=0)]
        found = before[-1] if before else next(iter(kept), None)
        return (found.step, found.state["weights"]) if found and found.state else None


def _largest(rate: float | list[float]) -> float:
    return max(rate) if isinstance(rate, list) else rate
