"""What is remembered about a trained model, so that a second call reads its data the same way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pandas as pd
from torch import nn

from .scaling import Standardise
from .tables.encoding import Encoding
from .tables.table import Array

M = TypeVar("M", bound=nn.Module)
# Nothing is stored on a model of the user's own. Its encoding and seed are kept here instead.
_OWN: "WeakKeyDictionary[nn.Module, Names]" = WeakKeyDictionary()
# The hashes of the rows that a model has trained on, and of those that were held out.
ROWS: "WeakKeyDictionary[nn.Module, tuple[Array, Array]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Names:
    """What a model's inputs and outputs stood for in its latest call. None is not known."""

    columns: Sequence[Hashable] | None = None
    targets: Sequence[Hashable] | None = None
    classes: Array | None = None
    encoding: Encoding | None = None
    seed: int | None = None  # of the split


def layer_of(model: nn.Module | None, kind: type[M]) -> M | None:
    """The model's first layer of that kind, also inside a wrapper such as torch.compile's."""
    modules = () if model is None else model.modules()
    return next((each for each in modules if isinstance(each, kind)), None)


def names_in(model: nn.Module | None) -> Names:
    if layer := layer_of(model, Standardise):
        return Names(**layer.names)
    return Names() if model is None else _OWN.get(model, Names())


def remember(model: nn.Module, names: Names) -> None:
    if layer := layer_of(model, Standardise):
        layer.names |= {key: value for key, value in vars(names).items() if value is not None}
    else:
        _OWN[model] = Names(encoding=names.encoding or names_in(model).encoding, seed=names.seed)


def as_before(data: Any, columns: Sequence[Hashable] | None) -> Any:
    """Reorder a frame that has exactly these ``columns``. Other data is returned as it is."""
    same = isinstance(data, pd.DataFrame) and set(data.columns) == set(columns or ())
    return data[list(columns)] if columns and same and data.columns.is_unique else data
