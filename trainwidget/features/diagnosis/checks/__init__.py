"""The one list of checks, and how they make a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....core.present.report import FAILED, Finding, Report
from ..context import CheckContext, CheckResult
from ..replayer import SkipCheck
from . import data, gradients, labels, model, rates, validation

_RATES = ("rate_too_high", "rate_too_low")
_LAYERS = ("dead_units", "vanishing_gradients")
_OUTCOMES = ("one_class", "labels_unrelated", "overfitting")
_STUCK = (*_RATES, *_LAYERS, *_OUTCOMES)


@dataclass(frozen=True)
class Check:
    """``run`` is named for the kind of fault that it finds. It may raise ``SkipCheck``."""

    run: Callable[[CheckContext], CheckResult]
    symptoms: tuple[str, ...] = ()  # the kinds that are skipped once this one is found


# These are certain, and need only what was recorded, so every run makes them in its first steps.
EARLY_CHECKS = (
    Check(gradients.not_in_optimizer, ("no_gradient", *_STUCK)),
    Check(gradients.no_gradient, ("gradients_not_cleared", *_STUCK)),
    Check(gradients.gradients_not_cleared, _STUCK),
    Check(model.broadcast_loss, ("mixes_samples", *_STUCK)),
    Check(model.double_softmax, ("limited_output", *_STUCK)),
    Check(model.limited_output, _STUCK),
    Check(model.wrong_mode, ("overfitting",)),
)
# The most serious first, and each cause before its symptoms.
ALL_CHECKS = (
    *EARLY_CHECKS,
    Check(data.not_finite, ("bad_targets", "unscaled_inputs", *_STUCK)),
    Check(data.bad_targets, _STUCK),
    Check(model.sees_future, ("mixes_samples",)),
    Check(model.mixes_samples, _STUCK),
    Check(labels.unshuffled, ("validation_differs", *_STUCK)),
    Check(validation.validation_leak),
    Check(validation.validation_differs, ("labels_unrelated", "overfitting")),
    Check(data.unscaled_inputs, _STUCK),
    Check(rates.rate_too_high, _STUCK),
    Check(gradients.dead_units, _STUCK),
    Check(gradients.vanishing_gradients, _STUCK),
    Check(rates.rate_too_low, _OUTCOMES),
    Check(labels.one_class, _OUTCOMES),
    Check(labels.labels_unrelated, _OUTCOMES),
    Check(validation.overfitting),
    Check(data.slow_data),
)


def run_checks(ctx: CheckContext, checks: Sequence[Check]) -> Report:
    """Run the checks in order. One that raises is reported as skipped, with its error."""
    findings, checked, skipped = list[Finding](), list[str](), dict[str, str]()
    causes: dict[str, str] = {}
    for check in checks:
        kind = check.run.__name__
        try:
            if kind in causes:
                raise SkipCheck(f"Mend {causes[kind]} first, which would hide it.")
            result = check.run(ctx)
        except SkipCheck as reason:
            skipped[kind] = str(reason)
        except Exception as error:
            skipped[kind] = f"{FAILED}: {error!r}"
        else:
            checked.append(kind)
            if result:
                text, cure = (result, None) if isinstance(result, str) else result
                findings.append(Finding(kind, text, cure))
                causes = dict.fromkeys(check.symptoms, kind) | causes
    return Report(ctx.step, tuple(findings), tuple(checked), skipped)
