"""The saved picture has each view and the latest samples under its chart."""

import io

import numpy as np
import torch
from matplotlib.text import Text
from PIL import Image
from torch import nn

import trainwidget as tw
from trainwidget import figures
from trainwidget.core.run import record_of
from trainwidget.figures.cards import cards

MATH = r"$\nothing$"


def test_every_kind_of_view_and_sample_is_in_the_picture_of_a_saved_run(tmp_path):
    X, model = torch.randn(40, 2), nn.Sequential(nn.Linear(2, 2))
    trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    named = (tw.views.Boundary, tw.views.Confusion, tw.views.Worst)
    views = [kind(classes=[MATH, "other"]) for kind in named] + [tw.views.Layers(), tw.views.Fit()]
    run = trainer.fit((X, (X[:, 0] > 0).long()), epochs=1, views=views, folder=tmp_path, show=False)
    run.log_text(MATH, f"once {MATH}")
    run.log_images("green", np.full((8, 8, 3), (0, 255, 0), np.uint8))
    record = record_of(tw.open_run(tmp_path, show=False))
    texts = [each.get_text() for each in cards(record, 10).findobj(Text)]
    titles = [each.title for each in record.views] + [MATH, "green"]
    assert {f"{title} · step 2" for title in titles} | {f"once {MATH}", MATH} <= set(texts)
    pixels = np.asarray(Image.open(io.BytesIO(figures.picture(record))).convert("RGB"))
    assert (abs(pixels - np.array([0, 255, 0])).sum(2) < 30).sum() > 10_000
