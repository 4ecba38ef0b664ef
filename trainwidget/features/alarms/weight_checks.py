"""Detecting divergence from the model: a dead network, and updates far larger than usual."""

from collections import deque
from itertools import pairwise
from statistics import median_high

import torch
from torch import Tensor, nn

from ...torchutil import compat

_FIRST_GAP, _LONGEST_GAP = 4, 256  # steps between two checks, since each waits for the device
VOTES, _DEAD_VOTES = 6, 3  # steps for a verdict, since a few samples may still get through
_INTERVAL, _KEPT = 32, 16  # steps between two samples of the weights, and samples
_TENSORS, _VALUES = 8, 256  # in a sample, and from each tensor
_LEAP = 3  # times the largest earlier move


def is_dead(model: nn.Module) -> bool | None:
    """Whether its output no longer depends on its input, by the gradients of the last step.

    In a dead network the first layer's gradient is zero and a later one's is not. None means that
    the gradients do not tell: at a perfect fit, or when one of two networks has nothing to learn.
    """
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    matrices = [each for each in gradients if each.ndim > 1]
    if len(matrices) < 2:
        return None
    if _is_nonzero(matrices[0]):
        return False
    nonzero = [(each.ndim > 1, _is_nonzero(each)) for each in gradients]
    has_zero_input = ((True, False), (False, True)) in pairwise(nonzero)  # only its bias learns
    only_last_learns = not any(map(_is_nonzero, matrices[:-1])) and _is_nonzero(matrices[-1])
    return has_zero_input or only_last_learns or None


def _is_nonzero(gradient: Tensor) -> bool:
    return bool(compat.stored_values(gradient).any())


class DeadNetworkDetector:
    """Calls ``is_dead`` with exponential backoff, and at every step while votes are collected."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.is_dead = model, False
        self.alive_at: int | None = None
        self.check_soon(0)

    def check_soon(self, step: int) -> None:
        self.due, self._gap, self._votes = step + 1, _FIRST_GAP, list[bool]()

    def has_died(self, step: int) -> bool:
        """True at the step at which the network is first found dead. It needs the gradients."""
        if step < self.due:
            return False
        vote, was_dead = is_dead(self._model), self.is_dead
        if vote is False and not self._votes:
            self.alive_at = step
        if self._votes or was_dead or (vote and self.alive_at is not None):
            self._votes.append(bool(vote))
            if len(self._votes) < VOTES and sum(self._votes) < _DEAD_VOTES:
                return False
        self.is_dead, self._votes = sum(self._votes) >= _DEAD_VOTES, []
        self.due, self._gap = step + self._gap, min(2 * self._gap, _LONGEST_GAP)
        return self.is_dead and not was_dead


class WeightSamples:
    """Recent copies of a few weights, whose movement tells divergence from harder data.

    The copies stay on the device, and are read only when there is a verdict to give.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.due = model, 0
        self._samples: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=_KEPT)

    def clear(self) -> None:
        self._samples.clear()
        self.due = 0

    def take(self, step: int) -> None:
        if not self._samples or self._samples[-1][0] < step:
            self._samples.append((step, self._sample()))
        self.due = step + _INTERVAL

    def _sample(self) -> dict[str, Tensor]:
        named = [
            (name, each)
            for name, each in self._model.named_parameters()
            if each.requires_grad and type(each) is nn.Parameter and not each.is_sparse
        ]
        named = [(name, each) for name, each in named if each.ndim > 1] or named
        return {
            name: each.detach().flatten()[:: each.numel() // _VALUES | 1].clone()
            for name, each in named[:: len(named) // _TENSORS + 1]
        }

    def _split(self, step: int) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
        """The samples before ``step`` and those after. The last one up to ``step`` is in both."""
        samples = [each for _, each in self._samples] + [self._sample()]
        place = max(sum(at <= step for at, _ in self._samples) - 1, 0)
        return samples[: place + 1], samples[place:]

    def moved_since(self, step: int) -> float:
        _, after = self._split(step)
        return _distance(after[0], after[-1])

    def leapt_since(self, step: int, least: float = 0.5) -> bool:
        """Whether the weights moved much faster than before, and by ``least`` times their size."""
        before, after = ([_distance(*two) for two in pairwise(x)] for x in self._split(step))
        return max(after, default=0) > max(least, _LEAP * max(before, default=1 / _LEAP))


def _distance(old: dict[str, Tensor], new: dict[str, Tensor]) -> float:
    """The RMS change over the median tensor's RMS: some tensors are zero and embeddings large."""
    names = [name for name in old if name in new and old[name].shape == new[name].shape]
    pairs = [(old[name].cpu(), new[name].cpu()) for name in names]
    sizes = [size for before, _ in pairs if (size := _rms(before))]
    return _rms(torch.cat([b - a for a, b in pairs])) / median_high(sizes) if sizes else 0.0


def _rms(values: Tensor) -> float:
    return float(values.abs().double().nan_to_num(1e30).square().mean().sqrt().nan_to_num(0))
