import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

SCENARIOS = Path(__file__).with_name("scenarios.py")


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    or torch.accelerator.is_available(),
    reason="needs a torch that takes a backend in Python, and no real accelerator",
)
def test_everything_runs_on_a_stand_in_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, SCENARIOS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
