"""The plugin that weighs the signs of divergence, and then rescues, pauses, warns or raises."""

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
from .cures import LEAP, SKIPS, Anomaly, batch_text, rate_leap
from .loss_checks import WARY_STEPS, ExplosionDetector, Onset
from .rescue import Rescuer
from .weight_checks import VOTES, DeadNetworkDetector, WeightSamples

_RECENT = 20  # steps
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
    """The hooks of a step note an anomaly, and ``on_boundary`` acts on it.

    A run pauses only where someone can see that, since an overnight job must not sit idle.
    """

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
        self._rescues_left, self._detector = options.rescues(), ExplosionDetector()
        self._rescuer, self._weights = rescuer, WeightSamples(loop.model)
        self._death = DeadNetworkDetector(loop.model) if subject else None
        self._pending: Anomaly | None = None  # found, and not yet acted on
        self._active: Anomaly | None = None  # acted on, and the loss has not recovered since
        self._was_loaded = False  # a state was loaded, so an active alarm is shown again
        self._raised_at, self._is_nan, self._last_loss_at = -1, False, 0
        self._healthy_at = 0  # where the phase began, or earlier if it began with signs of harm
        self._has_warned = self._has_told_of_drift = False
        self._checked_end_at = -1  # the step at which _check_last_steps ran
        loop.log.on_loss = self._on_loss

    def commands(self) -> dict[str, Handler]:
        rescue = Handler(self._rescuer.rescue, self._cannot_rescue, after_end=True)
        return {"rescue": rescue} if self._subject else {}

    def _cannot_rescue(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else self._rescuer.refusal()

    def on_phase_start(self) -> None:
        """Measure the loss's baseline again, unless the last phase ended with signs of harm."""
        step = self._loop.position.step
        harm = self._active or self._pending or (self._signs_of_harm(step) if step else None)
        self._healthy_at = min(step, harm.since) if harm and harm.since is not None else step
        if not harm:
            self._detector.restart()
        self._weights.take(step)

    def before_change(self, command: Command) -> None:
        record, step = self._record, self._record.progress.step
        by_hand = command.source not in AUTOMATIC_SOURCES
        self._loop.log.loss_limit = -math.inf  # until the next boundary works it out again
        if command.kind == "set_knob" and not self._detector.is_wary(step):
            self._detector.restart()
        if self._death and by_hand:
            self._death.check_soon(step)
        if command.kind != "set_lr":
            return
        rate = np.max(command.args["lr"])
        if rate > record.lr and (by_hand or rate > LEAP * record.lr > 0):
            self._raised_at, recent = step, list[float]()
            if losses := record.history.get(self._loop.log.loss or "train/loss"):
                count = max(int((losses.steps[-_RECENT:] > step - _RECENT).sum()), 3)
                recent = [*filter(math.isfinite, losses.values[-count:].tolist())]
            self._detector.rate_was_raised(step, recent)
            self._weights.take(step)

    # Detecting.

    def _on_loss(self, step: int, loss: float, targets: float) -> None:
        detector, setback = self._detector, self._detector.setback
        # A watched loop may log only now and then.
        span = 1 if self._guards_updates else min(max(step - self._last_loss_at, 1), _RECENT)
        self._last_loss_at = step
        if not math.isfinite(loss):
            if not (self._is_nan or self._pending):
                self._pending = self._nonfinite(step, self._guards_updates and not targets)
            self._is_nan, self._record.diverged = True, bool(targets)
            self._loop.plugins.wake()
            return
        self._is_nan = False
        if detector.update(step, loss, targets, span) or (detector.streak and self._is_spike(step)):
            self._check_explosion(step, loss, span)
        if setback.update(step, loss, span) and detector.armed and not self._pending:
            reason = (
                f"Since the rate was raised at step {setback.raised_at:,}, the loss has "
                f"gone back up from {setback.best:.3g} to {setback.latest:.3g}."
            )
            self._pending = Anomaly(reason, None, since=setback.raised_at)
        if self._active and not (detector.streak or setback.bad or self._is_dead()):
            self._active, notice = None, self._record.notice
            self._record.notice = None if notice and notice.level == "alarm" else notice
        self._record.diverged = bool(detector.streak or self._pending or self._active)
        if self._record.diverged:
            self._loop.plugins.wake()

    def _nonfinite(self, step: int, held_back: bool) -> Anomaly:
        what = "loss or a gradient" if held_back else "loss"
        reason = f"The {what} was {_NOT_FINITE} at step {step:,}."
        if held_back:
            batch = batch_text(self._record, step, self._loop.batches_a_step)
            reason += f" That was {batch}, which was kept out of the weights."
        return Anomaly(reason, self._suspect_batch(step), finite=False, held_back=held_back)

    def _check_explosion(self, step: int, loss: float, span: int) -> None:
        """Tell an explosion from harder data, with which the weights move as they did before."""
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
            batch = onset.step if onset.is_sudden and onset.excess > 3 else None
            since = max(onset.step - span - 1, 0)  # its weights gave an ordinary loss
            if since < max((each.start or 0 for each in self._record.plan), default=0) + _RUN_UP:
                since = self._healthy_at
            self._pending = self._pending or Anomaly(reason, batch, since=since)
            return
        detector.accept()
        if not (self._has_told_of_drift or self._record.notice):
            self._has_told_of_drift = True
            self._record.notice = Notice("info", _DRIFT.format(loss, detector.level))

    def _signs_of_harm(self, step: int) -> Anomaly | None:
        """Signs of harm that the loss has not had the time to confirm."""
        self._loop.publish()  # it fetches the last losses from the device
        detector, raised_at, weights = self._detector, self._raised_at, self._weights
        is_high = bool(detector.streak or detector.setback.bad)
        if raised_at >= 0 and detector.is_wary(step):
            needed = 2 if self._last_loss_at == step else _RUN_UP  # a loop may log now and then
            is_unseen = max(self._last_loss_at, step - _RUN_UP) <= raised_at + needed
            is_unproven = (is_unseen and raised_at > 0) or detector.has_risen()
            if is_high or (is_unproven and weights.moved_since(raised_at) > _FAR):
                return Anomaly(f"The rate was raised at step {raised_at:,}", None, since=raised_at)
        since = max(step - _RECENT, self._healthy_at)
        leapt_at = rate_leap(self._record, max(since, self._healthy_at + _RUN_UP))  # past a warm-up
        if leapt_at is not None and leapt_at > raised_at and weights.moved_since(leapt_at) > _FAR:
            return Anomaly(f"The rate leapt after step {leapt_at:,}", None, since=leapt_at)
        if is_high and weights.leapt_since(since, 2 * _FAR):
            return Anomaly(f"The weights leapt after step {since:,}", None, since=since)
        return None

    def _is_dead(self) -> bool:
        return self._death is not None and self._death.is_dead

    def due(self, step: int) -> float:
        left = self._loop.steps_left()
        near_end = math.inf if left is None else step + max(left - VOTES, 1)
        checks = min(self._weights.due, self._death.due if self._death else math.inf, near_end)
        return step + 1 if self._pending else checks

    def on_update(self, scheduled: float) -> None:
        step, death = self._loop.position.step, self._death
        if step >= self._weights.due:
            self._weights.take(step)
        if death and death.has_died(step) and not (self._pending or self._active):
            reason = (
                f"By step {step:,} the network had died: its output no longer depends on its input."
            )
            self._pending, self._record.diverged = Anomaly(reason, None, since=death.alive_at), True

    def _is_spike(self, step: int, excess: float = _SPIKE) -> bool:
        onset = self._detector.onset
        if not (self._rescues_left and onset and onset.step == step):
            return False
        return onset.is_sudden and onset.excess > excess

    def _suspect_batch(self, step: int) -> int | None:
        """``step``, if its batch may be to blame: the loss was calm, and no rate just raised."""
        just_raised = 0 <= self._raised_at < step <= self._raised_at + 3
        return step if self._detector.is_calm(0) and not just_raised else None

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        """Excuse a regression's high loss if it beats predicting zero: the targets are large."""
        detector, step = self._detector, self._record.progress.step
        if not (detector.streak and self._subject) or step <= detector.wary_until:
            return
        if self._loop.agree(self._subject.objective.beats_zero(loss, target)):
            detector.streak = 0
            if self._pending and self._pending.finite and not self._is_spike(step, _ABSURD_SPIKE):
                self._pending, detector.armed = None, True
            self._record.diverged = bool(self._pending or self._active)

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
        anomaly = Anomaly(reason, self._suspect_batch(step + 1), finite=False, left_out=True)
        self._fail_if_nobody_helps(anomaly)
        record.note("skip_batch", "guard", batch=batch)
        self._pending = anomaly

    def _fail_if_nobody_helps(self, anomaly: Anomaly) -> None:
        can_go_on = anomaly.batch is not None or self._record.earliest is not None
        if not (self._can_pause() or self._in_trial() or (self._rescues_left and can_go_on)):
            raise NonFiniteError(f"{anomaly.reason} {_NAN_CURE}")

    def _can_pause(self) -> bool:
        return self._loop.agree(self._loop.can_pause())

    def _is_replayed(self) -> bool:
        """Whether a replay is steering. In the original run somebody let this anomaly pass."""
        last = next(filter(is_undoable, reversed(self._record.events)), None)
        if last is None or last["source"] != "replay":
            return False
        is_its_doing = self._record.progress.step <= last["step"] + WARY_STEPS
        return is_its_doing or bool(self._control.scheduled)

    def _in_trial(self) -> bool:
        return self._control.busy and not self._control.retraining

    # Acting.

    def on_boundary(self) -> None:
        left, step = self._loop.steps_left(), self._loop.position.step
        if left == VOTES and self._death:
            self._death.check_soon(step)
        if left == 0 or self._control.ending == "finished":
            self._check_last_steps()
        if self._active and self._active.in_trial and not self._control.busy:
            self._pending = self._active
        self._handle_pending()
        is_calm = not (self._record.diverged or self._is_nan)
        self._loop.log.loss_limit = self._detector.harmless_up_to(step) if is_calm else -math.inf

    def _check_last_steps(self) -> None:
        """Sound the alarm on mere signs of harm, since no more losses will come to confirm them."""
        step = self._loop.position.step
        if self._checked_end_at != step and not (self._pending or self._active):
            self._checked_end_at = step
            if harm := self._signs_of_harm(step):
                reason = f"{harm.reason}, and the run ends at {step:,} with signs of harm."
                self._pending, self._record.diverged = replace(harm, reason=reason), True

    def _handle_pending(self) -> None:
        """Act on a pending anomaly, unless the run is stopping, in a trial or retraining."""
        if self._pending is None:
            return
        anomaly, self._pending, control = self._pending, None, self._control
        if not (anomaly.left_out or anomaly.held_back):
            self._active = replace(anomaly, in_trial=self._in_trial())
        rolls_back_anyway = any(each.command.kind == "roll_back" for each in control.scheduled)
        if control.ending in ("stopped", "failed") or self._in_trial() or rolls_back_anyway:
            return
        if control.retraining:
            if not anomaly.left_out:
                return
            control.pause()
        if anomaly.held_back and not self._is_replayed():
            self._fail_if_nobody_helps(anomaly)
        self._loop.publish()
        self._act(anomaly)

    def on_end(self) -> None:
        """Offer a rescue if the run finishes with ruined weights."""
        control, rescues = self._control, self._rescues_left
        self._rescues_left = 0  # it is too late to rescue the run unasked
        if control.ending == "finished":
            self._check_last_steps()
        if not self._guards_updates or control.ending == "finished":
            self._handle_pending()  # a watched loop may end before its last losses have arrived
        self._rescues_left, notice = rescues, self._record.notice
        if self._active and control.ending == "finished" and not (notice and notice.offer):
            self._offer_again(self._active)

    def _act(self, anomaly: Anomaly) -> None:
        """Rescue the run if that is allowed. Otherwise pause it, or else raise or warn."""
        control, record, rescuer = self._control, self._record, self._rescuer
        was_asked = rescuer.was_asked and rescuer.is_recurrence(anomaly)
        reason, healthy = anomaly.reason, rescuer.plan(anomaly, self._detector.level)
        is_rescued = bool(rescuer.cures and (self._rescues_left or was_asked))
        if not (is_rescued or anomaly.left_out) and self._is_replayed():
            return
        if not anomaly.left_out:
            record.note("alarm", "guard", reason=reason, healthy=healthy)
        if is_rescued:
            # Leaving a batch out uses up no rescue: a bad row comes again in every epoch.
            if self._rescues_left and rescuer.cures[0].kind not in SKIPS:
                self._rescues_left -= 1
            rescuer.rescue(command("rescue", "rescue"))
            self._loop.settle()
            return
        if self._can_pause():
            control.pause()
        elif anomaly.left_out:
            raise NonFiniteError(f"{reason} {_NAN_CURE}")
        elif not (self._has_warned or (control.ending and self._loop.host.shows_pauses())):
            self._has_warned = True
            record.warn(f"{reason} With rescue=True the run goes back and tries to cure that.")
        self._show(reason)

    def _show(self, reason: str) -> None:
        offer, label = None, ""
        if cures := self._rescuer.cures:
            offer, label = command("rescue", "control"), f"Rescue: {cures[0].text}"
        self._record.notice = Notice("alarm", reason, offer, label)

    def _offer_again(self, anomaly: Anomaly) -> None:
        self._rescuer.plan(anomaly, self._detector.level)
        self._show(anomaly.reason)

    def publish(self) -> None:
        """Show an active alarm again after a switch or a resume, and while the network is dead."""
        control, anomaly = self._control, self._active
        if control.busy or self._record.earliest is None:
            return
        was_loaded, self._was_loaded = self._was_loaded, False
        if not anomaly or self._is_replayed():
            return
        if was_loaded:
            self._offer_again(anomaly)
            if self._can_pause() and not control.ending:
                control.pause()
        elif self._is_dead() or self._is_nan:
            notice = self._record.notice  # another one, such as a trial's, stays until it trains on
            if not notice or (notice.level != "alarm" and not control.paused):
                self._offer_again(anomaly)

    def state_dict(self) -> dict[str, Any]:
        return self._detector.state_dict() | {
            "raised_at": self._raised_at,
            "heard_at": self._last_loss_at,
            "sound_at": self._healthy_at,
            "standing": asdict(self._active) if self._active else None,
            "vitals": [self._death.is_dead, self._death.alive_at] if self._death else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.load_state_dict(state)
        self._loop.log.loss_limit = -math.inf
        self._raised_at, self._last_loss_at = state.get("raised_at", -1), state.get("heard_at", 0)
        self._healthy_at, self._checked_end_at = state.get("sound_at", 0), -1
        self._active = Anomaly(**saved) if (saved := state.get("standing")) else None
        self._pending, self._is_nan = None, bool(self._active and not self._active.finite)
        self._weights.clear()
        if death := self._death:
            death.is_dead, death.alive_at = state.get("vitals") or (False, None)
            death.check_soon(self._loop.position.step)
        self._record.diverged, self._was_loaded = self._active is not None, True
