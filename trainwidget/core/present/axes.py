"""The horizontal axis: where a run's steps lie in epochs, or in seconds of training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..history import SECONDS, History, Values, sampled_epochs
from ..record import Record

Window = tuple[float, float] | None

MAX_POINTS = 512
_FAR = 2.0**40  # a step that no run reaches


@dataclass(frozen=True)
class Scale:
    """Rising ``steps`` and their ``places`` on an axis, joined by straight lines."""

    steps: Values
    places: Values

    def at(self, steps: ArrayLike) -> Any:
        return np.interp(np.asarray(steps), self.steps, self.places)

    def step_at(self, places: ArrayLike) -> Any:
        return np.interp(np.asarray(places), self.places, self.steps).round(6)

    def steps_in(self, window: Window) -> Window:
        """A window of places as a window of steps."""
        return tuple(self.step_at(window)) if window else None


STEPS = Scale(np.array([0, _FAR]), np.array([0, _FAR]))


def scale_of(record: Record, x: str, branch: History | None = None) -> Scale | None:
    """The scale of a run or of another branch of it, or None while nothing is known of it."""
    if x == "step":
        return STEPS
    curves = record.history if branch is None else branch
    if x == "time":
        steps, places = times_of(record, curves)
        # Points are this far apart: a power of two, so that the same stay while the run grows.
        gap = 2 ** np.ceil(np.log2(places[-1] / MAX_POINTS or 1))
        kept = np.union1d(np.unique(places // gap, return_index=True)[1], [len(steps) - 1])
        steps, places = steps[kept], places[kept]
    else:
        steps, places = _epochs_of(record, curves)
    if len(steps) < 2:
        return None
    # Beyond its end the scale goes on at the mean speed, or with epochs as long as the last.
    since = 0 if x == "time" else -2
    slope = (places[-1] - places[since]) / (steps[-1] - steps[since])
    return Scale(np.append(steps, steps[-1] + _FAR), np.append(places, places[-1] + slope * _FAR))


def times_of(record: Record, curves: History) -> tuple[Values, Values]:
    """Steps, and the seconds up to each. An old folder has only the epochs' and the total."""
    if SECONDS in curves:
        return _rising(curves[SECONDS].steps, curves[SECONDS].values)
    rows, step = curves.epochs, record.progress.step
    steps, seconds = [row["step"] for row in rows], np.cumsum([row["seconds"] for row in rows])
    total = seconds[-1] * step / steps[-1] if rows and steps[-1] else record.times.total
    return _rising([*steps, step], [*seconds, total])


def _epochs_of(record: Record, curves: History) -> tuple[Values, Values]:
    ends = [(row["step"], row["epoch"]) for row in sampled_epochs(curves, MAX_POINTS)]
    at = record.progress
    for phase in record.plan if curves is record.history else ():
        if phase.start is not None and not phase.over and phase.steps and phase.epochs:
            ends.append((phase.start + phase.steps, at.epoch - at.epoch_in_phase + phase.epochs))
    return _rising([step for step, _ in ends], [epoch for _, epoch in ends])


def _rising(steps: ArrayLike, places: ArrayLike) -> tuple[Values, Values]:
    """The origin, and each point that lies beyond all before it in both respects."""
    points = np.array([np.append(0.0, steps), np.append(0.0, places)])
    rises = (points[:, 1:] > np.maximum.accumulate(points, axis=1)[:, :-1]).all(axis=0)
    kept = points[:, np.append(True, rises)]
    return kept[0], kept[1]
