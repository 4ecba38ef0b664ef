"""The manual's overnight job, as its page has it."""

import re
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import trainwidget as tw
from tests.distributed.ranks.torchrun import ROOT, on_two_ranks
from tests.support import wait_until

PAGE = (ROOT / "docs/recipes/overnight.md").read_text(encoding="utf-8")
SCRIPT, NOTEBOOK = re.findall(r"^```py\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def test_a_notebook_undoes_a_ruin_and_the_job_goes_on_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NOTIFY_URL", raising=False)
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with ThreadPoolExecutor() as pool:
        started, space = pool.submit(on_two_ranks, script, cwd=tmp_path), {}
        wait_until(lambda: started.done() or (tmp_path / "runs/night/latest.pt").exists(), 120)
        assert not started.done(), started.result()[0]
        try:
            exec(NOTEBOOK, space)
        finally:
            space["job"].stop()
    assert started.result()[1] == 0, started.result()[0]

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    network.load_state_dict(load_file("digits.safetensors"))
    X, y = map(torch.tensor, load_digits(return_X_y=True))
    assert (network(X.float() / 16).argmax(1) == y).float().mean() > 0.7

    script.write_text(SCRIPT.replace("timedelta(hours=11)", "1"))
    stopped_at = space["job"].progress.step
    log, code = on_two_ranks(script, cwd=tmp_path)
    assert code == 0 and log.count("night stopped") == 1, log
    assert tw.open_run("runs/night", show=False).progress.step > stopped_at
