"""Keeps a background thread's output out of whichever cell happens to be running."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import Message, Request, shell

Write = Callable[[str], Any]

_diversion = threading.local()
_swapped: list[tuple[Any, type]] = []  # each stream with its own class
_users = 0
_changing = threading.Lock()


class _DivertedWrite:
    """Stands in for a stream's ``write``.

    The stream stays the same object, because logging handlers hold on to it. A plain attribute
    would not last: IPython sets ``write`` as each cell begins and ends.
    """

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __get__(self, stream: Any, owner: type) -> Any:
        # A forked loader worker inherits the diversion, but nobody reads its copy of the text.
        if stream is not None and getattr(_diversion, "pid", None) == os.getpid():
            return _diversion.write
        if stream is None:
            return self._usual
        return vars(stream).get("write") or self._usual.__get__(stream, owner)

    def __set__(self, stream: Any, write: Write) -> None:
        vars(stream)["write"] = write

    def __delete__(self, stream: Any) -> None:
        del vars(stream)["write"]


@contextmanager
def divertible() -> Iterator[None]:
    """The kernel's streams have a class of ours until the last such block ends."""
    global _users
    kernel = shell().kernel
    originals = getattr(kernel, "_stdout", None), getattr(kernel, "_stderr", None)
    with _changing:
        _users += 1
        for stream in (sys.stdout, sys.stderr, *originals):
            kind = type(stream)
            if hasattr(kind, "set_parent") and all(stream is not each[0] for each in _swapped):
                write = _DivertedWrite(kind.write)  # type: ignore[union-attr]
                stream.__class__ = type(kind.__name__, (kind,), {"write": write})
                _swapped.append((stream, kind))
    try:
        yield
    finally:
        with _changing:
            _users -= 1
            while _swapped and not _users:
                stream, kind = _swapped.pop()
                stream.__class__ = kind


@contextmanager
def diverted(sink: Callable[[str], None], origin: Request) -> Iterator[None]:
    """Send this thread's text to ``sink``, and what it displays to the cell of ``origin``."""

    def write(text: str) -> int:
        sink(text)
        return len(text)

    def to_origin(message: Message) -> Message:
        return {**message, "parent_header": origin.header}

    publisher = shell().display_pub
    has_hooks = hasattr(publisher, "register_hook")  # not under %%capture
    _diversion.write, _diversion.pid = write, os.getpid()
    if has_hooks:
        publisher.register_hook(to_origin)
    try:
        yield
    finally:
        if has_hooks:
            publisher.unregister_hook(to_origin)
        del _diversion.pid, _diversion.write
