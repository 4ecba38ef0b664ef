"""The frames between a loop's beginning and its call to us: their variables, and their loops."""

import ctypes
import inspect
import itertools
import sys
import traceback
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import CodeType, FrameType
from typing import Any

from ...loop.inspection import is_users
from .bytecode import Flow, flow_of

_ENTERING = ("__enter__", "enter_context")
_OUR_ITERATORS = (".batches", ".enumerate", ".steps", ".epochs", ".phases")
ForLoop = tuple[CodeType, int]


def standing(frame: FrameType) -> dict[FrameType, int]:
    """The running frames with their instructions, from the one with the ``with`` outwards."""
    frames = [each for each, _ in traceback.walk_stack(frame)]
    entering = [i for i, each in enumerate(frames[:8], 1) if each.f_code.co_name in _ENTERING]
    return {each: each.f_lasti for each in frames[max(entering, default=0) :]}


class Frame:
    """A running frame. Its code is only read on demand, as most callers just want its line."""

    def __init__(self, own: FrameType, start_offset: int | None) -> None:
        self.own, self._offset, self._start_offset = own, own.f_lasti, start_offset

    @cached_property
    def flow(self) -> Flow:
        return flow_of(self.own.f_code)

    @cached_property
    def at(self) -> int:
        """The instruction that is running."""
        return self.flow.index_of(self._offset)

    @property
    def start(self) -> int | None:
        """The instruction at which it has entered the run, if it has."""
        return None if self._start_offset is None else self.flow.index_of(self._start_offset)

    @property
    def is_users(self) -> bool:
        return is_users(str(self.own.f_globals.get("__name__")))

    @property
    def is_generator(self) -> bool:
        return bool(self.flow.code.co_flags & inspect.CO_GENERATOR)

    @property
    def local_names(self) -> set[str]:
        """Its variables that are not global. The top level of a cell or a script has none."""
        if not self.flow.code.co_flags & inspect.CO_OPTIMIZED:
            return set()
        return self.flow.local_names.union(self.flow.code.co_freevars)

    def loops(self) -> list[ForLoop]:
        """The ``for``s that it is in, less those that were under way when the run began."""
        before = () if (start := self.start) is None else self.flow.loops_around(start)
        return [(self.flow.code, x) for x in self.flow.loops_around(self.at) if x not in before]

    def read(self) -> dict[str, Any]:
        with self._locals() as variables:
            return dict(variables)

    def assign(self, name: str, value: object) -> None:
        with self._locals() as variables:
            variables[name] = value
            if sys.version_info < (3, 13):  # as a debugger does
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.own), ctypes.c_int(0))

    @contextmanager
    def _locals(self) -> Iterator[dict[str, Any]]:
        """Before Python 3.13, ``f_locals`` refills the very dict that ``locals()`` has returned.

        What that adds is taken out again. It would also keep the loop's tensors alive.
        """
        variables = self.own.f_locals
        try:
            yield variables
        finally:
            if sys.version_info < (3, 13):
                for name in self.local_names - self.flow.bound_at_locals():
                    variables.pop(name, None)


def frames_of(innermost: FrameType, at_start: dict[FrameType, int]) -> list[Frame]:
    """The frames from the run's beginning to ``innermost``, without our own."""
    found = []
    frame: FrameType | None = innermost
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("trainwidget.", "contextlib")):
            found.append(Frame(frame, at_start.get(frame)))
        frame = None if frame in at_start else frame.f_back
    return found[::-1]


def site_of(frames: list[Frame]) -> tuple[object, ...]:
    """Names the line that each frame is at."""
    return tuple((each.own.f_code, each.own.f_lineno) for each in frames)


def consumers_of(frames: list[Frame]) -> list[Frame]:
    """The frames that are asking our iterator for an item: any generators, and their caller."""
    count = len(list(itertools.takewhile(lambda each: each.is_generator, reversed(frames))))
    return frames[-count - 1 :]


def wrapper_in(frame: Frame) -> str:
    """The name of what counts or cuts the items on their way into the frame's ``for``, if any."""
    names, module = frame.flow.iterable_of(frame.at), None
    space = ChainMap(frame.read(), frame.own.f_globals, frame.own.f_builtins)
    for name in itertools.takewhile(lambda each: each not in _OUR_ITERATORS, names):
        value = getattr(module, name[1:], None) if name.startswith(".") else space.get(name)
        module = value if value is itertools else None
        kind = value if type(value) is type else type(value)
        if kind in (enumerate, zip) or kind.__module__ == "itertools":
            return str(kind.__name__)
    return ""
