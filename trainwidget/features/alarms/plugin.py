"""What happens at an alarm: a rescue, a pause with one on offer, a warning or an error."""

import math
from dataclasses import asdict, replace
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
from .cures import LEAP, Trouble, batch_text, lowering, rate_leap
from .detector import LATELY, WARY_STEPS, Detector, Onset
from .rescue import Rescuer
from .vitals import CHECKS, DeathCheck, WeightSamples

_SPIKE = 100  # times the threshold: with rescue on, one such batch is not trained on
_ABSURD_SPIKE = 1000  # neither large targets nor harder data excuse it
_RUNAWAY = 3  # fourfold rises of the loss without a fall: that is divergence, however slow
_RUN_UP = 10  # steps for which the weights may be running away before the loss shows it
_FAR = 0.12  # times their size: weights that a raised rate has moved so far may be ruined
_DRIFT = (
    "The loss has risen to {:.3g}, from {:.3g} at first. That is usual in reinforcement learning "
    "and in a curriculum. Otherwise, lower the learning rate."
)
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
        guards_updates: bool,
    ) -> None:
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._subject, self._guards_updates = subject, guards_updates
        self._rescues_left, self._detector = options.rescues(), Detector()
        self._trouble: Trouble | None = None
        self._rescuer, self._weights = rescuer, WeightSamples(loop.model)
        self._death = DeathCheck(loop.model) if subject else None
        self._raised_at, self._is_nan, self._heard_at = -1, False, 0
        self._standing: Trouble | None = None  # until the loss has recovered
        self._is_unanswered = False  # the run has come back to it
        self._sound_at = 0  # where the phase began, or before that if it began in doubt
        self._has_warned = self._has_told_of_drift = False
        self._judged_at = -1  # as the last step

    def commands(self) -> dict[str, Handler]:
        rescue = Handler(self._rescuer.rescue, self._cannot_rescue, after_end=True)
        return {"rescue": rescue} if self._subject else {}

    def _cannot_rescue(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else self._rescuer.refusal()

    def on_phase_start(self) -> None:
        """It may rescale the loss. But if the last one ended in doubt, the loss is to settle it."""
        step = self._loop.position.step
        doubt = self._standing or self._trouble or (self._doubt(step) if step else None)
        self._sound_at = min(step, doubt.since) if doubt and doubt.since is not None else step
        if not doubt:
            self._detector.begin_again()
        self._weights.take(step)

    def before_change(self, command: Command) -> None:
        record = self._record
        if command.kind == "set_knob" and not self._detector.is_wary(record.progress.step):
            self._detector.begin_again()
        if self._death and command.source not in AUTOMATIC_SOURCES:
            self._death.check_soon(record.progress.step)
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
            self._weights.take(record.progress.step)

    # Noticing.

    def on_loss(self, step: int, loss: float, targets: float) -> None:
        detector, span, self._heard_at = self._detector, step - self._heard_at, step
        # A watched loop may log only now and then.
        span = 1 if self._guards_updates else min(max(span, 1), LATELY)
        if not math.isfinite(loss):
            if not self._is_nan:
                held_back = self._guards_updates and not targets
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
            self._judge_leap(step, loss, span)
        if detector.setback.see(step, loss, span) and detector.armed:
            reason = (
                f"Since the rate was raised at step {detector.setback.raised_at:,}, the loss has "
                f"gone back up from {detector.setback.best:.3g} to {detector.setback.latest:.3g}."
            )
            self._trouble = self._trouble or Trouble(reason, None, since=detector.setback.raised_at)
        if self._standing and not (detector.streak or detector.setback.bad or self._is_dead()):
            self._standing, notice = None, self._record.notice
            self._record.notice = None if notice and notice.level == "alarm" else notice
        self._record.diverged = bool(detector.streak or self._trouble or self._standing)
        if self._record.diverged:
            self._loop.plugins.wake()

    def _judge_leap(self, step: int, loss: float, span: int) -> None:
        """Harder data can make the loss leap too, but then the weights move as they did before."""
        detector, onset = self._detector, self._detector.onset or Onset(step, 1, False)
        is_harm = (
            detector.is_wary(onset.step)
            or self._is_spike(step)
            or detector.climbs >= _RUNAWAY
            or onset.excess > _ABSURD_SPIKE
            or self._weights.leapt_since(onset.step - span - _RUN_UP)
        )
        if is_harm:
            reason = f"The loss exploded to {loss:.3g} at step {step:,}."
            batch = onset.step if onset.out_of_the_blue and onset.excess > 3 else None
            self._trouble = self._trouble or Trouble(reason, batch, since=self._before(onset, span))
            return
        detector.accept()
        if not (self._has_told_of_drift or self._record.notice):
            self._has_told_of_drift = True
            self._record.notice = Notice("info", _DRIFT.format(loss, detector.level))

    def _before(self, onset: Onset, span: int = 1) -> int:
        """The last step whose weights gave an ordinary loss, as far as that is known."""
        step = max(onset.step - span - 1, 0)
        starts = (each.start or 0 for each in self._record.plan)
        return self._sound_at if step < max(starts, default=0) + _RUN_UP else step

    def _doubt(self, step: int) -> Trouble | None:
        """Signs of harm that the loss has not had the time to confirm."""
        self._loop.publish()  # it fetches the last losses from the device
        detector, raised_at, weights = self._detector, self._raised_at, self._weights
        is_high = bool(detector.streak or detector.setback.bad)
        if raised_at >= 0 and detector.is_wary(step):
            needed = 2 if self._heard_at == step else _RUN_UP  # a loop may log now and then
            is_unseen = max(self._heard_at, step - _RUN_UP) <= raised_at + needed
            is_unproven = (is_unseen and raised_at > 0) or detector.has_risen()
            if is_high or (is_unproven and weights.moved_since(raised_at) > _FAR):
                return Trouble(f"The rate was raised at step {raised_at:,}", None, since=raised_at)
        since = max(step - LATELY, self._sound_at)
        leapt_at = rate_leap(self._record, max(since, self._sound_at + _RUN_UP))  # past a warm-up
        if leapt_at is not None and leapt_at > raised_at and weights.moved_since(leapt_at) > _FAR:
            return Trouble(f"The rate leapt after step {leapt_at:,}", None, since=leapt_at)
        if is_high and weights.leapt_since(since, 2 * _FAR):
            return Trouble(f"The weights leapt after step {since:,}", None, since=since)
        return None

    def _is_dead(self) -> bool:
        return self._death is not None and self._death.is_dead

    def due(self, step: int) -> float:
        left = self._loop.steps_left()
        near_end = math.inf if left is None else step + max(left - CHECKS, 1)
        checks = min(self._weights.due, self._death.due if self._death else math.inf, near_end)
        return step + 1 if self._trouble else checks

    def on_update(self, scheduled: float) -> None:
        step, death = self._loop.position.step, self._death
        if step >= self._weights.due:
            self._weights.take(step)
        if death and death.has_died(step) and not (self._trouble or self._standing):
            reason = (
                f"By step {step:,} the network had died: its output no longer depends on its input."
            )
            self._trouble, self._record.diverged = Trouble(reason, None, since=death.alive_at), True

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
        left, step = self._loop.steps_left(), self._loop.position.step
        if left == CHECKS and self._death:
            self._death.check_soon(step)
        if left == 0 or self._control.ending == "finished":
            self._judge_last_steps()
        if self._standing and self._standing.in_trial and not self._control.busy:
            self._trouble = self._standing
        self._answer()

    def _judge_last_steps(self) -> None:
        """No loss will follow to settle a doubt, and an alarm now costs no training."""
        step = self._loop.position.step
        if self._judged_at != step and not (self._trouble or self._standing):
            self._judged_at = step
            if doubt := self._doubt(step):
                reason = f"{doubt.reason}, and the run ends at {step:,} with signs of harm."
                self._trouble, self._record.diverged = replace(doubt, reason=reason), True

    def _answer(self) -> None:
        if self._trouble is None:
            return
        trouble, self._trouble, control = self._trouble, None, self._control
        if not (trouble.left_out or trouble.held_back):
            self._standing = replace(trouble, in_trial=self._is_trying())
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
        """A run never finishes over ruined weights without the way back on offer."""
        control, self._rescues_left, rescues = self._control, 0, self._rescues_left
        if control.ending == "finished":
            self._judge_last_steps()
        if not self._guards_updates or control.ending == "finished":
            self._answer()  # a watched loop may end before its last losses have been heard
        self._rescues_left, notice = rescues, self._record.notice
        if self._standing and control.ending == "finished" and not (notice and notice.offer):
            self._offer_again(self._standing)

    def _act(self, trouble: Trouble) -> None:
        control, record, rescuer = self._control, self._record, self._rescuer
        reason, loss = trouble.reason, self._loop.log.loss or "train/loss"
        goes_on = rescuer.is_on_trial(trouble)
        rescuer.consider(trouble, self._detector.level)
        is_rescued = bool(rescuer.cures and (self._rescues_left or (goes_on and rescuer.was_asked)))
        if not (is_rescued or trouble.left_out) and self._is_replayed():
            return
        if not trouble.left_out:
            healthy = lowering(record, trouble, loss, self._detector.level)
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
        elif not (self._has_warned or (control.ending and self._loop.host.shows_pauses())):
            self._has_warned = True
            record.warn(f"{reason} With rescue=True the run goes back and tries to cure that.")
        self._show(reason)

    def _show(self, reason: str) -> None:
        cure = next(iter(self._rescuer.cures), None)
        offer = command("rescue", "control") if cure else None
        self._record.notice = Notice(
            "alarm", reason, offer, f"Rescue: {cure.words}" if cure else ""
        )

    def _offer_again(self, trouble: Trouble) -> None:
        self._rescuer.consider(trouble, self._detector.level)
        self._show(trouble.reason)

    def publish(self) -> None:
        """An alarm stands after a switch or a resume, and while the network is dead."""
        control, trouble = self._control, self._standing
        if control.busy or self._record.earliest is None:
            return
        is_unanswered, self._is_unanswered = self._is_unanswered, False
        if not trouble or self._is_replayed():
            return
        if is_unanswered:
            self._offer_again(trouble)
            if self._can_pause() and not control.ending:
                control.pause()
        elif self._is_dead() or self._is_nan:
            notice = self._record.notice  # another one, such as a trial's, stays until it trains on
            if not notice or (notice.level != "alarm" and not control.paused):
                self._offer_again(trouble)

    def state_dict(self) -> dict[str, Any]:
        return self._detector.state_dict() | {
            "raised_at": self._raised_at,
            "heard_at": self._heard_at,
            "sound_at": self._sound_at,
            "standing": self._standing and asdict(self._standing),
            "vitals": self._death and [self._death.is_dead, self._death.alive_at],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)
        self._raised_at, self._heard_at = state.get("raised_at", -1), state.get("heard_at", 0)
        self._sound_at, self._judged_at = state.get("sound_at", 0), -1
        self._standing = Trouble(**saved) if (saved := state.get("standing")) else None
        self._trouble, self._is_nan = None, bool(self._standing and not self._standing.finite)
        self._weights.clear()
        if death := self._death:
            death.is_dead, death.alive_at = state.get("vitals") or (False, None)
            death.check_soon(self._loop.position.step)
        self._record.diverged, self._is_unanswered = self._standing is not None, True
