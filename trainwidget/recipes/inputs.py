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
from .continuing import ROWS, Names, as_before, names_in
from .recipe import Recipe, Task, TaskRun
from .scaling import Scale
from .splits import (
    first_equal_rows,
    held_out,
    row_hashes,
    share_of,
    split_checksum,
    without_ids,
    without_trained_rows,
)
from .tables.columns import AS_THE_MEAN, Column
from .tables.encoding import Encoding, Readings, kinds_in
from .tables.guessing import FEW
from .tables.table import (
    Array,
    Table,
    as_pandas,
    in_order,
    listed,
    names_of,
    number_table,
    rows_of,
    warn,
)
from .tables.targets import Target, copies_in, take_target, target_in

T = TypeVar("T", bound=TaskRun)
Past = tuple["Inputs | None", tuple[int, ...]]  # a resumed run's inputs, and its split's checksum


@dataclass(frozen=True)
class Inputs:
    """How ``X`` becomes the model's input. The names of the fields are stored."""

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
                f"{models.shape_text(self.shape)}."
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
    """What a classifier and a regressor share, in a run or loaded from a folder."""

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


class TrainingData:
    """The ``X`` and ``y`` of a call, on their way to a ``Task``.

    Call ``split``, ``prepare_model`` and ``task`` in that order. A frame is encoded in ``split``,
    since the encoding is learnt from the training rows.
    """

    def __init__(
        self, model: nn.Module | None, X: Any, y: Any, columns: Any, past: Past, *, numbers: bool
    ) -> None:
        models.check_model(model)
        X, y = as_pandas(X), as_pandas(y)
        self._target = target_in(X, y)
        if self._target is not None:
            X, y = take_target("X", X, self._target, numbers=numbers)
        self.y, self.remembered = y, names_in(model)
        self._frame = X if isinstance(X, pd.DataFrame) else None
        self._model, self._chosen = model, kinds_in(columns)  # the kinds that the user chose
        self._stored, self._stored_split = past
        # The columns of X that equal the target.
        self._copies = [name for name in copies_in(X, y) if name not in self._chosen]
        self._encoding: Encoding | None = None
        self._means: tuple[float, ...] = ()
        self._obstacle = ""  # why X cannot go to the model as it is
        try:
            table = number_table("X", as_before(X, self.remembered.columns))
            table.check_finite()
        except ValueError as error:
            if not isinstance(X, pd.DataFrame | pd.Series) or X.empty:
                raise
            self._frame, self._obstacle = pd.DataFrame(X), str(error)
            table = Table("X", np.empty((len(X), 0)), rows_of(X))
        if self._chosen and self._frame is None:
            raise TypeError(f"columns= needs a frame, and X is a {type(X).__name__}. Give one.")
        if table.values.ndim == 1:
            table = replace(table, values=table.values[:, None])
        self.table = table

    def split(self, groups: Array, valid: Any, recipe: Recipe) -> None:
        """Hold out a share of each group for validation, and encode a frame."""
        self._valid, self._share = valid, share_of(valid)
        earlier = (self._stored or self.remembered).seed or 0
        self._seed = earlier if recipe.seed is None else int(recipe.seed)
        frame, model = self._frame, self._model
        X = self.table.values if frame is None else frame
        self._hashes, held = row_hashes(X), self._validation_mask(X, groups)
        if model is not None and model in ROWS and not self._stored_split:
            held = without_trained_rows(held, self._hashes, ROWS[model])
        self.train = train = ~held
        if frame is not None:
            self._encoding = self._earlier_encoding(frame) or self._new_encoding(frame, train)
            if self._encoding:
                self.table = self._encoding.table("X", frame)
            elif model is None or self.remembered.columns:
                self._means = tuple(Scale.of(self.table.values[train]).mean.tolist())
        if model is not None and not self._encoding:
            self._refuse_copies()

    def _refuse_copies(self) -> None:
        """Raise if X holds the target. Leaving it out would not fit a model of the user's own."""
        if 0 < len(self._copies) < self.table.values.shape[1] and len(self.train) >= FEW:
            raise ValueError(
                f"X has the target in its column {listed(self._copies)}, so the model would only "
                "copy it. Drop that column, and give the model that many inputs fewer."
            )

    def _validation_mask(self, X: Array | pd.DataFrame, groups: Array) -> Array:
        """Which rows are held out. A resumed run keeps its split, if that can be made again."""
        if not self._share:
            return np.zeros(len(groups), bool)
        kinds = self._chosen | dict.fromkeys(self._copies, "drop")
        if split := self._stored_split:
            if split[0] != len(groups):
                raise FolderError(
                    f"The run in the folder split {split[0]:,} rows, and X has {len(groups):,}, so "
                    "validation would hold rows that were trained on. Give the same rows, or pass "
                    'if_exists="new".'
                )
            for originals in (None, first_equal_rows(X, kinds)):  # as earlier versions split them
                held = held_out(groups, self._share, self._seed, originals)
                if split_checksum(held) == split:
                    return held
        return held_out(groups, self._share, self._seed, first_equal_rows(without_ids(X), kinds))

    def prepare_model(
        self, recipe: Recipe, outputs: int, targets: Array | None = None
    ) -> tuple[nn.Module, Inputs, tuple[int, ...]]:
        """The model, how ``X`` is read for it, and the shape of its output for one row.

        If the call has no model, a small one is built, which scales its output like ``targets``.
        """
        values = self.table.values
        with recipe.seeded():  # lazy layers get their weights in the first forward pass
            if self._model is None:
                scaled = self._encoding is not None
                scales = [Scale.unit(values.shape[1]) if scaled else Scale.of(values[self.train])]
                if targets is not None:
                    scales.append(Scale.of(targets[self.train]))
                self._model = models.small_network(values.shape[1:], outputs, *scales)
                self._model.to(recipe.dtype_for(*scales))
            return self._model, *self._try_model(self._model)

    def _try_model(self, model: nn.Module) -> tuple[Inputs, tuple[int, ...]]:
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
                + (f"They are encoded because {self._obstacle}" if self._obstacle else "")
            ) from error
        shape = table.values.shape[1:]
        inputs = Inputs(
            table.columns, shape, dtype, self._encoding, self._target, self._means, self._seed
        )
        return inputs, output

    def task(
        self, kind: type[T], coding: Any, targets: Tensor, schema: DataSchema, **more: Any
    ) -> Task[T]:
        """``kind`` is the class of the run, and ``more`` are further fields of the task."""
        features, held, encoding = self._features, ~self.train, self._encoding
        validation = (features[held], targets[held]) if self._share else None
        if self._share is None:
            validation = coding.pair("valid", self._valid)
        rows = np.flatnonzero(self.train).tolist()
        schema = replace(
            schema,
            features=names_of(self.table.columns),
            split=split_checksum(held),
            rows=rows,
            row_text=None if self._frame is None else partial(_row_text, self._frame, rows),
        )
        model, trained = more["model"], self._hashes[self.train]
        if model in ROWS:
            trained = np.union1d(ROWS[model][0], trained)
        ROWS[model] = trained, self._hashes[held]
        return Task(
            train=(features[self.train], targets[self.train]),
            valid=validation,
            schema=replace(schema, input_units=encoding.in_units) if encoding else schema,
            coding=coding,
            report=repr(encoding.readings) if encoding else "",
            make_run=partial(kind, coding, validation),
            **more,
        )

    def _earlier_encoding(self, frame: pd.DataFrame) -> Encoding | None:
        """The encoding of an earlier call or a resumed run, if it fits: inputs must not move."""
        earlier = self.remembered.encoding
        stored = self._stored.encoding if self._stored else None
        if stored and list(stored.readings) == list(frame.columns):
            earlier = stored
        if earlier is None or (self._chosen and self._chosen != dict(earlier.chosen)):
            return None
        if not set(earlier.used) <= set(frame.columns):
            return None
        new = [name for name in frame.columns if name not in earlier.readings]
        unused = (Column(name, "left out: the model was built without it") for name in new)
        return replace(earlier, columns=(*earlier.columns, *unused))

    def _new_encoding(self, frame: pd.DataFrame, train: Array) -> Encoding | None:
        """A new encoding, or None if the frame can go to the model as it is."""
        leaks = self._model is None and 0 < len(self._copies) < frame.shape[1]
        if self._obstacle or self._chosen or leaks:
            return Encoding.learn(frame, train, self._chosen, self._copies)
        if self._model is not None or self._target is None or not frame.columns.is_unique:
            return None
        # The target was named, so X is a whole table, which may hold identifiers or codes.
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
