"""Each of these needs a process of its own, for its device or its setting."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

TESTS = Path(__file__).parents[1]
CONTRACT = [f"{TESTS}/contract/test_every_loop.py", "-k", "not Enumerated and not Steps"]
SETTINGS = ["fp16", "bf16", "compile", "fullgraph", "checkpointing", "reentrant", "fused"]
SETTINGS += ["channels_last", "4-bit", "8-bit"]

needs_stand_in = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    or torch.accelerator.is_available(),
    reason="needs a torch that takes a backend in Python, and no real accelerator",
)


def passes(*arguments, device="cpu", setting="plain"):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    own = {"TRAINWIDGET_TEST_DEVICE": device, "TRAINWIDGET_TEST_SETTING": setting}
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env=os.environ | own
    )
    assert done.returncode == 0, done.stdout + done.stderr


@needs_stand_in
def test_everything_runs_on_a_stand_in_accelerator():
    passes(TESTS / "devices/scenarios.py")


@needs_stand_in
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_contract_holds_on_a_device_with_noise():
    passes(*CONTRACT, device="standin", setting="noise")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_contract_holds_under(setting):
    passes(*CONTRACT, setting=setting)


@needs_stand_in
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_watching_costs_a_device_no_more_than_its_targets():
    passes(TESTS / "devices/targets.py", device="standin")
