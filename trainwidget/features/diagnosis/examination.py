"""The one list of checks, and how they make a report."""

from collections.abc import Sequence

from ...core.present.report import FAILED, Finding, Report
from .case import Case, Check
from .checks import data, dependence, held_out, inputs, labels, losses, rates, signal, wiring
from .lab import CannotCheck

_RATES = ("rate_too_high", "rate_too_low")
_LAYERS = ("dead_units", "vanishing_gradients")
_OUTCOMES = ("one_class", "labels_unrelated", "overfitting")
_STUCK = (*_RATES, *_LAYERS, *_OUTCOMES)

# These are certain, and need only what was recorded.
FIRST = (
    Check("not_in_optimizer", wiring.not_in_optimizer, ("no_gradient", *_STUCK)),
    Check("no_gradient", wiring.no_gradient, ("gradients_not_cleared", *_STUCK)),
    Check("gradients_not_cleared", wiring.gradients_not_cleared, _STUCK),
    Check("broadcast_loss", losses.broadcast_loss, ("mixes_samples", *_STUCK)),
    Check("double_softmax", losses.double_softmax, ("limited_output", *_STUCK)),
    Check("limited_output", losses.limited_output, _STUCK),
    Check("wrong_mode", wiring.wrong_mode, ("overfitting",)),
)
# The most serious first, and each cause before its symptoms.
ALL = (
    *FIRST,
    Check("not_finite", data.not_finite, ("bad_targets", "unscaled_inputs", *_STUCK)),
    Check("bad_targets", data.bad_targets, _STUCK),
    Check("sees_future", dependence.sees_future, ("mixes_samples",)),
    Check("mixes_samples", dependence.mixes_samples, _STUCK),
    Check("unshuffled", labels.unshuffled, ("validation_differs", *_STUCK)),
    Check("validation_leak", held_out.validation_leak),
    Check("validation_differs", data.validation_differs, ("labels_unrelated", "overfitting")),
    Check("unscaled_inputs", inputs.unscaled_inputs, _STUCK),
    Check("rate_too_high", rates.rate_too_high, _STUCK),
    Check("dead_units", signal.dead_units, _STUCK),
    Check("vanishing_gradients", signal.vanishing_gradients, _STUCK),
    Check("rate_too_low", rates.rate_too_low, _OUTCOMES),
    Check("one_class", labels.one_class, _OUTCOMES),
    Check("labels_unrelated", labels.labels_unrelated, _OUTCOMES),
    Check("overfitting", held_out.overfitting),
    Check("slow_data", inputs.slow_data),
)


def examine(case: Case, checks: Sequence[Check]) -> Report:
    findings, checked, skipped = list[Finding](), list[str](), dict[str, str]()
    explained: dict[str, str] = {}
    for check in checks:
        try:
            if check.kind in explained:
                raise CannotCheck(f"Mend {explained[check.kind]} first, which would hide it.")
            verdict = check.look(case)
        except CannotCheck as reason:
            skipped[check.kind] = str(reason)
        except Exception as error:
            skipped[check.kind] = f"{FAILED}: {error!r}"
        else:
            checked.append(check.kind)
            if verdict:
                text, cure = (verdict, None) if isinstance(verdict, str) else verdict
                findings.append(Finding(check.kind, text, cure))
                explained = dict.fromkeys(check.explains, check.kind) | explained
    return Report(case.step, tuple(findings), tuple(checked), skipped)
