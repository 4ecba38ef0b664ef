"""Joins a run to its surroundings: the dashboard in Jupyter, a progress bar elsewhere."""

import warnings

from ..core.host import Host
from ..notebook import has_broken_threads, in_kernel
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
