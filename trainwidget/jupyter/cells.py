"""What happens as a cell begins and ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..torchutil.pause_guard import cells_turn
from . import Message, kernel, request, shell

Action = Callable[[], None]

_on_rerun: list[tuple[str | None, Action]] = []
_after_each: list[Action] = []
_followers: list[object] = []
_is_registered = False
_executing: Message | None = None
_latest: Message | None = None
_inner: list[object] = []  # the cells that magics are running inside this one
_turn = ExitStack()  # holds the running cell's turn with the random generators
_lock = threading.RLock()


def follow() -> Action:
    """Follow the cells, the running one included, until the returned function is called."""
    global _is_registered
    with _lock:
        _followers.append(token := object())
        was_registered, _is_registered = _is_registered, True
        if not was_registered:
            shell().events.register("pre_run_cell", _begin)
            shell().events.register("post_run_cell", _end)
    # Another thread cannot tell whether the latest cell is still running.
    if _executing is None and threading.current_thread() is threading.main_thread():
        _begin_request()
    return _remover(_followers, token)


def on_rerun(cell: str | None, action: Action) -> Action:
    """Call ``action`` once, just before ``cell`` is next run. The returned function cancels it."""
    if cell is None:
        return lambda: None
    _on_rerun.append(entry := (cell, action))
    return _remover(_on_rerun, entry)


def after_each(action: Action) -> Action:
    """Call ``action`` as each cell ends, while output still counts as the cell's.

    The returned function cancels that.
    """
    _after_each.append(action)
    return _remover(_after_each, action)


def _remover(entries: list[Any], entry: object) -> Action:
    def remove() -> None:
        with _lock:
            if entry in entries:
                entries.remove(entry)
            _unregister_if_unused()

    return remove


def _unregister_if_unused() -> None:
    global _is_registered
    if _is_registered and not (_followers or _on_rerun or _after_each or _executing):
        _is_registered = False
        shell().events.unregister("pre_run_cell", _begin)
        shell().events.unregister("post_run_cell", _end)


def is_executing() -> bool:
    return _executing is not None


@contextmanager
def executing() -> Iterator[Message | None]:
    """The request of the running cell, if any. The cell cannot end during the block."""
    with _lock:
        yield _executing


def _begin_request() -> bool:
    """Begin the kernel's present request, if it is a cell. False if it is none, or has begun.

    A request is met again when a magic runs a cell of its own inside the user's.
    """
    global _executing, _latest
    message = kernel().get_parent()
    is_cell = message.get("header", {}).get("msg_type") == "execute_request"
    if not is_cell or message is _latest or message["content"].get("silent"):
        return False
    _executing = _latest = message
    _inner.clear()
    _turn.close()
    cell = request().cell
    for entry in [each for each in _on_rerun if each[0] == cell]:
        _remover(_on_rerun, entry)()
        entry[1]()
    _turn.enter_context(cells_turn(message["content"]["code"]))
    return True


def _begin(info: object) -> None:
    if not _begin_request():
        _inner.append(info)


def _end(result: Any) -> None:
    global _executing
    if _inner and getattr(result, "info", None) is _inner[-1]:
        _inner.pop()
        return
    try:
        _turn.close()
        for action in _after_each[:]:
            action()
    finally:
        with _lock:
            _executing = None
            _unregister_if_unused()
