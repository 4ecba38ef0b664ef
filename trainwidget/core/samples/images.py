"""From images, in the forms in which people hold them, to one PNG."""

import io
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .. import checks

MOST_IMAGES = 64
LONGEST_SIDE = 1024
_GAP = 2
_CHANNELS = (1, 3, 4)
_FORMS = (
    "Give a tensor or an array as (height, width), with 1, 3 or 4 channels first or last, or a "
    "batch of those; a PIL image; a matplotlib figure; or a list of these."
)

Pixels = NDArray[Any]


def png_of(images: Any, value_range: Any = None) -> bytes:
    """One PNG of the images. Several are laid out in a grid, and share one range of values."""
    arrays = list(islice(_arrays(images), MOST_IMAGES))
    if not arrays or not all(each.size for each in arrays):
        raise ValueError(f"images is empty. {_FORMS}")
    given = None if value_range is None else _checked(value_range)
    span = given or _span([each for each in arrays if each.dtype != np.uint8])
    tiles = [
        _image(each if each.dtype == np.uint8 and not given else _bytes(each, *span))
        for each in arrays
    ]
    file = io.BytesIO()
    _grid(tiles).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _arrays(images: Any) -> Iterator[Pixels]:
    """Each image as (height, width, channels)."""
    if isinstance(images, list | tuple):
        for each in images:
            yield from _arrays(each)
    elif hasattr(images, "savefig"):
        images.savefig(file := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
        yield from _arrays(Image.open(file).convert("RGB"))
    elif isinstance(images, Image.Image):
        plain = images.mode in ("L", "RGB", "RGBA", "F") or images.mode.startswith("I")
        yield np.atleast_3d(np.asarray(images if plain else images.convert("RGBA")))
    elif hasattr(images, "detach"):  # a tensor, whose type this package does not know
        tensor = (images[:MOST_IMAGES] if images.ndim == 4 else images).detach().cpu()
        yield from _split((tensor.float() if tensor.is_floating_point() else tensor).numpy())
    elif hasattr(images, "__array__"):
        yield from _split(np.asarray(images))
    else:
        raise TypeError(f"images holds a {type(images).__name__}. {_FORMS}")


def _split(array: Pixels) -> Pixels:
    shape = array.shape
    if array.dtype.kind not in "biuf":
        raise TypeError(f"images holds values of type {array.dtype}. {_FORMS}")
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim == 3:
        # Four planes of floats are four grey images far more often than one with transparency.
        if shape[0] in (1, 3) or (shape[0] == 4 and array.dtype == np.uint8 and shape[2] > 4):
            return np.moveaxis(array, 0, -1)[None]
        return array[None] if shape[2] in _CHANNELS else array[..., None]
    if array.ndim == 4 and shape[1] in _CHANNELS:
        return np.moveaxis(array, 1, -1)
    if array.ndim == 4 and shape[3] in _CHANNELS:
        return array
    raise ValueError(f"images has the shape {shape}. {_FORMS}")


def _checked(value_range: Any) -> tuple[float, float]:
    ends = [checks.finite("value_range", each) for each in checks.several(value_range)]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"value_range={value_range!r} is no range. Give one such as (-1, 1).")
    return ends[0], ends[1]


def _span(arrays: list[Pixels]) -> tuple[float, float]:
    """The first of 0 to 1, -1 to 1 and 0 to 255 that suits the values, or else their range."""
    finite = [kept for each in arrays if (kept := each[np.isfinite(each)]).size]
    low = min((float(each.min()) for each in finite), default=0.0)
    high = max((float(each.max()) for each in finite), default=0.0)
    if low >= -1 and high <= 1:
        return (0 if low >= 0 else -1), 1
    if low >= 0 and 32 < high <= 255:  # labels and counts stay lower, and would look black
        return 0, 255
    return low, high if high > low else low + 1


def _bytes(array: Pixels, low: float, high: float) -> Pixels:
    shares = (array.astype(np.float64).clip(low, high) - low) / (high - low)
    scaled: Pixels = (255 * np.nan_to_num(shares)).round().astype(np.uint8)
    return scaled


def _image(array: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(array[..., 0] if array.shape[2] == 1 else array))


def _grid(tiles: list[Image.Image]) -> Image.Image:
    """A grid twice as wide as high, as a card is, with a full last row if that is possible."""
    width, height = max(each.width for each in tiles), max(each.height for each in tiles)
    count = len(tiles)
    rows = max(min(int(math.sqrt(count * width / height / 2) + 0.5), count), 1)
    rows = next((each for each in (rows, rows - 1) if each > 1 and count % each == 0), rows)
    columns = math.ceil(count / rows)
    rows, gap = math.ceil(count / columns), 1 if max(width, height) < 20 else _GAP
    size = columns * (width + gap) - gap, rows * (height + gap) - gap
    grid = Image.new(max((each.mode for each in tiles), key=len), size, "gray")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % columns * (width + gap), index // columns * (height + gap)))
    grid.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BOX)
    return grid
