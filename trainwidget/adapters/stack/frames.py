"""The frames between a loop's beginning and its call to us, and the iterators of their loops."""

import operator
import traceback
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from . import cpython

OURS = "ours"  # in place of an iterator whose place the run keeps itself
_ENTERING = ("__enter__", "enter_context")


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trainwidget.")


def standing(frame: FrameType) -> dict[FrameType, int]:
    """The running frames with their instructions, from the one with the ``with`` outwards."""
    frames = [each for each, _ in traceback.walk_stack(frame)]
    entering = [i for i, each in enumerate(frames[:8], 1) if each.f_code.co_name in _ENTERING]
    return {each: each.f_lasti for each in frames[max(entering, default=0) :]}


class Frames:
    """Outermost first. The loops that were under way ``at_start`` are no part of the run."""

    def __init__(self, innermost: FrameType, at_start: dict[FrameType, int]) -> None:
        running: list[FrameType] = []
        for frame, _ in traceback.walk_stack(innermost):
            running += [] if _is_ours(frame) else [frame]
            if frame in at_start:
                break
        self.frames, self.iterators = list[FrameType](), list[Any]()
        self._beside: list[Any] = []  # in one ``for`` with ours, as through zip
        for frame in reversed(running):
            before = cpython.iterators_of(frame, at_start[frame]) if frame in at_start else []
            self._add(frame, len(before or ()))

    def _add(self, frame: FrameType, skipped: int = 0) -> None:
        self.frames.append(frame)
        found = cpython.iterators_of(frame, frame.f_lasti)
        if found is None:
            self.iterators += [frame, OURS]  # whatever they are, they are not to move
        for each in (found or ())[skipped:]:
            first = len(self.iterators)
            self._open(each)
            if OURS in self.iterators[first:]:
                self._beside = self.iterators[first:]

    def _open(self, iterator: Any) -> None:
        if not isinstance(iterator, GeneratorType):
            self.iterators += [] if type(iterator) in (zip, map) else [iterator]
            if type(iterator) in (enumerate, zip, map):
                for inner in iterator.__reduce__()[1]:
                    if isinstance(inner, Iterator):
                        self._open(inner)
        elif (frame := iterator.gi_frame) and _is_ours(frame):
            self.iterators.append(OURS)
        elif frame and not iterator.gi_running:  # a running one is among the frames anyway
            self._add(frame)
            if iterator.gi_yieldfrom is not None:
                self._open(iterator.gi_yieldfrom)

    def site(self) -> tuple[object, ...]:
        return tuple((each.f_code, each.f_lineno) for each in self.frames)

    def counters(self) -> list[Any]:
        return [each for each in self.iterators if type(each) in cpython.COUNTERS]

    def has_laps(self) -> bool:
        """Whether a loop round ours will come round again."""
        outer = self.iterators[: self.iterators.index(OURS)] if OURS in self.iterators else []
        return any(_left_in([each for each in outer if each not in self._beside]))

    def is_cut_short(self) -> bool:
        """Whether ours is about to be left, since what runs beside it is at its end."""
        return not all(_left_in(self._beside))

    def stranger(self) -> tuple[str, bool]:
        """The last iterator that cannot be set back, and whether it moves with every batch."""
        for index, each in reversed(list(enumerate(self.iterators))):
            if each is not OURS and type(each) not in cpython.COUNTERS:
                inner = self.iterators[index:]
                return type(each).__name__.strip("_"), not any(x is OURS for x in inner)
        return "", False


def _left_in(iterators: list[Any]) -> list[int]:
    counters = [x for x in iterators if type(x) in cpython.COUNTERS and type(x) is not enumerate]
    return [operator.length_hint(each, 1) for each in counters]
