"""Joins a run to its surroundings: a progress bar in a script, the dashboard in a notebook."""

from ..core.host import Host
from ..notebook import in_kernel
from .notebook import NotebookHost
from .script import ScriptHost

__all__ = ["make_host"]


def make_host() -> Host:
    return NotebookHost() if in_kernel() else ScriptHost()
