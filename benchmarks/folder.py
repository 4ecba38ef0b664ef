"""What folder= costs, and how long a command takes through a folder from another process."""

import multiprocessing
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import trainwidget as tw
from benchmarks.cases import CASES, ours
from benchmarks.pairing import compare, report, report_ratios, spread, timed


def cost(root: Path, rounds: int = 7) -> None:
    for name, case in CASES.items():
        bare = partial(ours, case, show=False)
        kept = partial(bare, folder=root / name, if_exists="new")
        ratios = compare(timed(bare), {"folder=": timed(kept)}, rounds)
        report_ratios(f"{name}: time against the same run without a folder", ratios)


def latencies(run: tw.Run) -> dict[str, str]:
    commands = {"set_lr": lambda: run.set_lr(1e-3), "pause": run.pause, "resume": run.resume}
    times: dict[str, list[float]] = {name: [] for name in commands}
    for turn in range(40):
        for name, send in commands.items():
            time.sleep(0.02 + turn / 800)  # so as not to fall in step with the polling
            began = time.perf_counter()
            send()
            times[name].append(1000 * (time.perf_counter() - began))
    return {n: f"{spread(t, ' ms', 0)}, longest {max(t):.0f}" for n, t in times.items()}


def latency(folder: Path) -> None:
    train = partial(ours, replace(CASES["MLP"], epochs=10**5), show=False, folder=folder)
    job = multiprocessing.get_context("spawn").Process(target=train, daemon=True)
    job.start()
    while not (folder / "latest.pt").exists() and job.is_alive():
        time.sleep(0.1)
    run = tw.open_run(folder, show=False)
    figures = latencies(run)
    run.stop()
    job.join()
    report("A command through the folder, until its effect shows", figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        cost(Path(root))
        latency(Path(root) / "latency")
