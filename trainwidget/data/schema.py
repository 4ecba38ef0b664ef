"""What a run's numbers stand for, for the views that draw them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


def _unchanged(values: Tensor) -> Tensor:
    return values


@dataclass(frozen=True, kw_only=True)
class DataSchema:
    """The one-call functions know this from the user's data. Empty is not known."""

    classes: tuple[str, ...] = ()  # the name of each class number
    features: tuple[str, ...] = ()  # of each input column or channel
    targets: tuple[str, ...] = ()  # of each output column or channel
    target_channels: tuple[int, ...] = ()  # the input channel that each forecast continues
    split: tuple[int, ...] = ()  # if rows were drawn for validation: of how many, and a checksum
    recipe: str = ""  # all that tw.load needs beside the weights, as JSON
    rows: Sequence[int] = ()  # where each training sample is in the user's data
    row_text: Callable[[int], str] | None = None  # a training sample, as the user wrote it
    # From a batch as the model has it to the user's units.
    input_units: Callable[[Tensor], Tensor] = _unchanged
    target_units: Callable[[Tensor], Tensor] = _unchanged  # for outputs too
