"""A sample as the card shows it: a picture, a series or a text, as JSON-ready data."""

import base64
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...core.samples.images import png_of
from ...data.indexed import IndexedSet
from ...data.schema import DataSchema
from ...torchutil.tensors import tensors_in

_MAX_CHARACTERS = 300
_MAX_PIXELS = 96
_MAX_POINTS = 200
_FEW_VALUES = 12  # these are written out


def previews(data: IndexedSet, rows: list[int], schema: DataSchema, tokenizer: Any) -> list[Any]:
    side = _side_of(max(tensors_in(data.batch(rows)), key=Tensor.numel)) if rows else 0
    return [_preview(data, row, schema, tokenizer, side) for row in rows]


def _side_of(inputs: Tensor) -> int:
    """The side of the inputs if they are flattened square pictures, and otherwise 0.

    In a picture, a value is more like the one below it than like one half a row along.
    """
    side = math.isqrt(inputs.shape[-1])
    if inputs.ndim != 2 or side < 8 or side**2 != inputs.shape[1] or not inputs.is_floating_point():
        return 0
    below, along = ((inputs[:, n:] - inputs[:, :-n]).abs().mean() for n in (side, side // 2))
    return side if below < 0.8 * along else 0


def _preview(data: IndexedSet, row: int, schema: DataSchema, tokenizer: Any, side: int) -> Any:
    if schema.row_text:
        return {"text": schema.row_text(row)[:_MAX_CHARACTERS]}
    if text := _text_in(data.raw(row)):
        return {"text": text[:_MAX_CHARACTERS]}
    batch = data.batch([row])
    tokenizer = tokenizer or getattr(data.collate, "tokenizer", None)
    if isinstance(batch, Mapping) and "input_ids" in batch and hasattr(tokenizer, "decode"):
        text = tokenizer.decode(batch["input_ids"][0].tolist(), skip_special_tokens=True)
        return {"text": text[:_MAX_CHARACTERS]}
    sample = schema.input_units(max(tensors_in(batch), key=Tensor.numel).cpu())[0]
    sample = sample.reshape(side, side) if side else sample
    if sample.ndim == 3 or (sample.ndim == 2 and min(sample.shape) > _FEW_VALUES / 2):
        return {"png": base64.b64encode(png_of(_pixels(sample))).decode()}
    if sample.numel() <= _FEW_VALUES or not sample.is_floating_point():
        values = sample.reshape(-1)[:_MAX_POINTS].tolist()
        words = (f"{x:.4g}" if isinstance(x, float) else str(x) for x in values)
        return {"text": ", ".join(words)[:_MAX_CHARACTERS]}
    series = sample.reshape(-1, sample.shape[-1])
    series = (series.T if len(series) > series.shape[1] else series)[0]  # time is the longer side
    return {"series": series[:: len(series) // _MAX_POINTS + 1].nan_to_num(0, 0, 0).tolist()}


def _text_in(sample: Any) -> str:
    parts = sample.values() if isinstance(sample, Mapping) else sample
    parts = parts if isinstance(sample, Mapping | tuple | list) else [sample]
    return max((each for each in parts if isinstance(each, str)), key=len, default="")


def _pixels(sample: Tensor) -> Tensor:
    pixels = sample.float().reshape((1, *sample.shape)[-3:])
    if pixels.shape[2] in (1, 3, 4) and len(pixels) > 4:
        pixels = pixels.movedim(2, 0)
    pixels = pixels[:3] if len(pixels) in (3, 4) else pixels.mean(0, keepdim=True)
    if (shrink := max(pixels.shape[1:]) / _MAX_PIXELS) > 1:
        size = [max(round(side / shrink), 1) for side in pixels.shape[1:]]
        pixels = nn.functional.interpolate(pixels[None], size, mode="area")[0]
    return pixels.movedim(0, 2)
