"""The healthy runs of the lessons, from the notebooks' own cells, and those of the recipes."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import trainwidget as tw
from trainwidget.core.control.control import Control

from .jobs import data

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
# The runs that each lesson holds up as good, by the variables that they are first given to.
LESSONS = {
    "01-quickstart": ["run"],
    "02-learning-rate": ["found", "scheduled"],
    "03-playground": ["run"],
    "05-transfer-learning": ["pretrained", "transfer"],
    "06-time-series": ["classifier", "forecaster"],
    "08-your-own-loop": ["run"],
    "09-gan": ["yours"],
}


def _quietly():
    stack = contextlib.ExitStack()
    stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
    stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    stack.enter_context(mock.patch.object(Control, "_delay", lambda _: 0))  # no speed limit
    return stack


def _of_lesson(lesson, names):
    cells, space = json.loads((NOTEBOOKS / f"{lesson}.ipynb").read_text())["cells"], {}
    code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for name in names:
        with _quietly():
            while name not in space:
                exec(next(code), space)
            space[name].wait()
        yield f"{lesson}: {name}", space[name]


def runs():
    import matplotlib
    from sklearn import datasets
    from statsmodels.datasets import sunspots

    matplotlib.use("agg")
    for lesson, names in LESSONS.items():
        yield from _of_lesson(lesson, names)
    for name in ("digits", "iris", "wine", "breast_cancer", "diabetes"):
        recipe = tw.train_regressor if name == "diabetes" else tw.train_classifier
        table = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield f"{recipe.__name__}: {name}", recipe(None, *table, seed=0, show=False)
    signals = tw.train_classifier(None, *data("mnist1d"), epochs=3, seed=0, show=False)
    yield "train_classifier: mnist1d", signals
    spots = sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
    yield (
        "train_forecaster: sunspots",
        tw.train_forecaster(None, spots, window=22, horizon=5, seed=0, show=False),
    )
