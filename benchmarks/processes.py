"""Runs in processes of their own: beside a busy cell, on two ranks, and steered from outside."""

import subprocess
import sys
import time

from torch import nn

import trainwidget as tw

from . import cases, ranks
from .folder import latencies
from .pairing import report, spread


def _start(case: cases.Case, **options) -> tw.Run:
    trainer = tw.Trainer(*case.start(), nn.CrossEntropyLoss())
    run = trainer.start(cases.digits()[0], epochs=10**6, paused=True, show=False, **options)
    run.advance(30)
    return run


def _speed(run: tw.Run, *, busy: bool = False, seconds: float = 2.0) -> float:
    """Steps a second, by the run's own clock."""
    step, spent = run.progress.step, run.times.total
    run.resume()
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        if not busy:
            time.sleep(0.05)
    run.pause()
    return (run.progress.step - step) / (run.times.total - spent)


def _beside_a_busy_cell(**options) -> str:
    run = _start(cases.CASES["MLP"], **options)
    shares = [100 * _speed(run, busy=True) / _speed(run) for _ in range(7)]
    run.stop()
    return spread(shares, "%", 1)


def main() -> None:
    figures = {
        "Speed kept beside a busy cell, in a thread": _beside_a_busy_cell(),
        "  with processes=1": _beside_a_busy_cell(processes=1),
    }
    case = ranks.CASES["compute-bound CNN"]
    one, two = _start(case, processes=1, batch_size=96), _start(case, processes=2, batch_size=48)
    figures["Two ranks' speed-up, at the same total batch"] = spread(
        [_speed(two) / _speed(one) for _ in range(7)], "×"
    )
    two.resume()
    figures |= {f"{name} on two ranks": each for name, each in latencies(two).items()}
    for run in (one, two):
        run.stop()
    report("Processes", figures)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", "-m", ranks.__name__], check=True)


if __name__ == "__main__":
    main()
