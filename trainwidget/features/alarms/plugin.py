"""What happens at an alarm: a rescue, a pause with one on offer, a warning or an error."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from ...core.commands import SUPERSEDED, Command, command
from ...core.control.handlers import Handler
from ...core.facts import Notice
from ...core.journal import AUTOMATIC_SOURCES, is_undoable
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...views._context import Subject
from ..options import RunOptions
from .cures import LEAP, Trouble, batch_text, lowering
from .detector import LATELY, WARY_STEPS, Detector
from .rescue import Rescuer
from .vitals import Vitals

_SPIKE = 10  # times the threshold: with rescue on, one such batch is not trained on
_ABSURD_SPIKE = 1000  # not even large targets excuse it
_NAN_CURE = "Check the data for NaN, or lower the learning rate."
_NOT_FINITE = "not finite (NaN or infinite)"


class NonFiniteError(FloatingPointError):
    """The loss or a gradient was NaN or infinite. That batch has not reached the weights."""


class Alarms(Plugin):
    """A run pauses only where someone is shown that: an overnight job must not sit idle."""

    key = "alarms"

    def __init__(
        self,
        loop: Loop,
        subject: Subject | None,
        rescuer: Rescuer,
        options: RunOptions,
        *,
        ours: bool,
    ) -> None:
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._subject, self._ours = subject, ours
        self._rescues_left, self._detector = options.rescues(), Detector()
        self._trouble: Trouble | None = None
        self._rescuer, self._vitals = rescuer, Vitals(subject.model) if subject else None
        self._raised_at, self._is_nan, self._heard_at = -1, False, 0
        self._standing: Trouble | None = None  # until the loss has recovered
        self._is_due_again = False  # the run has come back to it
        self._has_warned = False

    def commands(self) -> dict[str, Handler]:
        rescue = Handler(self._rescuer.rescue, self._cannot_rescue, after_end=True)
        return {"rescue": rescue} if self._subject else {}

    def _cannot_rescue(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else self._rescuer.refusal()

    def on_phase_start(self) -> None:
        self._detector.begin_again()

    def before_change(self, command: Command) -> None:
        record = self._record
        if command.kind == "set_knob" and not self._detector.is_wary(record.progress.step):
            self._detector.begin_again()
        if self._vitals and command.source not in AUTOMATIC_SOURCES:
            self._vitals.look_closely(record.progress.step)
        if command.kind != "set_lr":
            return
        rate = np.max(command.args["lr"])
        by_hand = command.source not in AUTOMATIC_SOURCES
        if rate > record.lr and (by_hand or rate > LEAP * record.lr > 0):
            self._raised_at, lately = record.progress.step, list[float]()
            if losses := record.history.get(self._loop.log.loss or "train/loss"):
                count = max(int((losses.steps[-LATELY:] > self._raised_at - LATELY).sum()), 3)
                lately = [*filter(math.isfinite, losses.values[-count:].tolist())]
            self._detector.rate_was_raised(record.progress.step, lately)

    # Noticing.

    def on_loss(self, step: int, loss: float, targets: float) -> None:
        detector, span, self._heard_at = self._detector, step - self._heard_at, step
        span = 1 if self._ours else min(max(span, 1), LATELY)  # a loop may log now and then
        if not math.isfinite(loss):
            if not self._is_nan:
                held_back = self._ours and not targets
                what = "loss or a gradient" if held_back else "loss"
                reason = f"The {what} was {_NOT_FINITE} at step {step:,}."
                if held_back:
                    batch = batch_text(self._record, step, self._loop.batches_a_step)
                    reason += f" That was {batch}, which was kept out of the weights."
                found = Trouble(reason, self._if_calm(step), finite=False, held_back=held_back)
                self._trouble = self._trouble or found
            self._is_nan, self._record.diverged = True, bool(targets)
            self._loop.plugins.wake()
            return
        self._is_nan = False
        if detector.see(step, loss, targets, span) or (detector.streak and self._is_spike(step)):
            onset, reason = detector.onset, f"The loss exploded to {loss:.3g} at step {step:,}."
            sudden = onset is not None and onset.out_of_the_blue and onset.excess > 3
            self._trouble = self._trouble or Trouble(
                reason, onset.step if onset and sudden else None
            )
        if detector.setback.see(step, loss, span) and detector.armed:
            reason = (
                f"Since the rate was raised at step {detector.setback.raised_at:,}, the loss has "
                f"fallen back from {detector.setback.best:.3g} to {detector.setback.latest:.3g}."
            )
            self._trouble = self._trouble or Trouble(reason, None, since=detector.setback.raised_at)
        is_dead = self._vitals is not None and self._vitals.is_dead
        if self._standing and not (detector.streak or detector.setback.bad or is_dead):
            self._standing, notice = None, self._record.notice
            self._record.notice = None if notice and notice.level == "alarm" else notice
        self._record.diverged = bool(detector.streak or self._trouble or self._standing)
        if self._record.diverged:
            self._loop.plugins.wake()

    def due(self, step: int) -> float:
        return step + 1 if self._trouble else self._vitals.due if self._vitals else math.inf

    def on_update(self, scheduled: float) -> None:
        step = self._loop.position.step
        if self._vitals and self._vitals.has_died(step):
            reason = (
                f"By step {step:,} the network had died: its output no longer depends on its input."
            )
            since = self._raised_at if self._raised_at >= 0 else None
            if not (self._trouble or self._standing):
                self._trouble, self._record.diverged = Trouble(reason, None, since=since), True

    def _is_spike(self, step: int, excess: float = _SPIKE) -> bool:
        onset = self._detector.onset
        if not (self._rescues_left and onset and onset.step == step):
            return False
        return onset.out_of_the_blue and onset.excess > excess

    def _if_calm(self, step: int) -> int | None:
        """A ruinous rate may give NaN at once, but then it does so again."""
        just_raised = 0 <= self._raised_at < step <= self._raised_at + 3
        return step if self._detector.is_calm(0) and not just_raised else None

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        """In a regression, large targets explain a loss that is no worse than predicting zero."""
        detector, step = self._detector, self._record.progress.step
        if not (detector.streak and self._subject) or step <= detector.wary_until:
            return
        if self._loop.agree(self._subject.objective.beats_zero(loss, target)):
            detector.streak = 0
            if self._trouble and self._trouble.finite and not self._is_spike(step, _ABSURD_SPIKE):
                self._trouble, detector.armed = None, True
            self._record.diverged = bool(self._trouble or self._standing)

    def on_skipped_batch(self, what: str) -> None:
        control, record, step = self._control, self._record, self._record.progress.step
        due = control.scheduled[0] if control.scheduled else None
        if due and (due.step, due.command.kind) == (step, "skip_batch"):
            control.note(control.scheduled.popleft().command)
            return
        batch = batch_text(record, step + 1, self._loop.batches_a_step)
        reason = (
            f"The {what} was {_NOT_FINITE} at step {step + 1:,}, in {batch}. "
            "That batch was left out, and the weights are those from before it."
        )
        trouble = Trouble(reason, self._if_calm(step + 1), finite=False, left_out=True)
        self._fail_if_nobody_helps(trouble)
        record.note("skip_batch", "guard", batch=batch)
        self._trouble = trouble

    def _fail_if_nobody_helps(self, trouble: Trouble) -> None:
        can_go_on = trouble.batch is not None or self._record.earliest is not None
        if not (self._can_pause() or self._is_trying() or (self._rescues_left and can_go_on)):
            raise NonFiniteError(f"{trouble.reason} {_NAN_CURE}")

    def _can_pause(self) -> bool:
        return self._loop.agree(self._loop.can_pause())

    def _is_replayed(self) -> bool:
        """The run has been this way before, and somebody let it go on."""
        last = next(filter(is_undoable, reversed(self._record.events)), None)
        if last is None or last["source"] != "replay":
            return False
        is_its_doing = self._record.progress.step <= last["step"] + WARY_STEPS
        return is_its_doing or bool(self._control.scheduled)

    def _is_trying(self) -> bool:
        return self._control.busy and not self._control.retraining

    # Acting.

    def on_boundary(self) -> None:
        if self._trouble is None:
            return
        trouble, self._trouble, control = self._trouble, None, self._control
        if not (trouble.left_out or trouble.held_back):
            self._standing = trouble
        rolls_back_anyway = any(each.command.kind == "roll_back" for each in control.scheduled)
        if control.ending in ("stopped", "failed") or self._is_trying() or rolls_back_anyway:
            return
        if control.retraining:
            if not trouble.left_out:
                return
            control.pause()
        if trouble.held_back and not self._is_replayed():
            self._fail_if_nobody_helps(trouble)
        self._loop.publish()
        self._act(trouble)

    def on_end(self) -> None:
        """A watched loop may end before its last losses have been heard."""
        if self._trouble and not self._ours:
            self._rescues_left = 0
            self.on_boundary()

    def _act(self, trouble: Trouble) -> None:
        control, record, rescuer, reason = (
            self._control,
            self._record,
            self._rescuer,
            trouble.reason,
        )
        goes_on = rescuer.is_on_trial(trouble)
        rescuer.consider(trouble, self._detector.level)
        is_rescued = bool(rescuer.cures and (self._rescues_left or (goes_on and rescuer.was_asked)))
        if not (is_rescued or trouble.left_out) and self._is_replayed():
            return
        if not trouble.left_out:
            healthy = lowering(record, self._loop.log.loss or "train/loss", self._detector.level)
            record.note("alarm", "guard", reason=reason, healthy=healthy.step)
        if is_rescued:
            # Leaving a batch out uses up no rescue: a bad row comes again in every epoch.
            is_free = rescuer.cures[0].kind in ("batch", "go on") or not self._rescues_left
            self._rescues_left -= not is_free
            rescuer.rescue(command("rescue", "rescue"))
            self._loop.settle()
            return
        if self._can_pause():
            control.pause()
        elif trouble.left_out:
            raise NonFiniteError(f"{reason} {_NAN_CURE}")
        elif not self._has_warned:
            self._has_warned = True
            record.warn(f"{reason} With rescue=True the run goes back and tries to cure that.")
        self._show(reason)

    def _show(self, reason: str) -> None:
        cure = next(iter(self._rescuer.cures), None)
        offer = command("rescue", "control") if cure else None
        self._record.notice = Notice(
            "alarm", reason, offer, f"Rescue: {cure.words}" if cure else ""
        )

    def publish(self) -> None:
        """After a switch or a resume, an alarm that had not been answered stands."""
        if self._is_due_again and not self._control.busy and self._record.earliest is not None:
            self._is_due_again = False
            if (trouble := self._standing) and not self._is_replayed():
                self._rescuer.consider(trouble, self._detector.level)
                self._show(trouble.reason)
                if self._can_pause() and not self._control.ending:
                    self._control.pause()

    def state_dict(self) -> dict[str, Any]:
        own = {"raised_at": self._raised_at, "heard_at": self._heard_at}
        return (
            self._detector.state_dict()
            | own
            | {"standing": self._standing and asdict(self._standing)}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)
        self._raised_at, self._heard_at = state.get("raised_at", -1), state.get("heard_at", 0)
        self._standing = Trouble(**saved) if (saved := state.get("standing")) else None
        self._trouble, self._is_nan = None, bool(self._standing and not self._standing.finite)
        if self._vitals:
            self._vitals.is_dead = False
            self._vitals.look_closely(self._loop.position.step)
        self._record.diverged, self._is_due_again = self._standing is not None, True
