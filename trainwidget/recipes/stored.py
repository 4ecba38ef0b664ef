"""What a call learnt from its data, as the JSON that its checkpoints hold. Reading runs no code.

An object is stored as its fields beside its "kind", and only the kinds listed here are rebuilt.
"""

import dataclasses
import datetime as dt
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..storage import FolderError, files, read_checkpoint
from .classifier import ClassifierCoding
from .forecaster import ForecasterCoding
from .inputs import Inputs, Past
from .labels import Labels
from .regressor import RegressorCoding
from .scaling import Scale
from .series.reading import TimeSeries
from .series.times import Grid
from .series.windows import Windowing
from .tables.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from .tables.dates import zone_name
from .tables.encoding import Encoding
from .tables.numbers import Spelling

VERSION = 2


@dataclasses.dataclass(frozen=True)
class Description:
    coding: ClassifierCoding | RegressorCoding | ForecasterCoding
    layers: list[str]  # by which the small model is told from another
    restore_best: bool


_DATACLASSES: dict[str, type] = {
    "description": Description,
    "classifier": ClassifierCoding,
    "regressor": RegressorCoding,
    "forecaster": ForecasterCoding,
    "inputs": Inputs,
    "labels": Labels,
    "encoding": Encoding,
    "left out": Column,
    "numbers": NumberColumn,
    "categories": CategoryColumn,
    "words": TextColumn,
    "dates": DateColumn,
    "spelling": Spelling,
    "scale": Scale,
    "series": TimeSeries,
    "grid": Grid,
    "windowing": Windowing,
}
_KINDS = {each: kind for kind, each in _DATACLASSES.items()}
_OFFSETS = {
    name: each
    for name, each in vars(pd.offsets).items()
    if isinstance(each, type) and issubclass(each, pd.offsets.BaseOffset)
}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def _array(items: list[Any], dtype: str, shape: list[int]) -> Any:
    if np.dtype(dtype).kind in "mM":
        return np.array(items, np.int64).view(dtype).reshape(shape)
    return np.fromiter(items, dtype, len(items)).reshape(shape)


def _timestamp(text: str, zone: str | None, unit: Any) -> pd.Timestamp:
    time = pd.Timestamp(text).as_unit(unit)
    return time.tz_convert(zone) if zone else time


_MAKERS: dict[str, Callable[..., Any]] = {
    **_DATACLASSES,
    "tuple": lambda items: tuple(items),
    "bytes": lambda digits: bytes.fromhex(digits),
    "decimal": lambda text: Decimal(text),
    "array": _array,
    "scalar": lambda array: array[()],
    "tensor": lambda array: torch.tensor(array),
    "dtype": lambda name: _DTYPES[name],
    "index": lambda items, name: pd.Index(items, name=name),
    "timestamp": _timestamp,
    "date": lambda text: dt.date.fromisoformat(text),
    "time": lambda text: dt.time.fromisoformat(text),
    "duration": lambda array: pd.Timedelta(array),
    "period": lambda ordinal, step: pd.Period(ordinal=ordinal, freq=step),
    "interval": lambda left, right, closed: pd.Interval(left, right, closed),
    "offset": lambda name, n, options: _OFFSETS[name](n, **dict(options)),
}


def _parts(value: Any) -> tuple[str, dict[str, Any]] | None:
    if kind := _KINDS.get(type(value)):
        return kind, {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    match value:
        case tuple():
            return "tuple", {"items": list(value)}
        case bytes():
            return "bytes", {"digits": value.hex()}
        case Decimal():
            return "decimal", {"text": str(value)}
        case np.ndarray():
            items = (value.view(np.int64) if value.dtype.kind in "mM" else value).ravel().tolist()
            return "array", {"items": items, "dtype": value.dtype.str, "shape": list(value.shape)}
        case np.datetime64() | np.timedelta64():
            return "scalar", {"array": np.array(value)}
        case torch.Tensor():
            return "tensor", {"array": value.numpy()}
        case torch.dtype():
            return "dtype", {"name": str(value)}
        case pd.Index():
            return "index", {"items": list(value), "name": value.name}
        case dt.datetime():
            time = pd.Timestamp(value)
            text, zone = time.isoformat(), zone_name(time)
            return "timestamp", {"text": text, "zone": zone, "unit": time.unit}
        case dt.date() | dt.time():
            return "date" if isinstance(value, dt.date) else "time", {"text": value.isoformat()}
        case dt.timedelta():
            return "duration", {"array": pd.Timedelta(value).to_timedelta64()}
        case pd.Period():
            return "period", {"ordinal": value.ordinal, "step": value.freq}
        case pd.Interval():
            return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
        case pd.offsets.BaseOffset():
            options = [list(each) for each in value.kwds.items() if each[0] != "calendar"]
            return "offset", {"name": type(value).__name__, "n": value.n, "options": options}
    return None


def _plain(value: Any) -> Any:
    """JSON-ready data. A value of an unknown type, such as an Enum's member, becomes its text."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if parts := _parts(value):
        return {"kind": parts[0], **{name: _plain(each) for name, each in parts[1].items()}}
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _rebuilt(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebuilt(each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _rebuilt(each) for name, each in value.items() if name != "kind"}
    return _MAKERS[value["kind"]](**fields)


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept the means of a frame that was not encoded in a "plain" encoding."""
    encoding = fields.get("encoding")
    if encoding and encoding.pop("plain"):
        means = tuple(each["mean"] for each in encoding["columns"]["items"])
        return fields | {"encoding": None, "means": means}
    return fields


def to_json(description: Description) -> str:
    return json.dumps({"version": VERSION, "content": _plain(description)}, separators=(",", ":"))


def read(checkpoint: Mapping[str, Any], folder: Path) -> Description:
    if not (text := checkpoint["job"].get("meaning", {}).get("recipe")):
        raise FolderError(
            f"The run in {folder} does not say how its data is read. tw.load opens the runs of "
            "train_classifier, train_regressor and train_forecaster; one from an earlier release "
            'needs the same call once more, with if_exists="resume". For a Trainer\'s run, load '
            'torch.load(".../best.pt")["model"] into your model.'
        )
    try:
        if (version := json.loads(text)["version"]) > VERSION:
            raise FolderError(
                f"The model in {folder} has format version {version}, and this trainwidget reads "
                f"up to {VERSION}. Upgrade trainwidget."
            )
        stored = json.loads(text, object_hook=_from_version_1 if version == 1 else None)
        if not isinstance(description := _rebuilt(stored["content"]), Description):
            raise ValueError("it holds something else")
    except (ValueError, TypeError, KeyError) as error:
        raise files.damaged(folder / files.LATEST, f"its recipe: {error!r}") from None
    return description


def resumed(options: Mapping[str, Any]) -> Past:
    """How the run that this call resumes had read its table, and its split's checksum."""
    if options.get("if_exists") == "resume" and (folder := options.get("folder")):
        with suppress(FolderError):  # the folder is new, or the resume says what is wrong
            checkpoint = read_checkpoint(folder)
            inputs = getattr(read(checkpoint, Path(folder)).coding, "inputs", None)
            return inputs, tuple(checkpoint["job"]["meaning"].get("split", ()))
    return None, ()
