"""Whether another rate does much better on the same batches.

Gains count as shares of the loss of guessing. Any run gains a little from a lower rate near its
end, and from a higher one near its start.
"""

import math

import numpy as np
import torch

from ....core.present.report import Cure
from ....core.present.text import rate_text
from ..context import CheckContext, CheckResult
from ..replayer import SkipCheck, TrialResult

_HORIZON = 2000  # steps that a slow run is given to catch up


def _rate(ctx: CheckContext) -> float:
    used = ctx.curve("lr")
    return float(used[-1]) if ctx.record.ended and len(used) else ctx.record.lr


def _typical_rate(ctx: CheckContext) -> float:
    """A typical rate for this optimizer, to try when the run's own is far off."""
    return 0.03 if isinstance(ctx.optimizers[0], torch.optim.SGD) else 1e-3


def _rounded(rate: float) -> float:
    return float(f"{rate:.0e}")


def _loss_text(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "NaN"


def _results(own: TrialResult, other: TrialResult, origin: str) -> str:
    return (
        f"{len(own.errors)} steps on the same batches{origin} end at a loss of "
        f"{_loss_text(own.final)} with it, and of {_loss_text(other.final)} with "
        f"{rate_text(other.rate)}"
    )


def rate_too_high(ctx: CheckContext) -> CheckResult:
    baseline, rate = ctx.baseline, _rate(ctx)
    if ctx.error < 0.25 * baseline and ctx.step:
        return None
    best: tuple[TrialResult, TrialResult, Cure] | None = None
    if rate > 0 and math.isfinite(ctx.error):
        own, lower = ctx.trial(rate), ctx.trial(_rounded(rate / 10))
        margin = min(own.final, 3 * ctx.error) - lower.final
        if margin > 0.25 * baseline and lower.final < 0.75 * own.final:
            best = own, lower, Cure(ctx.step, lower.rate)
    if ctx.earlier and (best or ctx.error > 0.7 * baseline):
        # The damage may be done: then no rate helps from here.
        step, used = ctx.earlier[0], ctx.curve("lr")
        peak = max(float(used[step - ctx.step :].max(initial=0)) if step < ctx.step else 0, rate)
        rates = {_rounded(min(peak / 10, 10 * _typical_rate(ctx))), _rounded(peak / 100)}
        rates = {min(rates), _typical_rate(ctx)} if min(rates) > _typical_rate(ctx) else rates
        lower = min((ctx.trial(x, from_earlier=True) for x in rates), key=lambda x: x.final)
        own = ctx.trial(peak, from_earlier=True)
        blows_up = max(own.errors) > 2 * max(max(lower.errors), baseline)
        margin = min(own.final, ctx.error) - lower.final
        is_better = margin > 0.12 * baseline or (blows_up and margin > -0.03 * baseline)
        if is_better and not (best and best[1].final < lower.final + 0.05 * baseline):
            rolls_back = ctx.record.way_back == "roll back"
            best = own, lower, Cure(step, lower.rate, step < ctx.step, rolls_back)
    if best is None or not math.isfinite(best[1].final):
        return None
    own, lower, cure = best
    origin = f", from the weights of step {cure.step:,}," if cure.goes_back else ""
    advice = "Go back there and use" if cure.goes_back else "Use"
    text = f"The rate {rate_text(own.rate)} is too high: {_results(own, lower, origin)}."
    return f"{text} {advice} the lower rate.", cure


def rate_too_low(ctx: CheckContext) -> CheckResult:
    baseline, rate, used = ctx.baseline, _rate(ctx), ctx.curve("lr")
    peak = float(used.max(initial=rate))
    idle = len(used) - 1 - int(np.flatnonzero(used > 1e-3 * peak).max(initial=-1))
    has_died = peak > 0 and rate <= 1e-3 * peak and idle >= max(20, len(used) / 4)
    is_rising = len(used) > 1 and used[-1] > used[-2] > 0
    if is_rising or any(at > ctx.step and x > 2 * rate for at, x in ctx.record.lr_ahead):
        raise SkipCheck("The rate is still warming up.")
    ctx.skip_before_step(10)
    if ctx.error < (0.1 if has_died else 0.5) * baseline or not math.isfinite(ctx.error):
        return None
    typical = _typical_rate(ctx)
    rates = {peak} if has_died else {max(typical, 100 * peak), 10 * typical}
    if not has_died and peak > typical / 9:  # a bolder rate is often quicker, at first
        return None
    higher = min((ctx.trial(float(f"{x:.2g}")) for x in rates), key=lambda each: each.final)
    still = ctx.trial(0.0)
    gain = still.final - higher.final
    if not gain > (0.05 if has_died else 0.1) * max(baseline, still.final):
        return None
    own, cure = ctx.trial(rate), Cure(ctx.step, higher.rate)
    if has_died:
        return (
            f"The rate has been next to zero for {idle:,} steps, while there is more to learn: "
            f"{_results(own, higher, '')}. Use the higher rate, and check the schedule's length "
            "and how often it is stepped."
        ), cure
    # At its own pace the run may get there in the steps that it has had, or has left.
    pace = max(still.final - own.final, 0) / len(own.errors)
    if pace * min(ctx.step + (ctx.steps_left or 0), _HORIZON) > 0.4 * gain:
        return None
    text = f"The rate {rate_text(rate)} is too low: {_results(own, higher, '')}."
    return f"{text} Use the higher rate.", cure
