"""What these lessons tell a student to expect comes true. The benchmark checks all of them."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("number", ["3", "10", "11"])
def test_a_lesson_keeps_its_promises(number):
    command = [sys.executable, "-m", "benchmarks.lesson_promises", number]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
