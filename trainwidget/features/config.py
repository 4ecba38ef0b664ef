"""A run's config: what the user gave, and what can be seen of its start."""

import argparse
import dataclasses
import math
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import nn

from ..core.present.masking import masked
from ..core.present.table import flat
from ..core.record import Record
from ..loop.plugin import Plugin
from ..storage import files, status
from ..torchutil.optimizers import peak_rates
from .options import RunOptions

# The config is written with every heartbeat, so data that strays into it is cut short.
MAX_ITEMS = 100
MAX_CHARACTERS = 1000
MAX_DEPTH = 8
_MOST_NAMED = 8
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a loop knows of its start. ``batches`` is their size, or the loader that makes them."""

    optimizer: torch.optim.Optimizer
    batches: object
    seed: int | None = None
    scheduled: bool = False  # the present rate may be the start of a warm-up


class Configuration(Plugin):
    def __init__(
        self, record: Record, model: nn.Module, origin: Origin, options: RunOptions
    ) -> None:
        self._record, self._model, self._origin, self._options = record, model, origin, options
        given = {} if options.config is None else _fields(options.config)
        if given is None:
            raise TypeError(
                f"config is a {type(options.config).__name__}. Give a dict, a dataclass or an "
                'argparse.Namespace, as in config={"width": 256}.'
            )
        self._given = masked(_plain(given))

    def setup(self) -> None:
        first, given = self._stored(), self._given
        if not first:
            self._record.config = given | {
                k: v for k, v in self._observed().items() if k not in given
            }
            return
        self._record.config = first | {k: v for k, v in given.items() if k not in first}
        if changes := _differences(first, given):
            self._record.warn(
                f"The resumed run keeps its first config, which differs from config=: {changes}. "
                'For a run with the new values, pass if_exists="new".'
            )

    def _stored(self) -> dict[str, Any] | None:
        """The first config of a run that resumes, which it keeps."""
        folder = self._options.folder
        if folder is not None and self._options.if_exists == "resume":
            with suppress(files.FolderError):
                path = files.path_of(folder)
                if (path / files.LATEST).exists() or status.progress_in(path).step:  # it has begun
                    return dict(masked(status.read(path).fields.get("config", {})))
        return None

    def _observed(self) -> dict[str, Any]:
        parameters = [each for each in self._model.parameters() if not nn.parameter.is_lazy(each)]
        record, origin = self._record, self._origin
        planned = record.plan[0].trainable if record.plan else 0
        return {
            "optimizer": type(origin.optimizer).__name__,
            "lr": max(peak_rates(origin.optimizer)) if origin.scheduled else record.lr,
            "batch_size": batch_size_of(origin.batches),
            "seed": torch.initial_seed() if origin.seed is None else origin.seed,
            "parameters": sum(each.numel() for each in parameters),
            "trainable": planned or sum(each.numel() for each in parameters if each.requires_grad),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "trainwidget": _own_version(),
            "date": datetime.now().isoformat(" ", "seconds"),
        }


def _differences(first: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Such as "width was 8 and is 64". A name that only one of them has is no difference."""
    then, now = (flat({k: x[k] for k in given if k in first}) for x in (first, given))
    parts = []
    for name in then | now:
        # An object's text may hold its address, and NaN equals nothing but as text.
        old, new = (_ADDRESS.sub("", repr(x[name])) if name in x else "absent" for x in (then, now))
        is_equal = name in then and name in now and then[name] == now[name]
        if old != new and not is_equal:
            parts.append(f"{name} was {old[:80]} and is {new[:80]}")
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED - 1 :] = [f"{len(parts) - _MOST_NAMED + 1:,} more"]
    return "; ".join(parts)


def note_batches(record: Record, data: object) -> None:
    """Fill in the batch size. A watched loop shows its loader only once it has begun."""
    if record.config.get("batch_size") is None:
        record.config = record.config | {"batch_size": batch_size_of(data)}


def batch_size_of(data: Any) -> int | None:
    """The batch size of a loader. A number is taken as the size itself."""
    sampler = getattr(data, "batch_sampler", None)
    sizes = data, getattr(data, "batch_size", None), getattr(sampler, "batch_size", None)
    return next((size for size in sizes if isinstance(size, int)), None)


@cache
def _own_version() -> str | None:
    with suppress(metadata.PackageNotFoundError):  # it is run from a checkout
        return metadata.version("trainwidget")
    return None


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if isinstance(value, argparse.Namespace) else None


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy as JSON-ready data. What has no such form is kept as its text."""
    if isinstance(value, Enum):
        return value.name
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    if depth < MAX_DEPTH:
        if (fields := _fields(value)) is not None and (not depth or len(fields) <= MAX_ITEMS):
            return {str(name): _plain(each, depth + 1) for name, each in fields.items()}
        if isinstance(value, list | tuple) and len(value) <= MAX_ITEMS:
            return [_plain(each, depth + 1) for each in value]
        if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= MAX_ITEMS:
            return _plain(value.tolist(), depth + 1)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # A function's own text has its address, which differs in every run.
    text = str(getattr(value, "__qualname__", value))
    return masked(text[: 4 * MAX_CHARACTERS])[:MAX_CHARACTERS]  # a cut could disguise a secret
