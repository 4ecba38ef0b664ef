"""Joins a run to its surroundings: the dashboard in Jupyter, a progress bar elsewhere.

Two kinds of text go to a cell: the prints of your own loop under ``tw.watch``, and those of
DataLoader worker processes, which Jupyter puts under the latest cell.

An error in your model names its cell and line, in the dashboard and under ``fit``. The frames of
trainwidget and torch are folded there; ``%xmode --show`` unfolds them.

trainwidget never imports pyplot, so your figures, backend and ``rcParams`` stay as they are.

The saved picture is redrawn when the run pauses or ends. While it trains, it is first drawn after
10 seconds, and then rarely enough to take under 1% of the time. A save in JupyterLab before
then keeps the charts as the page has them.
"""

import warnings

from ..core.host import Host
from ..jupyter import has_broken_threads, in_kernel
from .marimo import MarimoHost, in_marimo
from .notebook import NotebookHost
from .script import ScriptHost

__all__ = ["make_host"]

BROKEN_KERNEL = (
    "ipykernel 7.0 cannot update widgets from a thread, so runs get a progress bar and no "
    'dashboard. Run `%pip install "ipykernel>=7.1"` and restart the kernel.'
)


def make_host() -> Host:
    if in_marimo():
        return MarimoHost()
    if not in_kernel():
        return ScriptHost()
    if has_broken_threads():
        warnings.warn_explicit(BROKEN_KERNEL, RuntimeWarning, "trainwidget", 0)
        return ScriptHost()
    return NotebookHost()
