"""What a job's processes are sent, and what they send back.

These are pickles, so they stay in a private temporary folder and never in the run's own.
"""

import linecache
import marshal
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from ...core.commands import Command
from ...features.knobs.knob import Knob
from ...torchutil.randomness import Randomness
from ...trainer.callback import Callback
from ...trainer.fit_config import FitConfig
from ...trainer.trainer_config import TrainerConfig
from . import settings

# An optimizer's pickle restores only these, and drops the attributes of a subclass.
_REBUILT = ("defaults", "state", "param_groups", "step")


class Scratch:
    """The files by which a run's processes and their starter talk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.payload = path / "payload"
        self.weights = path / "weights"
        self.ready = path / "ready"  # it holds the run's folder
        self.hold_asked = path / "hold"
        self.hold_granted = path / "held"

    def error(self, rank: int) -> Path:
        return self.path / f"error-{rank}"

    def log(self, rank: int) -> Path:
        return self.path / f"log-{rank}"


@dataclass
class JobPayload:
    """A run, with the settings of this process that decide its numbers."""

    config: TrainerConfig
    fit: FitConfig
    callbacks: list[Callback]
    attended: bool
    outlives: bool  # it has a folder, so it goes on without the process that started it
    first: list[Command]  # served before any step

    def __post_init__(self) -> None:
        own = vars(self.config.optimizer).items()
        self.optimizer_extras = {k: v for k, v in own if k[0] != "_" and k not in _REBUILT}
        self._random = Randomness(self.config.home).state_dict()
        self._threads, self._settings = torch.get_num_threads(), settings.present()
        # The source of the notebook's cells, for tracebacks. It is in no file.
        cached = linecache.cache.copy().items()
        self._cells = {name: x for name, x in cached if len(x) == 4 and x[1] is None}

    def apply_settings(self, ranks: int) -> None:
        torch.set_num_threads(max(self._threads // ranks, 1))
        settings.adopt(self._settings)
        linecache.cache.update(self._cells)
        Randomness(self.config.home).load_state_dict(self._random)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Knob):  # its own pickle is for those who only read it
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, CodeType):  # cloudpickle would drop the file that an error names
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def send(value: Any, path: Path) -> None:
    partial = path.with_suffix(".partial")
    module = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    torch.save(value, partial, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    partial.replace(path)


def receive(path: Path, device: Any = None) -> Any:
    return torch.load(path, map_location=device, weights_only=False)


def send_payload(payload: JobPayload, path: Path) -> None:
    try:
        send(payload, path)
    except OSError:
        raise
    except Exception as error:
        culprit = next((name for name, each in _contents(payload) if not _pickles(each)), "The job")
        raise TypeError(
            f"{culprit} cannot be sent to another process: {error}. It may hold, or a function in "
            "it may use, an open file, a lock, a generator or a widget. Leave that out, or train "
            "without processes=."
        ) from None


def _contents(payload: JobPayload) -> Iterator[tuple[str, Any]]:
    """The payload's parts by name, smaller ones first, so that an error can name the culprit."""
    for path, module in payload.config.model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            if not name.startswith("_"):
                yield f"{path}.{name}", value
    yield from vars(payload.config).items()
    yield from ((f"callbacks: {type(each).__name__}", each) for each in payload.callbacks)
    for phase in payload.fit.phases or ():
        yield from ((f'Phase "{phase.name}": {name}', each) for name, each in vars(phase).items())
    yield from vars(payload.fit).items()


def _pickles(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            _Pickler(nowhere).dump(value)
    except Exception:
        return False
    return True


def share_code_with_loaders() -> None:
    """Pickle a cell's code by value, since a spawned loader worker cannot import it."""

    def reduce(pickler: object, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType)
        if is_code and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]
