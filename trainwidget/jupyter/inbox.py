"""Takes our widgets' messages ahead of the kernel's queue, where they would wait for the cell.

It wraps the receive callback of the kernel's shell stream. On ipykernel 7 that stream has a thread
of its own. On ipykernel 6 the main thread reads it, so a cell that waits has to call ``pump``.
This is the one module that rests on private attributes of ipykernel, pyzmq and comm.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from . import Message, cells, kernel

Widgets = Callable[[], Iterable[Any]]
Handler = Callable[[Any, Message], None]

# The comm through which a freshly loaded page asks for the state of all widgets.
RESTORE_TARGET = "jupyter.widget.control"

_sources: list[Widgets] = []
_blocks: list[object] = []
_wrapper: "partial[Any] | None" = None
_opening = threading.RLock()


def can_serve() -> bool:
    """Whether controls can be served while a cell runs."""
    usual = getattr(getattr(kernel(), "shell_stream", None), "_recv_callback", None)
    return usual is not None and hasattr(kernel(), "_publish_status")


def serve(widgets: Widgets) -> Callable[[], None]:
    """Serve these widgets until the returned function is called. Their handlers must not block."""

    def cancel() -> None:
        _sources.remove(widgets)
        _update_wrapper()
        unfollow()

    unfollow = cells.follow()
    _sources.append(widgets)
    _update_wrapper()
    return cancel


@contextmanager
def opening() -> Iterator[None]:
    """Make widgets and serve them in this block: the page can answer one before it is served."""
    cancel = serve(list)
    try:
        with _opening:
            yield
    finally:
        cancel()


def _update_wrapper() -> None:
    """Wrap or unwrap the stream's callback, on the thread that reads the stream."""
    if can_serve() and _has_own_thread():
        kernel().shell_stream.io_loop.add_callback(_wrap_while_needed)
    elif can_serve():
        _wrap_while_needed()


def _wrap_while_needed() -> None:
    global _wrapper
    stream = kernel().shell_stream
    if _sources and _wrapper is None:
        _wrapper = partial(_receive, stream._recv_callback)
        stream.on_recv(_wrapper, copy=False)
    # One that somebody has wrapped in turn has to stay. It passes everything on.
    elif not _sources and _wrapper is not None and stream._recv_callback is _wrapper:
        stream.on_recv(_wrapper.args[0], copy=False)
        _wrapper = None


@contextmanager
def blocking_the_cell() -> Iterator[None]:
    """During the block, also answer what a reloaded page asks before it shows widgets."""
    token = object()
    _blocks.append(token)
    try:
        yield
    finally:
        _blocks.remove(token)


def is_blocking() -> bool:
    return bool(_blocks)


def needs_pump() -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and can_serve() and not _has_own_thread()


def pump() -> None:
    """Serve what has arrived for us. All else joins the kernel's queue, in order."""
    kernel().shell_stream.flush()


def _has_own_thread() -> bool:
    return kernel().shell_stream.io_loop is not kernel().io_loop


def _receive(usual: Callable[[Any], Any], frames: list[Any]) -> Any:
    session = kernel().session
    try:
        identities, parts = session.feed_identities(frames, copy=False)
        handler = _handler_for(session.unpack(parts[1].bytes)["msg_type"], parts[4])
        if handler is not None:
            # Nothing is acted on before this call has checked the signature.
            message = session.deserialize(parts, content=True, copy=False)
    except Exception:
        handler = None  # the kernel refuses a bad message in its own way
    if handler is None:
        return usual(frames)
    try:
        handler(identities, message)
    except Exception:
        kernel().log.exception("trainwidget could not handle a %s", message["msg_type"])
    _acknowledge(message)
    return None


def _handler_for(kind: str, packed_content: Any) -> Handler | None:
    """What handles a message at once, or None if it should join the kernel's queue."""
    if kind in ("kernel_info_request", "comm_info_request"):
        return _as_the_kernel_would if _blocks else None
    if kind not in ("comm_msg", "comm_open"):
        return None
    content = kernel().session.unpack(packed_content.bytes)
    if kind == "comm_open":
        restoring = _blocks and content["target_name"] == RESTORE_TARGET
        return _as_the_kernel_would if restoring else None
    if _is_ours(content["comm_id"]):
        return _to_comm
    # ipywidgets 7 restores a page by asking each widget in turn, and waits for them all.
    asks_for_state = content["data"].get("method") in ("request_state", "request_states")
    known = content["comm_id"] in kernel().comm_manager.comms
    return _to_comm if _blocks and asks_for_state and known else None


def _is_ours(comm_id: str) -> bool:
    with _opening:
        comms = [widget.comm for widgets in _sources[:] for widget in widgets()]
    return any(comm is not None and comm.comm_id == comm_id for comm in comms)


def _to_comm(_identities: Any, message: Message) -> None:
    # comm.handle_msg would fire post_execute, which closes the user's open pyplot figures.
    comm = kernel().comm_manager.comms.get(message["content"]["comm_id"])
    if comm is None or comm._msg_callback is None:
        return
    with ExitStack() as restore:  # the browser matches replies to requests by their parent
        if hasattr(kernel(), "_shell_parent"):
            restore.callback(kernel()._shell_parent.reset, kernel()._shell_parent.set(message))
        else:
            parents = kernel()._parents
            restore.callback(parents.update, shell=parents["shell"])
            parents["shell"] = message
        comm._msg_callback(message)


def _as_the_kernel_would(identities: Any, message: Message) -> None:
    handler = kernel().shell_handlers[message["msg_type"]]
    result = handler(kernel().shell_stream, identities, message)
    if inspect.iscoroutine(result):  # in name only: these handlers await nothing
        with suppress(StopIteration):
            result.send(None)


def _acknowledge(message: Message) -> None:
    # The browser holds back a slider's next value until it sees "idle" for the last one.
    with cells.executing() as cell:
        kernel()._publish_status("idle", "shell", message)
        if cell is not None:
            kernel()._publish_status("busy", "shell", cell)
