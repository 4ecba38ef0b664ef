"""``make test-gpu``: what only a GPU can show, in under an hour, and the manual's lines for it.

``--device cpu`` takes the same path without one, and its figures say nothing about a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.devices.test_stand_in import CONTRACT, SETTINGS

from . import cases, undo
from .pairing import compare, spread, timed

REPO = Path(__file__).parents[1]
LIMIT_SECONDS = 3600
FIGURES = {
    "megabytes": "MB above the unwatched peak",
    "more_graphs": "Graphs and graph breaks beyond the unwatched loop's",
    "not_exact": "False “not exact” in one run",
    "waits_a_second": "Waits added each second",
    "first_waits": "Waits added in a run of one second",
}
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Row = tuple[str, str, bool]  # what was checked, the result, and whether that is as it must be


def _pytest(
    name: str, arguments: list[str], seconds: int, device: str, setting: str = "plain"
) -> Iterator[Row]:
    """A row for the tests, and one for the largest value of each figure that they record."""
    own = {"TRAINWIDGET_TEST_DEVICE": device, "TRAINWIDGET_TEST_SETTING": setting}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "results.xml"
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", f"--junitxml={file}"]
        command += ["-o", "junit_family=xunit1", *arguments]
        try:
            done = subprocess.run(command, cwd=REPO, env=os.environ | own, timeout=seconds)
        except subprocess.TimeoutExpired:
            yield name, f"not finished in {seconds} s", False
            return
        suite = ElementTree.parse(file).find("testsuite")
    counts = suite.attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    text = f"{int(counts['tests']) - failed - skipped} pass, {failed} fail, {skipped} skipped"
    yield name, text, done.returncode == 0
    for key, what in FIGURES.items():
        if values := [float(x.get("value")) for x in suite.iterfind(f".//*[@name='{key}']")]:
            yield f"{what}, at the most", f"{max(values):g}", True


def tests(device: str) -> Iterator[Row]:
    yield from _pytest("The contract of every loop", ["tests/contract"], 340, device)
    own = sorted(map(str, REPO.glob("tests/**/test_cuda.py")))
    yield from _pytest("The tests that need CUDA", own, 140, device)


def targets(device: str) -> Iterator[Row]:
    """The CPU has no memory or waits of a device, so the stand-in takes its place."""
    name, device = "What watching costs", "standin" if device == "cpu" else device
    yield from _pytest(name, ["tests/devices/targets.py"], 900, device)


def settings(device: str) -> Iterator[Row]:
    for each in SETTINGS:
        yield from _pytest(f"The contract under {each}", CONTRACT, 180, device, each)


def _plain(model, optimizer, device: str, epochs: int, precision=None, run=None) -> None:
    loader, half = cases.row_loaders()[0], HALVES.get(precision)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    for _ in range(epochs):
        for x, y in run.batches(loader) if run else loader:
            with torch.autocast(device, half, enabled=half is not None):
                loss = cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad(), scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
            if run:
                run.log(loss=loss)


def _made(make: Callable[[], nn.Module], device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = make().to(device)
    return model, torch.optim.Adam(model.parameters(), 1e-3)


def _exactness(what: str, one, other) -> Row:
    gaps = [
        (a.detach().cpu() - b.detach().cpu()).abs().max() for a, b in zip(one, other, strict=True)
    ]
    gap = float(torch.stack(gaps).max())
    return what, f"differs by up to {gap:.1e}" if gap else "equal, bit for bit", gap == 0


def mixed_precision(device: str) -> Iterator[Row]:
    for precision in HALVES:
        expected, optimizer = _made(cases.mlp, device)
        _plain(expected, optimizer, device, 2, precision)
        trainer = tw.Trainer(*_made(cases.mlp, device), cross_entropy, precision=precision)
        run = trainer.start(cases.loaders()[0], epochs=2, paused=True, show=False)
        run.advance(30), run.set_lr(1e-2), run.advance(20), run.undo(), run.resume()
        what = f"{precision} with an undo, against a plain loop"
        yield _exactness(what, run.wait().model.parameters(), expected.parameters())


def _seconds(work: Callable[[], object], device: str) -> Callable[[], float]:
    def to_the_end() -> None:
        work()
        torch.get_device_module(device).synchronize()

    return timed(to_the_end)


def undo_at_size(device: str) -> Iterator[Row]:
    trainer, run = undo.start(undo.SIZES["67M"]().to(device))
    ratios = []
    for _ in range(3):
        run.advance()
        before = [each.detach().to("cpu", copy=True) for each in trainer.model.parameters()]
        run.set_lr(1e-2), run.advance()
        seconds = _seconds(run.undo, device)()
        with run.hold():
            weights = trainer.model.parameters()
            row = _exactness("The weights after an undo at 67M parameters", weights, before)
            ratios.append(seconds / _seconds(partial(undo.save_and_load, trainer), device)())
        if not row[2]:
            break
    run.stop()
    yield row
    if len(ratios) > 1:
        yield "Its time, against `torch.save` and `torch.load`", spread(ratios, "×"), True


def speed(device: str) -> Iterator[Row]:
    def plain(make) -> None:
        _plain(*_made(make, device), device, 5)

    def watched(make) -> None:
        model, optimizer = _made(make, device)
        with tw.watch(optimizer, model=model, show=False) as run:
            _plain(model, optimizer, device, 5, run=run)

    def ours(data, make) -> None:
        options = {"batch_size": cases.BATCH} if isinstance(data, tuple) else {}
        tw.Trainer(*_made(make, device), cross_entropy).fit(data, epochs=5, show=False, **options)

    loops = {
        "`Trainer`, DataLoader read row by row": partial(ours, cases.row_loaders()[0]),
        "`Trainer`, `(X, y)`": partial(ours, cases.digits()[0]),
        "`tw.watch`": watched,
    }
    for name, case in cases.CASES.items():
        contenders = {n: _seconds(partial(each, case.make), device) for n, each in loops.items()}
        ratios = compare(_seconds(partial(plain, case.make), device), contenders, rounds=5)
        for loop, values in ratios.items():
            yield f"{name}, {loop}: time against a plain loop", spread(values, "×"), True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device, began = parser.parse_args().device, time.monotonic()
    # Given several, Hugging Face's Trainer would use them all.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU here that torch {torch.__version__} can use, so nothing was tested. "
            'To try the command itself: make test-gpu ARGS="--device cpu"'
        )
    rows: list[Row] = []
    for part in (tests, targets, settings, mixed_precision, undo_at_size, speed):
        try:
            for row in part(device):
                rows.append(row)
        except Exception as error:  # the other parts still have something to say
            rows.append((part.__name__.replace("_", " "), repr(error), False))
    seconds = time.monotonic() - began
    rows.append(("All of this took", f"{seconds:.0f} s", seconds < LIMIT_SECONDS))
    if device == "cuda":
        where = f"one {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}"
        print("\nFor docs/speed.md, under “On a GPU”. Then search the docs for “GPU”.")
    else:
        where = "the CPU, which says nothing about a GPU,"
    print(f"\n`make test-gpu` on {where} and torch {torch.__version__}:\n")
    print("| Check | Result |\n|---|---|")
    for what, result, is_sound in rows:
        print(f"| {what} | {result}{'' if is_sound else ' **FAILED**'} |")
    sys.exit(not all(is_sound for *_, is_sound in rows))


if __name__ == "__main__":
    main()
