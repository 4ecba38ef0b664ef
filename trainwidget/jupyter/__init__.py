"""All knowledge of IPython and ipykernel. Nothing here imports them: the kernel already has.

This module finds the kernel that this process is, and the request that it is serving.
"""

import multiprocessing
import os
import sys
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def kernel() -> Any:
    return shell().kernel


def in_kernel() -> bool:
    # A forked child inherits the kernel's objects, but cannot use its sockets.
    has_kernel = hasattr(getattr(shell(), "kernel", None), "get_parent")
    return has_kernel and multiprocessing.parent_process() is None


def has_broken_threads() -> bool:
    """ipykernel 7.0 raises when a thread sends a widget's message, or displays anything."""
    return str(getattr(sys.modules.get("ipykernel"), "__version__", "")).startswith("7.0.")


def in_voila() -> bool:
    return "VOILA_REQUEST_URL" in os.environ


def shutting_down() -> bool:
    return bool(shell().exit_now)


@dataclass(frozen=True)
class Request:
    """A cell's execution, or a widget's callback."""

    header: Message
    # What stays the same when the cell is run again. None where there is no cell.
    cell: str | None
    # Its output is on a screen now. Voilà connects the page only after the last cell.
    interactive: bool

    @property
    def has_viewer(self) -> bool:
        """Whether someone will see a live widget: now, or once Voilà has connected the page."""
        return self.interactive or in_voila()


def request() -> Request:
    message = kernel().get_parent()
    header = message.get("header", {})
    if header.get("msg_type") != "execute_request":
        return Request(header, None, interactive=True)
    content, metadata = message["content"], message.get("metadata") or {}
    has_user = bool(content.get("allow_stdin"))
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    # Some front ends name no cells. There, the same code once more is a re-run.
    cell = cell or (content["code"] if has_user else None)
    is_captured = type(shell().display_pub).__name__ == "CapturingDisplayPublisher"  # %%capture
    return Request(header, cell, interactive=has_user and not is_captured)
