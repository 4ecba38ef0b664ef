import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.support import adam, blobs, loader, network, trainer


def fit(data=None, **options):
    return trainer().fit(data or loader(), **{"epochs": 1, "show": False, **options})


def test_a_run_records_its_start_beside_the_users_values():
    run = fit(blobs(), batch_size=20, seed=7, warmup=3, config={"width": 16}, name="wide")
    config = run.config
    assert run.name == "wide"
    assert config.pop("date")[:2] == "20" and config.pop("torch") == torch.__version__
    del config["python"], config["trainwidget"]
    counts = {"parameters": 227, "trainable": 227}
    assert (
        config
        == {"width": 16, "optimizer": "Adam", "lr": 0.01, "batch_size": 20, "seed": 7} | counts
    )


def test_a_loaders_batch_size_is_read_and_the_users_names_win():
    config = fit(config={"lr": "auto"}).config
    assert (config["batch_size"], config["seed"], config["lr"]) == (16, 0, "auto")


@dataclass
class Shape:
    width: int = 3


@pytest.mark.parametrize("given", [Shape(), argparse.Namespace(width=np.int64(3))])
def test_dataclasses_and_namespaces_are_configs(given):
    assert fit(config=given).config["width"] == 3


def test_any_value_becomes_plain_data_of_a_bounded_size(tmp_path):
    given = {"act": torch.relu, "at": Path("a"), 3: (1, torch.tensor(2)), "x": torch.ones(999, 999)}
    given["self"] = given
    config = fit(config=given, folder=tmp_path / "a").config
    assert (config["at"], config["3"]) == ("a", [1, 2]) and config["act"].endswith("relu")
    assert len(json.dumps(config)) < 20_000
    assert tw.open_run(tmp_path / "a", show=False).config == config


def test_a_resumed_run_keeps_its_first_config(tmp_path):
    options = {"epochs": 2, "show": False, "folder": tmp_path / "a"}
    first = trainer().start(loader(), paused=True, config={"width": 16}, **options)
    first.advance(3), first.set_lr(0.5), first.stop()
    again = trainer().fit(loader(), if_exists="resume", config={"node": "b"}, **options)
    assert again.config == first.config | {"node": "b"}


def test_a_watched_loop_has_a_config():
    optimizer = adam(network(), 0.02)
    with tw.watch(optimizer, config={"width": 16}, show=False) as run:
        for _ in run.batches(loader()):
            optimizer.step()
    expected = {"width": 16, "optimizer": "Adam", "lr": 0.02, "batch_size": 16, "parameters": 227}
    assert expected.items() <= run.config.items()


def test_a_config_without_names_is_refused():
    with pytest.raises(TypeError, match="Give a dict"):
        fit(config="wide")
