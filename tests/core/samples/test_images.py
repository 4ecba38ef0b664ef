"""Images come in every usual layout and range."""

import io

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from trainwidget.core.samples.images import png_of

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
CHW = torch.from_numpy(RGB).movedim(2, 0)


def pixels(images, **options):
    return np.asarray(Image.open(io.BytesIO(png_of(images, **options))))


SAME = {
    "array": RGB,
    "channels first": CHW,
    "0 to 1": CHW / 255,
    "-1 to 1": CHW / 127.5 - 1,
    "0 to 255": CHW.double(),
    "longs": CHW.long(),
    "standardised": (CHW - 120.0) / 50,
    "with a gradient": (CHW / 255).requires_grad_(),
    "a batch of one": CHW[None],
    "a batch with channels last": RGB[None],
    "PIL": Image.fromarray(RGB),
    "a list": [RGB],
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_pixels(form):
    np.testing.assert_array_equal(pixels(SAME[form]), RGB)


@pytest.mark.parametrize("shape", [(8, 1, 20, 30), (8, 20, 30), (8, 20, 30, 1)])
def test_a_batch_is_a_grid_in_reading_order_with_one_range(shape):
    levels = torch.linspace(-7, 7, 8)
    grid = pixels(levels.view(8, 1).expand(8, 600).reshape(shape).bfloat16())
    assert grid.shape == (2 * 22 - 2, 4 * 32 - 2)
    assert grid[::22, ::32].flatten().tolist() == [round(255 * i / 7) for i in range(8)]


def test_four_planes_are_four_images_unless_they_are_bytes():
    assert pixels(torch.rand(4, 20, 20)).ndim == 2
    assert pixels(torch.ones(4, 20, 20, dtype=torch.uint8)).shape == (20, 20, 4)


def test_a_given_range_masks_labels_and_values_that_are_not_finite():
    row = torch.tensor([[0.0, 1.0, float("nan"), float("inf")]])
    assert pixels(row).tolist() == [[0, 255, 0, 255]]
    assert pixels(row, value_range=(-1, 1)).tolist() == [[128, 255, 0, 255]]
    assert pixels(np.array([[True, False]])).tolist() == [[255, 0]]
    assert pixels(np.array([[0, 1, 5]])).tolist() == [[0, 51, 255]]


def test_figures_and_sizes_can_be_mixed_and_a_large_batch_is_bounded():
    assert pixels([Figure((2, 1), 100, facecolor="red"), RGB])[0, 0].tolist() == [255, 0, 0]
    assert max(pixels(torch.rand(100, 1, 128, 128)).shape) == 1024


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (torch.rand(784), r"shape \(784,\)"),
        (torch.rand(2, 16, 8, 8), "1, 3 or 4 channels"),
        (torch.rand(0, 1, 8, 8), "empty"),
        ([], "empty"),
        ("digits.png", "holds a str"),
        (np.array([["a"]]), "type"),
    ],
)
def test_what_is_no_image_is_refused(images, words):
    with pytest.raises((TypeError, ValueError), match=words):
        png_of(images)
