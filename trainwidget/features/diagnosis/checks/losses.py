"""Whether the loss fits what the model gives it."""

import math

from ..case import Case, Verdict
from ..comparisons import Comparison
from ..lab import CannotCheck

_RANGES = {
    "Relu": ("a ReLU", 0, math.inf),
    "Softplus": ("a softplus", 0, math.inf),
    "Sigmoid": ("a sigmoid", 0, 1),
    "Softmax": ("a softmax", 0, 1),
    "LogSoftmax": ("a log-softmax", -math.inf, 0),
    "Tanh": ("a tanh", -1, 1),
}
_ON_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")


def _comparisons(case: Case) -> list[Comparison]:
    if not (found := [each for traced in case.losses()[-4:] for each in traced.comparisons]):
        raise CannotCheck("The loss uses none of torch's usual functions.")
    return found


def double_softmax(case: Case) -> Verdict:
    for each in _comparisons(case):
        last, before = each.made_by
        if each.loss == "nll_loss" and last in ("Softmax", "Addmm"):
            given = "probabilities" if last == "Softmax" else "a linear layer's raw scores"
            return (
                f"nll_loss is given {given}, but takes log-probabilities. End the model with "
                "log_softmax, or give the raw scores to cross_entropy."
            )
        if last == "LogSoftmax" or each.loss == "binary_cross_entropy":
            last = before if last in ("LogSoftmax", "Sigmoid") else ""
        elif each.loss not in _ON_LOGITS:
            continue
        if last in ("Softmax", "Sigmoid"):
            classes = 1 if each.is_binary else each.prediction.shape[1] - 1
            again = "sigmoid" if each.is_binary else "softmax"
            return (
                f"The output has been through a {last.lower()}, and a {again} is applied again "
                f"for {each.loss}, so the model can never be more than "
                f"{math.e / (math.e + classes):.0%} sure. Remove the model's last {last.lower()}."
            )
    return None


def broadcast_loss(case: Case) -> Verdict:
    for each in _comparisons(case):
        own, target = tuple(each.prediction.shape), tuple(each.target.shape)
        count = each.target.numel()
        if each.of_values and own != target and each.prediction.numel() == count > 1:
            pairs = (each.prediction.new_empty(own, device="meta") - each.target.to("meta")).numel()
            if pairs > count:
                return (
                    f"The loss compares an output of shape {own} with a target of shape {target}, "
                    f"which makes {pairs:,} pairs instead of {count:,}, so the model learns only "
                    "the mean. Make the shapes match, as with output.squeeze(-1)."
                )
    return None


def limited_output(case: Case) -> Verdict:
    for each in _comparisons(case):
        last = each.made_by[0]
        if last not in _RANGES:
            continue
        name, low, high = _RANGES[last]
        if each.loss in _ON_LOGITS and last in ("Relu", "Tanh"):
            return (
                f"The scores for {each.loss} have been through {name}, so none can go under {low} "
                "to rule an answer out. Remove that last activation."
            )
        if last == "Softmax" and each.prediction.numel() == len(each.prediction):
            return (
                "A softmax over one column gives the same output, whatever the input. Use a "
                "sigmoid for two classes, and no activation for a number."
            )
        if (each.of_values or each.is_binary) and not each.target.is_meta:
            target = each.target.float()
            margin = 0.25 * float(target.std().nan_to_num())  # noise may stray a little
            beyond = float(((target < low - margin) | (target > high + margin)).float().mean())
            if beyond > 0.15:
                return (
                    f"The model ends in {name}, which cannot reach {beyond:.0%} of a batch's "
                    f"targets: they span {float(target.min()):.3g} to {float(target.max()):.3g}. "
                    "Remove that last activation, or scale the targets to its range."
                )
    return None
