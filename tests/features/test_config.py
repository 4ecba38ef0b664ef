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
    first.advance(3), first.set_lr(0.005), first.stop()
    again = trainer().fit(loader(), if_exists="resume", config={"node": "b"}, **options)
    assert again.config == first.config | {"node": "b"}


def test_a_resume_names_the_values_that_differ_and_stores_none_of_them(tmp_path):
    options = {"epochs": 1, "show": False, "folder": tmp_path, "if_exists": "resume"}

    def config(width, depth):
        same = {"thing": object(), "nan": float("nan"), "sizes": (1, 2)}
        return {"width": width, "net": {"depth": depth}, "hub_token": f"S3CR3T{width}"} | same

    kept = config(8, 2)  # so that the next object has another address
    trainer().fit(loader(), config=kept, **options)
    trainer().fit(loader(), config=config(8, 2), **options)
    with pytest.warns(RuntimeWarning, match=r": width was 8 and is 64; net.depth was 2 and is 3\."):
        run = trainer().fit(loader(), config=config(64, 3), **options)
    for each in (run, tw.open_run(tmp_path, show=False)):
        assert (each.config["width"], each.config["net"]) == (8, {"depth": 2})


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


@dataclass
class Hub:
    repo: str = "a/b"
    hub_token: str = "S3CR3T"


class Client:
    def __repr__(self):
        return "Client(user='ann', apiKey='S3CR3T too', headers={'Authorization': 'Basic S3CR3T'})"


SECRETS = {
    **dict.fromkeys(["token", "HF_TOKEN", "accessToken", "x-api-key", "DBPASSWORD"], "S3CR3T"),
    "aws": [{"secret_access_key": "S3CR3T", "region": "north"}],
    "credentials": {"id": "S3CR3T"},
    "hub": Hub(),
    "args": argparse.Namespace(wandb_key="S3CR3T"),
    "client": Client(),
    "text": repr(Hub()),
    "db": "postgresql://ann:S3CR3T@/S3CR3T@db.example/x",
    "git": Path("https://S3CR3T@git.example/x"),
    "signed": "https://files.example/x?v=1&X-Amz-Signature=S3CR3T&access_token=S3CR3T",
    "argv": ["train.py", "--hub-token", "S3CR3T", "--password=S3CR3T"],
    "command": "train.py --hub-token S3CR3T --lr 1",
    "unnamed": "hf_S3CR3T" + "a" * 28,
    **dict.fromkeys(["KAGGLE_KEY", "TOKEN_HF"], "S3CR3T" * 5),
    **dict.fromkeys(["db_pw", "creds"], "S3CR3T"),
    "schemes": [f"{each}://ann:S3CR3T@x" for each in ("postgresql+psycopg2", "s3", "neo4j+s")],
    "notify": "https://hooks.slack.com/services/T0/B0/S3CR3T",
    "header": "Authorization: Token S3CR3T",
    "variables": [{"name": "HF_TOKEN", "value": "S3CR3T"}],
    "pem": "-----BEGIN PRIVATE KEY-----\nS3CR3T\n-----END PRIVATE KEY-----",
    "issued": "github_pat_" + "S3CR3T" * 6,
    "long": "x" * 975 + " https://ann:S3CR3T" + "a" * 30 + "@db.example",
}
INNOCENT = {
    "max_tokens": 5,
    "pad_token_id": 0,
    "use_auth_token": True,
    "hub_token": None,
    **dict.fromkeys(["tokenizer", "eos_token", "label_key", "token_type", "secretary"], "a"),
    "special_tokens": ["token", "<s>", "</s>"],
    "url": "http://files.example:80/a@b?page=2",
    "words": "Tokenizer(pad_token='<pad>', max_tokens=5, hub_token=None)",
}


def test_secrets_are_masked_before_they_are_stored_or_shown(tmp_path):
    run = fit(config=SECRETS | INNOCENT, folder=tmp_path / "a")
    tw.compare(run, show=False).to_html(tmp_path / "runs.html")
    assert [name for name, value in run.config.items() if "S3CR3T" in str(value)] == []
    assert [f for f in tmp_path.rglob("*.*") if b"S3CR3T" in f.read_bytes()] == []
    assert INNOCENT.items() <= run.config.items()
    assert run.config["hub"] == {"repo": "a/b", "hub_token": "***"}
    assert run.config["db"] == "postgresql://***@db.example/x"
    assert run.config["command"] == "train.py --hub-token *** --lr 1"


def test_the_secret_that_an_error_quotes_is_not_stored(tmp_path):
    def loss(output, target):
        raise OSError("401 for " + SECRETS["db"])

    with pytest.raises(OSError, match="S3CR3T"):
        tw.train_regressor(None, [1.0, 2, 3], [2.0, 1, 0], loss=loss, folder=tmp_path, show=False)
    assert "401 for postgresql://***@" in str(tw.open_run(tmp_path, show=False).summary())
    assert "S3CR3T" not in (tmp_path / "status.json").read_text()


def test_the_secrets_that_an_earlier_release_stored_are_masked(tmp_path):
    fit(folder=tmp_path / "a", config={"hub_token": "x", "hub": "x"})
    file = tmp_path / "a" / "status.json"
    status = json.loads(file.read_text())
    status["run"]["config"] |= {"hub_token": "S3CR3T", "hub": repr(Hub())}
    file.write_text(json.dumps(status))
    assert "S3CR3T" not in str(tw.open_run(tmp_path / "a", show=False).config)
    assert "S3CR3T" not in tw.compare(tmp_path, show=False).to_frame().to_csv()
    fit(folder=tmp_path / "a", if_exists="resume", epochs=2)
    assert "S3CR3T" not in file.read_text()


@pytest.mark.slow
def test_the_token_in_training_arguments_is_masked(tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments(str(tmp_path), hub_token="S3CR3T")
    assert fit(config=arguments).config["hub_token"] == "***"
    assert "S3CR3T" not in str(fit(config={"args": arguments}).config)
