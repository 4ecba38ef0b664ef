"""What must not grow with a run: a frame's cost and a point's memory. Also the time to import."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

from harness.made_up import add_points, blank_record
from harness.page import Page

from .pairing import report, spread

SERIES = ("train/loss", "train/accuracy", "lr")
STEPS_A_FRAME = 80
IMPORT = """
import time, torch
began = time.perf_counter()
import trainwidget
imported = time.perf_counter()
trainwidget.Trainer
print(1000 * (imported - began), 1000 * (time.perf_counter() - imported))
"""


def _frames(steps: int, count: int = 400) -> tuple[float, float]:
    """The mean seconds and bytes of a frame, for a run that has come this far."""
    record, random = blank_record(), np.random.default_rng(0)
    for name in SERIES:
        add_points(record, name, random.random(steps))
    page, seconds, sizes = Page(record), [], []
    page.chart._send = lambda message, buffers=None: sizes.append(
        len(str(message)) + sum(map(len, buffers or []))
    )
    for _ in range(count + 1):
        for name in SERIES:
            add_points(record, name, random.random(STEPS_A_FRAME))
        began = time.perf_counter()
        page.say(type="ask", poll=True, credit=1)
        seconds.append(time.perf_counter() - began)
    page.dashboard.close()
    # The first frame indexes the whole history. A live view has done that along the way.
    return statistics.mean(seconds[1:]), statistics.mean(sizes[1:])


def _bytes_a_point() -> float:
    """The most at any length, with a dashboard's index of the points."""
    page, worst, chunk = Page(record := blank_record()), 0.0, np.zeros(10_000)
    page.chart._send = lambda message, buffers=None: None
    tracemalloc.start()
    for count in range(1, 301):
        add_points(record, "train/loss", chunk)
        page.say(type="ask", poll=True, credit=1)
        if count >= 10:
            worst = max(worst, tracemalloc.get_traced_memory()[0] / (count * len(chunk)))
    tracemalloc.stop()
    return worst


def _import_times() -> list[list[float]]:
    """From bytecode, as after an install. The first run writes it."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT]
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(6)]
    return [list(map(float, column)) for column in zip(*runs[1:], strict=True)]


def main() -> None:
    pairs = [(_frames(10_000, 100), _frames(10_000_000, 100)) for _ in range(5)]
    imports, first_uses = _import_times()
    figures = {
        "A frame's kernel time at 10,000 steps": spread([1000 * s[0] for s, _ in pairs], " ms"),
        "  its time at 10 million steps, against that": spread(
            [big[0] / s[0] for s, big in pairs], "×"
        ),
        "A frame's bytes at 10,000 steps": spread([s[1] for s, _ in pairs], "", 0),
        "  its bytes at 10 million steps, against that": spread(
            [big[1] / s[1] for s, big in pairs], "×"
        ),
        "History memory, from 100,000 to 3 million points": f"{_bytes_a_point():.1f} bytes a point",
        "import trainwidget, after torch": spread(imports, " ms", 0),
        "  and the first use of tw.Trainer": spread(first_uses, " ms", 0),
    }
    report("Sizes", figures)


if __name__ == "__main__":
    main()
