"""The ``diagnose`` command: let the loop take some steps to be overheard, and examine those."""

import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from time import perf_counter
from typing import Any

import torch

from ...core.commands import STOPPED, SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler, Later
from ...core.present.report import Finding, Report
from ...torchutil.modes import modes_of
from ...torchutil.tensors import copied, size_of
from ..base_loop import BaseLoop
from ..options import RunOptions
from ..plugin import Plugin
from ..protocols import ExternalLoop, RateSweep, Restorable, Trials
from ..undo.snapshots import SnapshotKeeper
from .case import TRIAL_STEPS
from .datasets import generators_kept
from .examination import ALL, examine
from .lab import CalledOff, Lab
from .listener import Heard, Listener
from .overhearing import ROOM, Overhearing

_SECONDS, _SECONDS_TO_LISTEN = 24, 4
_GLOBAL_HOOKS = r"Using `torch.compile\(module\)` when there are global hooks"
_NO_STEP = (
    "The loop has ended without one call of optimizer.step(), so no weight has changed. Call it "
    "after loss.backward()."
)


class Diagnosis(Plugin):
    def __init__(
        self,
        loop: BaseLoop,
        state: Restorable,
        snapshots: SnapshotKeeper,
        trials: Trials | None,
        external: ExternalLoop | None,
        overhearing: Overhearing,
        options: RunOptions,
    ) -> None:
        self._loop, self._state, self._snapshots, self._trials = loop, state, snapshots, trials
        self._external, self._overhearing, self._options = external, overhearing, options
        self._listening = ExitStack()

    def commands(self) -> dict[str, Handler]:
        return {"diagnose": Handler(self._diagnose, self._refusal, after_end=True)}

    def attach(self) -> None:
        if self._external:
            self._loop.record.diagnose_here = self._diagnose_here

    def _refusal(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else None

    def ending(self) -> None:
        self._listening.close()

    def _can_take_steps(self) -> bool:
        loop, external = self._loop, self._external
        if external and (loop.control.ending or external.obstacle() or external.doubt()):
            return False
        return self._state.repeatable and loop.ranks == 1 and not loop.record.inexact

    def _is_stopping(self) -> bool:
        self._loop.control.collect(0)
        return self._loop.control.stop_is_queued()

    def _diagnose_here(self) -> Report | None:
        """The loop's own code has asked, and cannot wait for steps that it has yet to take."""
        control = self._loop.control
        if not control.mailbox.on_reader() or control.busy or self._loop.superseded:
            return None
        self._loop.publish()
        answer = self._begin(takes_steps=False).get()
        self._loop.record.announce()
        return answer if isinstance(answer, Report) else None

    def _diagnose(self, command: Command) -> Later:
        return self._begin(takes_steps=self._can_take_steps())

    def _begin(self, *, takes_steps: bool) -> Later:
        loop, record, overhearing = self._loop, self._loop.record, self._overhearing
        began, heard, modes = perf_counter(), list[Heard](), modes_of(loop.model)
        answers: list[Report | Exception] = [CommandError(STOPPED)]
        origin: dict[str, Any] = {}
        warnings.filterwarnings("ignore", _GLOBAL_HOOKS)
        overhearing.stop_listening()
        overhearing.look_for_data()
        record.activity = "diagnosing"
        record.announce()
        loop.timing.clock.stop()

        @cache
        def saved() -> Any:
            return origin.get("weights") or copied(self._state.weights.state_dict())

        def conclude() -> None:
            self._listening.close()
            weights = self._state.weights
            lab = Lab(weights, loop.randomness, saved, self._is_stopping, began + _SECONDS)
            lab.modes = modes if heard else overhearing.modes.in_training or modes
            with suppress(CalledOff):
                answers[0] = record.report = self._examine(lab, heard)
            record.activity = ""
            loop.timing.clock.start()

        if takes_steps and self._trials:
            with suppress(Exception):  # or else what was overheard earlier has to do
                origin.update(self._snapshots.backup())
                self._keep_gradients()
                self._listening.enter_context(generators_kept(overhearing.data))
                self._trials.sweep(self._overhear(heard, modes, began), origin, conclude)
                return Later(lambda: answers[0])
        conclude()
        return Later(lambda: answers[0])

    def _keep_gradients(self) -> None:
        """Going back clears them, and a loop that does not would notice."""
        held = [x for x in self._state.weights.parameters().values() if x.grad is not None]
        heard = self._overhearing.heard
        if heard and all(each.was_cleared for each in heard) and size_of(held) > ROOM:
            return
        for each in held:
            self._listening.callback(setattr, each, "grad", each.grad)
            each.grad = each.grad.clone() if each.grad is not None else None

    def _overhear(self, heard: list[Heard], modes: list[bool], began: float) -> RateSweep:
        """At a rate of zero, so that all the steps are of the present weights."""
        model, listening = self._loop.model, self._listening
        listening.enter_context(torch.compiler.set_stance("force_eager"))
        listener = Listener(model, self._overhearing.optimizers(), TRIAL_STEPS, 2 * ROOM)
        listening.callback(listener.close)
        for step in range(TRIAL_STEPS):
            yield 0.0
            heard[:], modes[:] = listener.heard, modes_of(model)
            is_late = step >= 1 and perf_counter() - began > _SECONDS_TO_LISTEN
            if is_late or not listener.is_on or self._is_stopping():
                break
        listener.close()

    def _examine(self, lab: Lab, heard: list[Heard]) -> Report:
        loop, overhearing = self._loop, self._overhearing
        if self._is_stopping():
            raise CalledOff
        case = overhearing.case(
            lab=lab if loop.ranks == 1 else None,
            data=overhearing.data,
            earlier=self._earlier(),
            steps_left=None if loop.control.ending else loop.steps_left(),
            keeps_best=self._options.restore_best,
        )
        if heard:
            case.heard, case.why_deaf = heard, ""
        with ExitStack() as block:
            block.enter_context(loop.randomness.untouched())
            block.enter_context(generators_kept(overhearing.data))
            block.enter_context(torch.compiler.set_stance("force_eager"))
            report = examine(case, ALL)
        if loop.control.ending == "finished" and not case.step:
            return replace(report, findings=(Finding("no_gradient", _NO_STEP), *report))
        return report

    def _earlier(self) -> tuple[int, dict[str, Any]] | None:
        """The weights from before the rate was last raised by hand, or else the first ones."""
        events = self._loop.record.events
        raised = (e for e in events if e["kind"] == "set_lr" and e["source"] != "rescue")
        steps = [e["step"] for e in raised if _largest(e["lr"]) > _largest(e.get("previous", 0))]
        kept = [each for each in self._snapshots.on_line() if each.state]
        before = [each for each in kept if each.step <= max(steps, default=0)]
        found = before[-1] if before else next(iter(kept), None)
        return (found.step, found.state["weights"]) if found and found.state else None


def _largest(rate: float | list[float]) -> float:
    return max(rate) if isinstance(rate, list) else rate
