"""What happens as a cell begins and ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from ..core.control import draws
from .kernel import Message, kernel, request, shell

Action = Callable[[], None]

_on_rerun: dict[str, list[Action]] = {}
_after_each: list[Action] = []
_executing: Message | None = None
_latest: Message | None = None
_executing_lock = threading.Lock()


@cache
def follow() -> None:
    """Start following the cells, from within the one that is running."""
    shell().events.register("pre_run_cell", _begin)
    shell().events.register("post_run_cell", _end)
    # Another thread cannot tell whether the latest cell is still running.
    if threading.current_thread() is threading.main_thread():
        _note_executing()


def on_rerun(cell: str | None, action: Action) -> None:
    """Call ``action`` once, just before ``cell`` is next run."""
    if cell is not None:
        _on_rerun.setdefault(cell, []).append(action)


def after_each(action: Action) -> Action:
    """Call ``action`` as each cell ends, while output still counts as the cell's.

    The returned function cancels that.
    """
    _after_each.append(action)
    return lambda: _after_each.remove(action)


def is_executing() -> bool:
    return _executing is not None


@contextmanager
def executing() -> Iterator[Message | None]:
    """The request of the running cell, if any. The cell cannot end during the block."""
    with _executing_lock:
        yield _executing


def forget_result(value: object) -> None:
    """Drop ``value`` from IPython's ``Out`` and ``_``, which would keep it alive."""
    namespace, hidden = shell().user_ns, shell().user_ns_hidden
    results = namespace.get("_oh", {})
    for number in [number for number, result in results.items() if result is value]:
        del results[number]
        namespace.pop(f"_{number}", None)
        hidden.pop(f"_{number}", None)
    for name in ("_", "__", "___"):
        if getattr(shell().displayhook, name, None) is value:
            setattr(shell().displayhook, name, "")
            for names in (namespace, hidden):
                if names.get(name) is value:
                    names[name] = ""


def _note_executing() -> bool:
    """False for a request that was seen before: magics run cells of their own inside a cell."""
    global _executing, _latest
    message = kernel().get_parent()
    if message.get("header", {}).get("msg_type") != "execute_request":
        return False
    is_new, _executing, _latest = message is not _latest, message, message
    return is_new


def _begin(_info: object) -> None:
    draws.watch()
    if _note_executing():
        for action in _on_rerun.pop(request().cell or "", ()):
            action()


def _end(_result: object) -> None:
    global _executing
    try:
        for action in _after_each[:]:
            action()
    finally:
        draws.unwatch()
        with _executing_lock:
            _executing = None
