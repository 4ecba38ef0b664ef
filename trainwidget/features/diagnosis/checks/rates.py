"""Whether another rate does much better on the same batches.

Gains count as shares of the loss of guessing. Any run gains a little from a lower rate near its
end, and from a higher one near its start.
"""

import math

import numpy as np
import torch

from ....core.present.report import Cure
from ....core.present.text import rate_text
from ..case import Case, Verdict
from ..lab import CannotCheck, Trial

_HORIZON = 2000  # steps that a slow run is given to catch up


def _rate(case: Case) -> float:
    used = case.curve("lr")
    return float(used[-1]) if case.record.ended and len(used) else case.record.lr


def _usual(case: Case) -> float:
    """Where to look, when the run's own rate is far off."""
    return 0.03 if isinstance(case.optimizers[0], torch.optim.SGD) else 1e-3


def _rounded(rate: float) -> float:
    return float(f"{rate:.0e}")


def _loss(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "NaN"


def _results(own: Trial, other: Trial, origin: str) -> str:
    return (
        f"{len(own.errors)} steps on the same batches{origin} end at a loss of {_loss(own.end)} "
        f"with it, and of {_loss(other.end)} with {rate_text(other.rate)}"
    )


def rate_too_high(case: Case) -> Verdict:
    chance, rate = case.chance, _rate(case)
    if case.error < 0.25 * chance and case.step:
        return None
    best: tuple[Trial, Trial, Cure] | None = None
    if rate > 0 and math.isfinite(case.error):
        own, lower = case.trial(rate), case.trial(_rounded(rate / 10))
        if min(own.end, 3 * case.error) - lower.end > 0.25 * chance and lower.end < 0.75 * own.end:
            best = own, lower, Cure(case.step, lower.rate)
    if case.earlier and (best or case.error > 0.7 * chance):
        # The damage may be done: then no rate helps from here.
        step, used = case.earlier[0], case.curve("lr")
        peak = max(float(used[step - case.step :].max(initial=0)) if step < case.step else 0, rate)
        rates = {_rounded(min(peak / 10, 10 * _usual(case))), _rounded(peak / 100)}
        rates = {min(rates), _usual(case)} if min(rates) > _usual(case) else rates
        lower = min((case.trial(x, from_earlier=True) for x in rates), key=lambda x: x.end)
        own = case.trial(peak, from_earlier=True)
        blows_up = max(own.errors) > 2 * max(max(lower.errors), chance)
        margin = min(own.end, case.error) - lower.end
        is_better = margin > 0.12 * chance or (blows_up and margin > -0.03 * chance)
        if is_better and not (best and best[1].end < lower.end + 0.05 * chance):
            rolls_back = case.record.way_back == "roll back"
            best = own, lower, Cure(step, lower.rate, step < case.step, rolls_back)
    if best is None or not math.isfinite(best[1].end):
        return None
    own, lower, cure = best
    origin = f", from the weights of step {cure.step:,}," if cure.goes_back else ""
    advice = "Go back there and use" if cure.goes_back else "Use"
    text = f"The rate {rate_text(own.rate)} is too high: {_results(own, lower, origin)}."
    return f"{text} {advice} the lower rate.", cure


def rate_too_low(case: Case) -> Verdict:
    chance, rate, used = case.chance, _rate(case), case.curve("lr")
    peak = float(used.max(initial=rate))
    idle = len(used) - 1 - int(np.flatnonzero(used > 1e-3 * peak).max(initial=-1))
    has_died = peak > 0 and rate <= 1e-3 * peak and idle >= max(20, len(used) / 4)
    is_rising = len(used) > 1 and used[-1] > used[-2] > 0
    if is_rising or any(at > case.step and x > 2 * rate for at, x in case.record.lr_ahead):
        raise CannotCheck("The rate is still warming up.")
    case.needs_age(10)
    if case.error < (0.1 if has_died else 0.5) * chance or not math.isfinite(case.error):
        return None
    usual = _usual(case)
    rates = {peak} if has_died else {max(usual, 100 * peak), 10 * usual}
    if not has_died and peak > usual / 9:  # a bolder rate is often quicker, at first
        return None
    higher = min((case.trial(float(f"{x:.2g}")) for x in rates), key=lambda each: each.end)
    still = case.trial(0.0)
    gain = still.end - higher.end
    if not gain > (0.05 if has_died else 0.1) * max(chance, still.end):
        return None
    own, cure = case.trial(rate), Cure(case.step, higher.rate)
    if has_died:
        return (
            f"The rate has been next to zero for {idle:,} steps, while there is more to learn: "
            f"{_results(own, higher, '')}. Use the higher rate, and check the schedule's length "
            "and how often it is stepped."
        ), cure
    # At its own pace the run may get there in the steps that it has had, or has left.
    pace = max(still.end - own.end, 0) / len(own.errors)
    if pace * min(case.step + (case.steps_left or 0), _HORIZON) > 0.4 * gain:
        return None
    text = f"The rate {rate_text(rate)} is too low: {_results(own, higher, '')}."
    return f"{text} Use the higher rate.", cure
