"""Opening 100 saved runs of 100,000 steps in a comparison, grouping them, and their page."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import trainwidget as tw
from benchmarks.pairing import report
from harness.made_up import NotingLink, add_points
from trainwidget import storage
from trainwidget.core import history
from trainwidget.core.display import AXES
from trainwidget.core.record import Record
from trainwidget.core.run import record_of
from trainwidget.ui.comparison import frame_of

STEPS, EPOCH, GROUPS = 100_000, 1000, 5


def write_run(folder: Path, group: int) -> None:
    """Through the real writer, with a line of the log for each epoch."""
    record, random = Record(), np.random.default_rng(0)
    record.config = {"width": group}
    writer = storage.Writer(storage.claim(folder), record, NotingLink())
    writer.start()
    for end in range(EPOCH, STEPS + 1, EPOCH):
        add_points(record, "train/loss", random.lognormal(-end / STEPS, 0.2, EPOCH).astype("f4"))
        add_points(record, "lr", 1e-3 * (1 - np.arange(end - EPOCH, end) / STEPS))
        history.extend(record.history, "valid/loss", [end], [random.random()])
        history.extend(record.history, history.SECONDS, [end], [end / 100])
        row = {"epoch": end // EPOCH, "phase": "train", "step": end, "steps": EPOCH, "seconds": 10}
        history.add_epoch(record.history, row)
        writer.mark()
    writer.end("finished")


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def opening(root: Path, count: int) -> None:
    first = root / "runs" / "0"
    for number in range(count):
        if number < GROUPS:
            write_run(first.with_name(str(number)), number)
        else:
            shutil.copytree(first.with_name(str(number % GROUPS)), first.with_name(str(number)))
    files = sorted(first.parent.glob("*/*.json*"))

    def load() -> None:
        for file in files:
            file.read_bytes()

    def parse() -> None:
        for file in files:
            for line in file.read_bytes().splitlines():
                json.loads(line)

    def show(*by: str, x: str = "step") -> None:
        runs = tw.compare(first.parent, group_by=by, show=False).runs
        frame_of({name: record_of(run) for name, run in runs.items()}, {}, group_by=by, axes=[x])

    tw.compare(first, show=False).to_html(root / "page.html")  # the imports are not measured
    loaded, parsed, shown = map(seconds, (load, parse, show))
    grouped = {x: seconds(partial(show, "width", x=x)) for x in AXES}
    tw.compare(first.parent, show=False).to_html(root / "page.html")
    report(
        f"{count} saved runs of {STEPS:,} steps, in CPU time",
        {
            "their files": f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB",
            "tw.compare, up to its first frame": f"{shown:.2f} s",
            "reading the files with json.loads": f"{parsed:.2f} s, so {shown / parsed:.2f} times",
            "loading their bytes alone": f"{loaded:.2f} s, so {shown / loaded:.0f} times",
            **{
                f"in {GROUPS} groups, by {x}": f"{took:.2f} s, {took / shown:.2f} times tw.compare"
                for x, took in grouped.items()
            },
            "to_html": f"{(root / 'page.html').stat().st_size / 1e6:.2f} MB",
        },
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        opening(Path(root), int(sys.argv[1]) if sys.argv[1:] else 100)
