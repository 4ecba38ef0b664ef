"""Steer PyTorch training from a Jupyter notebook."""

import importlib as _importlib
import typing as _typing

from . import views
from .core.commands import CommandError
from .core.display import Display
from .core.every import Every
from .core.host import Hosts as _Hosts
from .core.knob import Knob
from .core.live import runs
from .core.run import Run
from .core.script import at
from .engine.callback import Callback, Context
from .engine.job import MemoryWatch, Snapshots
from .engine.phase import Phase, Plateau
from .engine.schedule import Schedule
from .engine.trainer import Trainer
from .hosts import make_host as _make_host
from .recipes import train_classifier, train_forecaster, train_regressor
from .storage import FolderError, open_run
from .watching import WatchedRun, watch

_Hosts.make = _make_host

__all__ = [
    "Callback",
    "CommandError",
    "Context",
    "Display",
    "Every",
    "FolderError",
    "Knob",
    "MemoryWatch",
    "Phase",
    "Plateau",
    "Run",
    "Schedule",
    "Snapshots",
    "Trainer",
    "WatchedRun",
    "at",
    "open_run",
    "runs",
    "train_classifier",
    "train_forecaster",
    "train_regressor",
    "views",
    "watch",
]

if _typing.TYPE_CHECKING:
    from . import lightning as lightning
    from . import transformers as transformers
else:

    def __getattr__(name):
        """The adapters load on first use, with their frameworks."""
        if name in ("lightning", "transformers"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
