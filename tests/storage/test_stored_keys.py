"""Many stored keys are the names of attributes. Renaming one must not change what is written."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import blobs, loader, trainer

VERSION_1 = Path(__file__).with_name("version-1")
READERS = {
    "status.json": lambda file: json.loads(file.read_text()),
    "log.jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
    "latest.pt": lambda file: torch.load(file, weights_only=True),
    "best.pt": lambda file: torch.load(file, weights_only=True),
}


def key_paths(nest, path=""):
    if isinstance(nest, dict):
        for key, value in nest.items():
            yield f"{path}/{key}"
            yield from key_paths(value, f"{path}/{key}")
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from key_paths(item, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run like the one in version-1."""
    folder = tmp_path_factory.mktemp("keys") / "run"
    run = trainer().start(loader(), blobs(), epochs=2, paused=True, show=False, folder=folder)
    run.advance(4), run.set_lr(1.0), run.advance(2), run.undo()
    run.set_lr(3e-3), run.advance(6), run.stop()
    return folder


@pytest.mark.parametrize("name", READERS)
def test_every_key_of_version_1_is_still_written(name, folder):
    then, now = (set(key_paths(READERS[name](each / name))) for each in (VERSION_1, folder))
    assert len(then) > 10
    assert [key for key in then - now if "/param_groups/" not in key] == []  # those are torch's
