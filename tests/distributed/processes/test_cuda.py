"""They need one GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trainwidget as tw
from tests.support import assert_same_weights, blobs, loader, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ROOT = Path(__file__).parents[3]


def steered(**options):
    own = trainer(device="cuda", clip_norm=1.0)
    phases = [tw.Phase("head", epochs=2, trainable=[own.model[4]]), tw.Phase("all", epochs=2)]
    replay = [tw.at(3).set_lr(0.05)]
    return own.fit(loader(), blobs(30), phases=phases, replay=replay, show=False, **options).model


def on_cpu(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


def test_a_process_started_after_cuda_was_used_gives_the_threads_weights():
    assert_same_weights(on_cpu(steered()), on_cpu(steered(processes=1)))


def test_a_resume_on_cuda_is_exact(tmp_path):
    def fit(**options):
        return trainer(device="cuda").fit(loader(), epochs=3, show=False, **options).model

    fit(folder=tmp_path / "run", replay=[tw.at(9).stop()])
    assert_same_weights(fit(folder=tmp_path / "run", if_exists="resume"), fit())


def test_more_processes_than_gpus_are_refused():
    with pytest.raises(ValueError, match="needs a GPU for each"):
        steered(processes=torch.cuda.device_count() + 1)


RANK = """
import sys, torch
from tests.distributed.processes.test_cuda import on_cpu, steered
if sys.argv[2] == "gloo":  # NCCL allows one rank on a GPU
    torch.distributed.init_process_group("gloo")
    __import__("os").environ["LOCAL_RANK"] = "0"
torch.save(on_cpu(steered(folder=sys.argv[1])), f"{sys.argv[1]}-{torch.distributed.get_rank()}")
"""


def under_torchrun(folder, ranks, backend):
    (script := folder / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    path = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run(
        [*torchrun, *options, script, folder / "run", backend],
        env={**os.environ, "PYTHONPATH": path},
        check=True,
        start_new_session=True,
    )
    return [torch.load(folder / f"run-{rank}") for rank in range(ranks)]


def test_one_rank_on_nccl_gives_the_threads_weights(tmp_path):
    (weights,) = under_torchrun(tmp_path, 1, "nccl")
    torch.testing.assert_close(weights, on_cpu(steered()))


def test_two_ranks_that_share_a_gpu_stay_together(tmp_path):
    assert_same_weights(*under_torchrun(tmp_path, 2, "gloo"))


GATHER = """
import torch
from trainwidget.loop.ranks.peers import Peers
gathered = Peers(torch.device("cpu")).gather({"recorder": [{"tp": torch.ones(3, device="cuda")}]})
assert [each["recorder"][0]["tp"].device.type for each in gathered] == ["cpu", "cpu"]
"""


def test_a_metrics_state_reaches_the_other_ranks_on_the_cpu(tmp_path):
    (script := tmp_path / "rank.py").write_text(GATHER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", script],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        check=True,
        start_new_session=True,
    )
