"""The ``diagnose`` command: experiment on recorded steps, and report what is wrong."""

from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from ...core.commands import STOPPED, SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler
from ...core.present.report import FAILED, Finding, Report
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ..activity import activity, is_stopping
from ..options import RunOptions
from ..undo.snapshots import SnapshotKeeper
from .checks import ALL_CHECKS, run_checks
from .context import CheckContext, abridged
from .experiments import Experiments
from .replayer import Stopped

_SECONDS = 24
_NO_STEP = (
    "The loop has ended without one call of optimizer.step(), so no weight has changed. Call it "
    "after loss.backward()."
)


class Diagnosis(Plugin):
    """``in_users_loop`` is true where the loop's own code may call ``run.diagnose()``."""

    def __init__(
        self,
        loop: Loop,
        experiments: Experiments,
        snapshots: SnapshotKeeper,
        options: RunOptions,
        *,
        in_users_loop: bool,
    ) -> None:
        self._loop, self._experiments, self._snapshots = loop, experiments, snapshots
        self._options, self._in_users_loop = options, in_users_loop
        self._change_before: list[Any] = []  # the last one before the latest report

    def commands(self) -> dict[str, Handler]:
        handler = Handler(
            self._diagnose, self._refusal, after_end=True, apply_at_once=self._diagnose_at_once
        )
        return {"diagnose": handler}

    def publish(self) -> None:
        """Mark the report as stale once the run has been changed or rewound."""
        record = self._loop.record
        if (report := record.report) is not None and self._change_before:
            has_changed = [record.undo_to] != self._change_before
            if (is_stale := has_changed or record.progress.step < report.step) != report.is_stale:
                record.report = replace(report, is_stale=is_stale)

    def _refusal(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else None

    def _diagnose_at_once(self, sent: Command) -> object:
        """Answer a watched loop's own code, which cannot wait for a boundary."""
        loop = self._loop
        is_own_code = self._in_users_loop and loop.control.mailbox.on_reader()
        if not is_own_code or loop.ranks > 1 or loop.control.busy or loop.superseded:
            return NotImplemented
        self._loop.publish()
        with suppress(CommandError):
            report = self._diagnose()
            self._loop.record.announce()
            return report
        return None

    def _diagnose(self, _: Command | None = None) -> Report:
        loop, record = self._loop, self._loop.record
        try:
            with (
                activity(loop, "diagnosing"),
                torch.compiler.set_stance("force_eager"),
                self._experiments.context(perf_counter() + _SECONDS) as ctx,
            ):
                record.report = self._examine(ctx)
        except Stopped:
            raise CommandError(STOPPED) from None
        self._change_before = [record.undo_to]
        return record.report

    def _examine(self, ctx: CheckContext) -> Report:
        if is_stopping(loop := self._loop):
            raise Stopped
        if loop.ranks > 1:
            ctx.replayer = None
        ctx.earlier, ctx.keeps_best = self._earlier(), self._options.restore_best
        ctx.steps_left = None if loop.control.ending else loop.steps_left()
        report = run_checks(ctx, ALL_CHECKS)
        if failed := [kind for kind, why in report.skipped.items() if why.startswith(FAILED)]:
            text = f"{abridged(failed)} could not be checked, so a fault may have been missed."
            last = Finding("check_failed", f"{text} {report.skipped[failed[0]]}")
            report = replace(report, findings=(*report, last))
        if loop.control.ending == "finished" and not ctx.step:
            return replace(report, findings=(Finding("no_gradient", _NO_STEP), *report))
        return report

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
