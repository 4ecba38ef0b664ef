"""Opening 100 saved runs of 100,000 steps in a comparison, and the size of its page."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import trainwidget as tw
from benchmarks.pairing import report
from harness.made_up import NotingLink, add_points
from trainwidget import storage
from trainwidget.core import history
from trainwidget.core.record import Record
from trainwidget.core.run import record_of
from trainwidget.ui.sharing.comparison import frame_of

STEPS, EPOCH = 100_000, 1000


def write_run(folder: Path) -> None:
    """Through the real writer, with a line of the log for each epoch."""
    record, random = Record(), np.random.default_rng(0)
    writer = storage.Writer(storage.claim(folder), record, NotingLink())
    writer.start()
    for end in range(EPOCH, STEPS + 1, EPOCH):
        add_points(record, "train/loss", random.lognormal(-end / STEPS, 0.2, EPOCH).astype("f4"))
        add_points(record, "lr", 1e-3 * (1 - np.arange(end - EPOCH, end) / STEPS))
        history.extend(record.history, "valid/loss", [end], [random.random()])
        writer.mark()
    writer.end("finished")


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def opening(root: Path, count: int) -> None:
    write_run(first := root / "runs" / "0")
    for number in range(1, count):
        shutil.copytree(first, first.with_name(str(number)))
    files = sorted(first.parent.glob("*/*.json*"))

    def load() -> None:
        for file in files:
            file.read_bytes()

    def parse() -> None:
        for file in files:
            for line in file.read_bytes().splitlines():
                json.loads(line)

    def show() -> None:
        runs = tw.compare(first.parent, show=False).runs
        frame_of({name: record_of(run) for name, run in runs.items()}, {})

    tw.compare(first, show=False).to_html(root / "page.html")  # the imports are not measured
    loaded, parsed, shown = map(seconds, (load, parse, show))
    tw.compare(first.parent, show=False).to_html(root / "page.html")
    report(
        f"{count} saved runs of {STEPS:,} steps, in CPU time",
        {
            "their files": f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB",
            "tw.compare, up to its first frame": f"{shown:.2f} s",
            "reading the files with json.loads": f"{parsed:.2f} s, so {shown / parsed:.2f} times",
            "loading their bytes alone": f"{loaded:.2f} s, so {shown / loaded:.0f} times",
            "to_html": f"{(root / 'page.html').stat().st_size / 1e6:.2f} MB",
        },
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        opening(Path(root), int(sys.argv[1]) if sys.argv[1:] else 100)
