"""From the user's ``X`` to the model's input, in the same way for training and for predicting."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from .models import dtype_of
from .tables import Table, in_order, number_table


def input_table(X: Any) -> Table:
    table = number_table("X", X)
    table.check_finite()
    return table if table.values.ndim > 1 else replace(table, values=table.values[:, None])


@dataclass(frozen=True)
class Inputs:
    columns: tuple[Hashable, ...] | None
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype

    @classmethod
    def of(cls, table: Table, model: nn.Module) -> "Inputs":
        embeds = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())
        tokens = embeds and table.values.dtype.kind in "iu"
        return cls(table.columns, table.values.shape[1:], torch.long if tokens else dtype_of(model))

    def table(self, name: str, X: Any) -> Table:
        if isinstance(X, pd.Series) and self.columns and set(self.columns) <= set(X.index):
            X = X.to_frame().T  # one row of a frame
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
        table.check_finite()
        return table

    def tensor(self, name: str, X: Any) -> Tensor:
        return self.table(name, X).tensor(self.dtype)


def answer(values: Any, asked: Any) -> Any:
    """A tensor for a tensor, on its device, and otherwise a NumPy array."""
    if isinstance(asked, Tensor) and (isinstance(values, Tensor) or values.dtype.kind in "biuf"):
        return torch.as_tensor(values, device=asked.device)
    return values.numpy() if isinstance(values, Tensor) else values
