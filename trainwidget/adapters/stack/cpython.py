"""All that rests on CPython's memory layout. Checked against 3.10 to 3.14, and off on any other.

No API gives the iterator of a running ``for``, or sets a ``range`` or an ``enumerate`` back.
"""

import ctypes
import itertools
import sys
import sysconfig
from functools import cache
from types import FrameType
from typing import Any

from .bytecode import iterator_slots

_WORD, _HEADER = ctypes.sizeof(ctypes.c_void_p), object.__basicsize__
_IS_KNOWN = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 15)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
_RANGE: Any = type(iter(range(0)))
_INDEXED: tuple[Any, ...] = type(iter([])), type(iter(()))
COUNTERS = (_RANGE, *_INDEXED, enumerate, itertools.count)


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value & ~3  # 3.14 tags its references


def _data_of(frame: FrameType) -> int:
    return id(frame) if sys.version_info < (3, 11) else _word(id(frame) + _HEADER + _WORD)


@cache
def _first_local(marker: object = object()) -> int:
    """Where a frame's variables begin, in words. Its stack follows them."""
    data = _data_of(sys._getframe())  # noqa: SLF001
    for index in range(64):
        if _word(data + index * _WORD) == id(marker):
            return index
    raise SystemError("This Python keeps a frame's variables elsewhere.")


def iterators_of(frame: FrameType, offset: int) -> list[Any] | None:
    """Those of the ``for`` loops round an instruction that the frame has not yet left."""
    code = frame.f_code
    if not _IS_KNOWN or (slots := iterator_slots(code, offset)) is None:
        return None
    own = [*code.co_varnames, *code.co_cellvars]
    count = len(own if sys.version_info < (3, 11) else set(own)) + len(code.co_freevars)
    stack = _data_of(frame) + (_first_local() + count) * _WORD
    return [ctypes.cast(_word(stack + each * _WORD), ctypes.py_object).value for each in slots]


def place_of(counter: Any) -> list[int]:
    if type(counter) is itertools.count:
        return [ctypes.c_ssize_t.from_address(id(counter) + _HEADER).value]
    _, arguments, *index = counter.__reduce__()
    if type(counter) is _RANGE:
        left = arguments[0][index[0] or 0 :] if index else arguments[0]
        return [left.start, left.stop, left.step]
    return [arguments[1]] if type(counter) is enumerate else index or [0]


def move(counter: Any, place: list[int]) -> None:
    """Only whole numbers are written, so no file can make this unsafe."""
    if type(counter) in _INDEXED:
        counter.__setstate__(place[0])
    elif type(counter) is not _RANGE:
        if sys.maxsize not in (
            *place_of(counter),
            *place,
        ):  # that stands for a count kept elsewhere
            ctypes.c_ssize_t.from_address(id(counter) + _HEADER).value = place[0]
    elif type(fresh := iter(range(*place))) is _RANGE:
        ctypes.memmove(id(counter) + _HEADER, id(fresh) + _HEADER, _RANGE.__basicsize__ - _HEADER)


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = dict(shown := frame.f_locals)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & 1:
        shown.clear()  # a function's is a copy, which would keep its tensors alive
    return variables


def set_locals(frame: FrameType, values: dict[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
