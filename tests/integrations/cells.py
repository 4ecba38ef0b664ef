"""Code that runs as a notebook's cell would, watched or not, while another thread steers it."""

import contextlib
import shutil
import textwrap

import pytest

import trainwidget as tw
from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.integrations.loops import steered
from tests.support import Unwatched, adam, assert_same_weights, blobs, loader, network

SETUP = """
import copy, itertools, math, random
import numpy as np, torch, torch.nn.functional as F
from tqdm import tqdm
X, Y = blobs(96)
data, model = loader(96), network()
np.random.seed(0), random.seed(0)
optimizer, result = adam(model), []

def step_on(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss
"""


def cell(code, home, steer=None, space=None, **options):
    """Its variables, once it has run. Without options, it is unwatched."""
    space = {} if space is None else space
    space |= {"__name__": "__main__", "home": home, "runs": []}
    space |= {"blobs": blobs, "loader": loader, "network": network, "adam": adam}

    class watch:
        def __enter__(self):
            self.own = tw.watch(space["optimizer"], model=space["model"], show=False, **options)
            space["runs"].append(self.own.__enter__() if options else Unwatched())
            return space["runs"][-1]

        def __exit__(self, *error):
            return options and self.own.__exit__(*error)

    watch.__module__ = "contextlib"
    space["watch"] = watch
    home.mkdir(exist_ok=True)

    def hand(run):
        steer(run)
        with contextlib.suppress(tw.CommandError):
            run.resume()

    first = lambda: next(iter(tw.runs()), None)  # noqa: E731
    with steered(first, hand) if steer else contextlib.nullcontext():
        exec(SETUP + textwrap.dedent(code), space)
    return space


@pytest.fixture(autouse=True)
def can_be_reached(quiet_and_strict, monkeypatch):  # noqa: F811
    monkeypatch.setattr("trainwidget.core.host.Host.has_controls", lambda *_, **__: True)


def assert_same(one, other):
    assert_same_weights(one["model"], other["model"])
    assert one["result"] == other["result"]


def copy_as_killed(run, source, target):
    """What a kill would leave of that folder."""
    with run.hold():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("writer.*", "*.partial"))
