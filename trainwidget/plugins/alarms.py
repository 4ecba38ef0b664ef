"""A loss that explodes or is not finite: noticing it, and offering the way back."""

from typing import Any

import numpy as np
from torch import Tensor

from ..core.commands import Command, command
from ..core.journal import AUTOMATIC_SOURCES
from ..core.present.text import rate_text
from ..core.record import Notice
from ..views._context import Subject
from .needs import AnyLoop
from .options import RunOptions
from .plugin import Plugin

_OPENING_STEPS = 10  # they set the level that later losses are held against
_FIRST_TARGETS = 24  # a loss over fewer can be tiny by luck, so the largest until then is taken
_STREAK = 8  # steps over the threshold, less those under it; one far over counts for several
_WARY_STEPS = 100  # after a raised rate, the threshold comes from the losses of the last steps
_LATELY = 20
_LOOK_BACK = 200
_MARGIN = 10


class NonFiniteError(FloatingPointError):
    """The loss or a gradient was NaN or infinite. The weights are those from before that batch."""


class Alarms(Plugin):
    key = "alarms"

    def __init__(self, loop: AnyLoop, subject: Subject, options: RunOptions) -> None:
        self._loop, self._record, self._control = loop, loop.record, loop.control
        self._subject, self._replays = subject, bool(options.replay)
        self._rescues_left = options.rescues()
        self._level = 0.0
        self.phase_began()
        self._armed = True
        self._trouble: tuple[str, bool] | None = None  # what happened, and whether it is fatal

    def phase_began(self) -> None:
        self._steps, self._targets, self._first = 0, 0.0, 0.0  # of the phase's opening
        self._streak, self._wary_until, self._wary_of = 0, 0, 0.0

    def before_change(self, command: Command) -> None:
        if command.kind == "set_knob":  # it may scale the loss
            self.phase_began()
        elif command.kind == "set_lr" and command.source not in AUTOMATIC_SOURCES:
            self._grow_wary(float(np.max(command.args["lr"])))

    def _grow_wary(self, lr: float) -> None:
        """A raised rate often wrecks a network by sending its loss back to where it began."""
        record = self._record
        if lr <= record.lr or self._steps < _OPENING_STEPS or "train/loss" not in record.history:
            return
        step, lately = record.progress.step, record.history["train/loss"].values[-_LATELY:]
        threshold = max(3 * float(np.abs(lately).max()), self._level / 2)
        self._wary_of = min(threshold, self._wary_of) if step <= self._wary_until else threshold
        self._wary_until = step + _WARY_STEPS

    def saw_loss(self, step: int, loss: float, targets: float) -> None:
        if self._targets < _FIRST_TARGETS:
            self._first = max(self._first, abs(loss))
        if self._steps < _OPENING_STEPS or self._targets < _FIRST_TARGETS:
            self._steps, self._targets = self._steps + 1, self._targets + targets
            # A rate that is too high shows at once, and must not pass for the usual level.
            if abs(loss) <= 4 * max(self._first, 0.25):
                self._level = max(self._level, abs(loss))
        threshold = max(1.0, 4 * self._level)
        if step <= self._wary_until:
            threshold = min(threshold, self._wary_of)
        if loss <= threshold:
            self._streak = max(self._streak - 1, 0)
            self._armed = self._armed or not self._streak
            return
        weight = 4 if loss > 10 * threshold else 2 if loss > 3 * threshold else 1
        self._streak = min(self._streak + weight, _STREAK)
        if self._streak >= _STREAK and self._armed:
            self._armed = False
            self._trouble = f"The loss exploded to {loss:.3g} at step {step:,}.", False

    def stepped(self, loss: Tensor | None, target: Any) -> None:
        """In a regression, large targets explain a loss that is no worse than predicting zero."""
        if not self._streak or self._record.progress.step <= self._wary_until:
            return
        if self._loop.agree(self._subject.objective.beats_zero(loss, target)):
            self._streak = 0
            if self._trouble and not self._trouble[1]:
                self._trouble, self._armed = None, True

    def left_out_batch(self, what: str) -> None:
        scheduled, step = self._control.scheduled, self._record.progress.step
        if scheduled and (scheduled[0].step, scheduled[0].command.kind) == (step, "skip_batch"):
            self._control.note(scheduled.popleft().command)
            return
        reason = (
            f"The {what} was not finite (NaN or infinite) at step {step + 1:,}. "
            "That batch was left out, and the weights are those from before it."
        )
        if not self._loop.host.attended and not (self._rescues_left and self._rescue_offer()):
            raise NonFiniteError(f"{reason} Check the data for NaN, or lower the learning rate.")
        self._record.note("skip_batch", "guard")
        self._trouble = reason, True

    def between_steps(self) -> None:
        if self._trouble is None:
            return
        (reason, fatal), self._trouble = self._trouble, None
        control, record = self._control, self._record
        if control.ending in ("stopped", "failed") or (control.retraining and not fatal):
            return
        if control.retraining:
            control.pause()
        self._loop.publish()
        offer = self._rescue_offer()
        if offer and self._rescues_left:
            self._rescues_left -= 1
            record.note("alarm", "guard", reason=reason)
            control.apply(offer)
            self._loop.settle()
            record.notice = Notice("info", f"{reason} Rescued: {_words(offer)}.")
        elif fatal or (self._loop.host.attended and not self._replays):
            if not fatal:
                record.note("alarm", "guard", reason=reason)
            button = offer and command("rescue", "control", **offer.args)
            label = f"Rescue: {_words(offer)}" if offer else ""
            control.pause()
            record.notice = Notice("alarm", reason, button, label)
        elif not self._replays:
            record.warn(
                f"{reason} A lower learning rate may help; rescue=True tries one by itself."
            )

    def _rescue_offer(self) -> Command | None:
        """Back to the last healthy point, at a lower rate."""
        record = self._record
        if record.earliest is None:
            return None
        self._loop.publish()
        now = record.progress.step
        floor = max(record.earliest, *(phase.start or 0 for phase in record.plan))
        for event in record.events[::-1]:
            if event["step"] < max(floor, now - _LOOK_BACK):
                break
            if event["kind"] == "set_lr" and (lr := float(np.max(event["lr"]))) > event["previous"]:
                before = min(self._rate_into(event["step"]), event["previous"])
                return command("rescue", "rescue", step=event["step"], lr=min(before, lr / 10))
        step = max(self._last_calm_step() - _MARGIN, floor)
        return command("rescue", "rescue", step=step, lr=self._rate_after(step) / 10)

    def _rate_into(self, step: int) -> float:
        """The rate before the first of the changes at that step."""
        events = self._record.events
        return float(
            next(e for e in events if (e["step"], e["kind"]) == (step, "set_lr"))["previous"]
        )

    def _rate_after(self, step: int) -> float:
        record = self._record
        rates = record.history["lr"].values if "lr" in record.history else ()
        return float(rates[step]) if step < len(rates) else record.lr

    def _last_calm_step(self) -> int:
        if "train/loss" not in self._record.history:
            return 0
        losses = self._record.history["train/loss"]
        steps, values = losses.steps[-_LOOK_BACK:], losses.values[-_LOOK_BACK:]
        usual = min(float(np.median(values)), self._level)
        calm = steps[values <= usual + abs(usual) / 2]
        return int(calm[-1] if len(calm) else steps[0]) - 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "level": self._level,
            "opening": [self._steps, self._targets, self._first],
            "wary": [self._wary_until, self._wary_of],
            "armed": self._armed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level = state["level"]
        self._steps, self._targets, self._first = state["opening"]
        self._wary_until, self._wary_of = state["wary"]
        self._armed, self._streak, self._trouble = state["armed"], 0, None


def _words(rescue: Command) -> str:
    return f"back to step {rescue.args['step']:,} at rate {rate_text(rescue.args['lr'])}"
