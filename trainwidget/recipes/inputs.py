"""From the user's ``X`` to the model's input, in the same way for training and for predicting."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.schema import DataSchema
from ..storage import FolderError
from ..torchutil.tensors import dtype_of
from . import models
from .continuing import ROWS, Names, as_before, names_in, remember
from .recipe import Recipe, Task, TaskRun
from .scaling import Scale
from .splits import held_out, originals_in, row_hashes, share_of, split_mark, untrained, without_ids
from .tables.arrays import Array, Table, in_order, listed, names_of, number_table, warn
from .tables.columns import AS_THE_MEAN, Column
from .tables.encoding import Encoding, Readings, kinds_in
from .tables.frames import as_pandas, rows_of
from .tables.guessing import FEW
from .tables.targets import Target, copies_in, take_target, target_in

T = TypeVar("T", bound=TaskRun)
Past = tuple["Inputs | None", tuple[int, ...]]


@dataclass(frozen=True)
class Inputs:
    columns: tuple[Hashable, ...] | None
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype
    encoding: Encoding | None
    target: Target | None  # if it was given by name
    means: tuple[float, ...] = ()  # for later gaps in a frame that is not encoded
    seed: int | None = None  # of the split

    def names(self, **more: Any) -> Names:
        return Names(self.columns, encoding=self.encoding, seed=self.seed, **more)

    def table(self, name: str, X: Any) -> Table:
        X, encoding = as_pandas(X), self.encoding
        names = encoding.used if encoding else self.columns
        if isinstance(X, pd.Series) and names and set(names) <= set(X.index):
            X = X.to_frame().T  # one row of a frame
        if encoding:
            return encoding.table(name, _as_frame(name, X, encoding.used))
        return self._numbers(name, X)

    def tensor(self, name: str, X: Any) -> Tensor:
        return self.table(name, X).tensor(self.dtype)

    def split(self, name: str, data: Any, *, numbers: bool) -> tuple[Any, Any]:
        """X and y, from a pair or from a frame that holds the target."""
        if self.target is not None and isinstance(frame := as_pandas(data), pd.DataFrame):
            return take_target(name, frame, self.target, numbers=numbers)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise TypeError(f"{name} is a {type(data).__name__}. Give an (X, y) pair.")
        X, y = map(as_pandas, data)
        target = target_in(X, y)
        return (X, y) if target is None else take_target(name, X, target, numbers=numbers)

    def _numbers(self, name: str, X: Any) -> Table:
        table = number_table(name, in_order(name, X, self.columns))
        values = table.values
        if values.ndim == 1 and self.shape == (1,):
            values = values[:, None]
        elif values.shape == self.shape:  # one sample
            table, values = Table(name, values), values[None]
        # A model of series or images may take other lengths and sizes.
        if values.ndim != len(self.shape) + 1 or (
            values.shape[1] != self.shape[0] and self.dtype != torch.long
        ):
            raise ValueError(
                f"{name} has shape {table.values.shape}. Give it the shape of the training data, "
                f"(N, {', '.join(map(str, self.shape))})."
            )
        table = replace(table, values=values)
        if self.means and (gaps := np.isnan(values)).any():
            warn(table.complaint(gaps, "a missing value", AS_THE_MEAN))
            table = replace(table, values=np.where(gaps, self.means, values))
        table.check_finite()
        return table


def _as_frame(name: str, X: Any, columns: tuple[Hashable, ...]) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if len(columns) == 1 and np.ndim(X) <= 1:
        return pd.Series(X).to_frame().set_axis(pd.Index(columns), axis=1)
    raise TypeError(
        f"{name} is a {type(X).__name__}, but its columns are read by name. Give a frame or a dict "
        f"with {listed(columns)}."
    )


class Tabular:
    _coding: Any

    @property
    def columns(self) -> Readings:
        """For each column of the training frame, how it is read or why it is left out."""
        inputs: Inputs = self._coding.inputs
        plain = Readings(dict.fromkeys(inputs.columns or (), "numbers"))
        return inputs.encoding.readings if inputs.encoding else plain


class TableRun(TaskRun):
    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The loss and each metric over ``data``, by default the validation data.

        It is an ``(X, y)`` pair, or a frame with the target if that was given by name.
        """
        if data is None and self._valid is None:
            raise ValueError("This run had no validation data. Give an (X, y) pair to evaluate.")
        return super().evaluate(self._valid if data is None else self._coding.pair("data", data))


class Given:
    """The ``X`` and ``y`` of a call. ``split`` holds rows out, and makes ``table`` numbers."""

    def __init__(
        self, model: nn.Module | None, X: Any, y: Any, columns: Any, past: Past, *, numbers: bool
    ) -> None:
        models.check_model(model)
        X, y = as_pandas(X), as_pandas(y)
        self._target = target_in(X, y)
        if self._target is not None:
            X, y = take_target("X", X, self._target, numbers=numbers)
        self.y, self.known = y, names_in(model)
        self._X, self._model, self._chosen = X, model, kinds_in(columns)
        self._stored, self._stored_split = past
        self._copies = [name for name in copies_in(X, y) if name not in self._chosen]
        self._encoding: Encoding | None = None
        self._means: tuple[float, ...] = ()
        self._obstacle = ""  # why X cannot go to the model as it is
        try:
            table = number_table("X", as_before(X, self.known.columns))
            table.check_finite()
        except ValueError as error:
            if not isinstance(X, pd.DataFrame | pd.Series) or X.empty:
                raise
            self._X, self._obstacle = pd.DataFrame(X), str(error)
            table = Table("X", np.empty((len(X), 0)), rows_of(X))
        if self._chosen and not isinstance(self._X, pd.DataFrame):
            raise TypeError(f"columns= needs a frame, and X is a {type(X).__name__}. Give one.")
        self.table = (
            table if table.values.ndim > 1 else replace(table, values=table.values[:, None])
        )

    def split(self, groups: Array, valid: Any, recipe: Recipe) -> None:
        self._valid, self._share = valid, share_of(valid)
        earlier = (self._stored or self.known).seed or 0
        self._seed = earlier if recipe.seed is None else int(recipe.seed)
        frame = self._X
        self._hashes = row_hashes(frame if isinstance(frame, pd.DataFrame) else self.table.values)
        held = self._held(groups)
        if self._model is not None and self._model in ROWS and not self._stored_split:
            held = untrained(held, self._hashes, ROWS[self._model])
        self.train = train = ~held
        if isinstance(frame, pd.DataFrame):
            self._encoding = self._earlier(frame) or self._learnt(frame, train)
        if not self._encoding and self._model is not None:
            self._refuse_copies()
        if not isinstance(frame, pd.DataFrame):
            return
        if self._encoding:
            self.table = self._encoding.table("X", frame)
        elif self._model is None or self.known.columns:
            self._means = tuple(Scale.of(self.table.values[train]).mean.tolist())

    def _refuse_copies(self) -> None:
        """A model of the user's has its inputs counted, so the target cannot be left out for it."""
        if 0 < len(self._copies) < self.table.values.shape[1] and len(self.train) >= FEW:
            raise ValueError(
                f"X has the target in its column {listed(self._copies)}, so the model would only "
                "copy it. Drop that column, and give the model that many inputs fewer."
            )

    def _held(self, groups: Array) -> Array:
        if not self._share:
            return np.zeros(len(groups), bool)
        X = self._X if isinstance(self._X, pd.DataFrame) else self.table.values
        kinds = self._chosen | dict.fromkeys(self._copies, "drop")
        if split := self._stored_split:
            if split[0] != len(groups):
                raise FolderError(
                    f"The run in the folder split {split[0]:,} rows, and X has {len(groups):,}, so "
                    "validation would hold rows that were trained on. Give the same rows, or pass "
                    'if_exists="new".'
                )
            for originals in (None, originals_in(X, kinds)):  # as earlier versions split them
                if (
                    split_mark(held := held_out(groups, self._share, self._seed, originals))
                    == split
                ):
                    return held
        return held_out(groups, self._share, self._seed, originals_in(without_ids(X), kinds))

    def scale(self) -> Scale:
        """What is left for the small model to scale."""
        values = self.table.values
        return Scale.unit(values.shape[1]) if self._encoding else Scale.of(values[self.train])

    def inputs(self, model: nn.Module) -> tuple[Inputs, tuple[int, ...]]:
        """Also the shape of the model's output for one row."""
        table = self.table
        embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
        dtype = torch.long if embeds and table.values.dtype.kind in "iu" else dtype_of(model)
        self._features, count = table.tensor(dtype), table.values.shape[1]
        try:
            output = models.output_shape(model, self._features)
        except models.CannotTake as error:
            if not self._encoding:
                raise
            raise ValueError(
                f"The model cannot take the {count:,} inputs that X's columns are encoded as. "
                f"Begin it with nn.Linear({count}, ...) or nn.LazyLinear(...), or give model=None. "
                + (self._obstacle and f"They are encoded because {self._obstacle}")
            ) from error
        shape = table.values.shape[1:]
        inputs = Inputs(
            table.columns, shape, dtype, self._encoding, self._target, self._means, self._seed
        )
        return inputs, output

    def task(
        self, kind: type[T], coding: Any, targets: Tensor, schema: DataSchema, **more: Any
    ) -> Task[T]:
        features, held, encoding = self._features, ~self.train, self._encoding
        validation = (features[held], targets[held]) if self._share else None
        if self._share is None:
            validation = coding.pair("valid", self._valid)
        schema = replace(schema, features=names_of(self.table.columns), split=split_mark(held))
        rows = np.flatnonzero(self.train).tolist()
        is_frame = isinstance(self._X, pd.DataFrame)
        text = partial(_row_text, self._X, rows) if is_frame else None
        schema = replace(schema, rows=rows, row_text=text)
        remember(more["model"], coding.names())
        trained = np.union1d(ROWS.get(more["model"], [self._hashes[:0]])[0], self._hashes[~held])
        ROWS[more["model"]] = trained, self._hashes[held]
        return Task(
            train=(features[self.train], targets[self.train]),
            valid=validation,
            schema=replace(schema, input_units=encoding.in_units) if encoding else schema,
            coding=coding,
            report=repr(encoding.readings) if encoding else "",
            make_run=partial(kind, coding, validation),
            **more,
        )

    def _earlier(self, frame: pd.DataFrame) -> Encoding | None:
        """A model that is trained further must find each input where it was."""
        earlier = self.known.encoding
        stored = self._stored and self._stored.encoding
        if stored and list(stored.readings) == list(frame.columns):
            earlier = stored
        if earlier is None or (self._chosen and self._chosen != dict(earlier.chosen)):
            return None
        if not set(earlier.used) <= set(frame.columns):
            return None
        new = [name for name in frame.columns if name not in earlier.readings]
        unused = (Column(name, "left out: the model was built without it") for name in new)
        return replace(earlier, columns=(*earlier.columns, *unused))

    def _learnt(self, frame: pd.DataFrame, train: Array) -> Encoding | None:
        leaks = self._model is None and 0 < len(self._copies) < frame.shape[1]
        if self._obstacle or self._chosen or leaks:
            return Encoding.learn(frame, train, self._chosen, self._copies)
        if self._model is not None or self._target is None or not frame.columns.is_unique:
            return None
        # A whole table, so nobody has picked its columns.
        encoding = Encoding.learn(frame, train, {}, [])
        return None if set(encoding.readings.values()) == {"numbers"} else encoding


def _row_text(frame: pd.DataFrame, rows: list[int], sample: int) -> str:
    cells = ((name, column.iloc[rows[sample]]) for name, column in frame.items())
    return ", ".join(f"{n}: {x:.4g}" if isinstance(x, float) else f"{n}: {x}" for n, x in cells)


def answer(values: Any, asked: Any) -> Any:
    """A tensor for a tensor, on its device, and otherwise a NumPy array."""
    if isinstance(asked, Tensor) and (isinstance(values, Tensor) or values.dtype.kind in "biuf"):
        tensor = torch.as_tensor(values)
        if asked.device.type == "mps" and tensor.dtype == torch.float64:  # which it lacks
            tensor = tensor.float()
        return tensor.to(asked.device)
    return values.numpy() if isinstance(values, Tensor) else values
