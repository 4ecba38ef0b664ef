"""What run.system costs, in processor time. It is too little to see between two whole runs."""

import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

from benchmarks.cases import CASES, ours
from benchmarks.pairing import report
from trainwidget.data.passes import waited
from trainwidget.features import system
from trainwidget.storage import status


def counted(owner: object, name: str, seconds: list[float]) -> None:
    own = getattr(owner, name)

    def call(*arguments: object) -> None:
        began = time.thread_time()
        own(*arguments)
        seconds.append(time.thread_time() - began)

    setattr(owner, name, call)


def time_a_batch() -> None:
    began = time.perf_counter()
    waited.seconds += time.perf_counter() - began


def main(folder: Path) -> None:
    """It begins with as many rows as a night leaves, since each sample thins and writes them."""
    figures = ("time", "seconds", "steps_per_second", "data_wait", "cpu", "memory")
    night = tuple(dict.fromkeys(figures, 1 + i / 7) for i in range(240))
    status.read_system = lambda _: night
    ours(replace(CASES["MLP"], epochs=1), show=False)  # for the imports
    sampling, writing = list[float](), list[float]()
    counted(system.SystemMonitor, "publish", sampling)
    counted(status, "write_system", writing)
    began = time.perf_counter()
    ours(case := replace(CASES["MLP"], epochs=600), show=False, folder=folder)
    wall, steps = time.perf_counter() - began, 45 * case.epochs
    a_batch = min(timeit.repeat(time_a_batch, number=10**4, repeat=9)) / 10**4
    costs = {"sampling": sum(sampling), "writing": sum(writing), "batches": a_batch * steps}
    costs["in all"] = sum(costs.values())
    title = f"Share of a run with steps of {1000 * wall / steps:.2f} ms"
    report(title, {name: f"{cost / wall:.2%}" for name, cost in costs.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        main(Path(root))
