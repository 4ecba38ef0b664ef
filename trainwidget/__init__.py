"""Steer PyTorch training from a Jupyter notebook."""

import importlib as _importlib
import typing as _typing

__all__ = [
    "Callback",
    "CommandError",
    "Comparison",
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
    "compare",
    "export",
    "load",
    "load_weights",
    "open_run",
    "runs",
    "train_classifier",
    "train_forecaster",
    "train_regressor",
    "views",
    "watch",
]

# Each name loads on first use, so a program pays for the parts that it uses, and the adapters'
# frameworks are never imported otherwise.
_MODULES = ("export", "lightning", "transformers", "views")
_HOMES = {
    ".comparing": ("Comparison", "compare"),
    ".core.commands": ("CommandError",),
    ".core.display": ("Display",),
    ".core.every": ("Every",),
    ".features.knobs.knob": ("Knob",),
    ".core.live": ("runs",),
    ".core.run": ("Run",),
    ".core.replay": ("at",),
    ".trainer.callback": ("Callback", "Context"),
    ".features.options": ("MemoryWatch", "Snapshots"),
    ".trainer.schedule.phase": ("Phase", "Plateau"),
    ".trainer.schedule.schedulers": ("Schedule",),
    ".training": ("Trainer",),
    ".recipes": ("load", "train_classifier", "train_forecaster", "train_regressor"),
    ".opening": ("load_weights", "open_run"),
    ".storage": ("FolderError",),
    ".integrations": ("WatchedRun", "watch"),
}

if _typing.TYPE_CHECKING:
    from . import export, views
    from . import lightning as lightning
    from . import transformers as transformers
    from .comparing import Comparison, compare
    from .core.commands import CommandError
    from .core.display import Display
    from .core.every import Every
    from .core.live import runs
    from .core.replay import at
    from .core.run import Run
    from .features.knobs.knob import Knob
    from .features.options import MemoryWatch, Snapshots
    from .integrations import WatchedRun, watch
    from .opening import load_weights, open_run
    from .recipes import load, train_classifier, train_forecaster, train_regressor
    from .storage import FolderError
    from .trainer.callback import Callback, Context
    from .trainer.schedule.phase import Phase, Plateau
    from .trainer.schedule.schedulers import Schedule
    from .training import Trainer
else:

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f".{name}", __name__)
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(home, __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
