"""Keeps Lightning's Rich progress bar from flooding a notebook.

There it redraws at each batch and a hundred times a second besides, with four messages each time.
A page cannot keep up, so the dashboard's frames and its answers to clicks would come ever later.
"""

import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

REDRAW_SECONDS = 0.25


def in_notebook(trainer: Trainer) -> Any:
    """The bar's ``rich.live.Live``, if it draws in a notebook."""
    live = getattr(getattr(trainer.progress_bar_callback, "progress", None), "live", None)
    return live if live is not None and live.console.is_jupyter else None


class Throttle:
    """Wraps a ``refresh``, and drops the calls that come too soon after the last."""

    def __init__(self) -> None:
        self._due = 0.0

    def __call__(self, refresh: Callable[[], None]) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REDRAW_SECONDS
            refresh()
