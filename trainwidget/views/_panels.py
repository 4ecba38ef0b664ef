"""Small plots as data: lines, dots and images."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._reading import numbers, packed

MOST_POINTS = 400
MOST_PIXELS = 96

Panel = dict[str, Any]


def trace(x: Tensor, y: Tensor, *, color: int | None, name: str = "", style: str = "line") -> Panel:
    """``color`` counts along the charts' colours, and None is grey. Styles: line, dashed, dots."""
    stride = math.ceil(len(x) / MOST_POINTS) or 1
    kept = torch.arange(len(x) - 1, -1, -stride).flip(0)
    points = {"x": numbers(x[kept]), "y": numbers(y[kept])}
    return {**points, "color": color, "name": name, "style": style}


def image(pixels: Tensor) -> Panel:
    """From (channels, height, width), with its own darkest and lightest value at the ends."""
    pixels = pixels.float().nan_to_num(0, 0, 0)
    if (shrink := max(pixels.shape[1:]) / MOST_PIXELS) > 1:
        size = [max(round(side / shrink), 1) for side in pixels.shape[1:]]
        pixels = nn.functional.interpolate(pixels[None], size, mode="area")[0]
    colors = pixels[:3] if len(pixels) in (3, 4) else pixels.mean(0, keepdim=True)
    colors = colors - colors.min()
    colors = (255 * colors / colors.max().clamp(min=1e-12)).round().expand(3, -1, -1)
    rgba = torch.cat([colors, torch.full_like(colors[:1], 255)]).movedim(0, -1)
    return {"width": rgba.shape[1], "height": rgba.shape[0], "rgba": packed(rgba, "u1")}
