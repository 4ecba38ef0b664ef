"""Time to train, in a script, against a plain DataLoader loop."""

import statistics
import sys
from functools import partial

from torch import nn

import trainwidget as tw

from . import cases, others
from .pairing import compare, report, report_ratios, timed


def _calls_a_step(case: cases.Case) -> str:
    """Those of our own functions, between two forward passes."""
    calls, counts = [], []

    def count(frame, event, _) -> None:
        if event == "call" and frame.f_globals["__name__"].startswith("trainwidget."):
            calls.append(frame.f_code.co_filename)

    def at_each_forward(module, _) -> None:
        sys.setprofile(count)
        counts.append((len(calls), len(set(calls))))
        calls.clear()

    model, optimizer = case.start()
    model.register_forward_pre_hook(at_each_forward)
    trainer = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
    trainer.fit(cases.row_loaders()[0], epochs=10, show=False)
    return "{} in {} files".format(*statistics.median_low(counts))


def _beside_a_run(case: cases.Case) -> None:
    """The run takes next to no time, so this is the price of hearing a cell's draws."""
    trainer = tw.Trainer(*case.start(), nn.CrossEntropyLoss())
    run = trainer.start(cases.digits()[0], epochs=10**6, paused=True, show=False)
    run.advance(100), run.set_speed_limit(1)
    cells = {"drawing a chart": lambda: run.plot().canvas.draw()}
    cells["a tight loop of calls"] = lambda: sum(abs(each) for each in range(10**6))

    def running(cell) -> float:
        run.resume()
        seconds = timed(cell)()
        run.pause()
        return seconds

    ratios = {}
    for name, cell in cells.items():
        ratios |= compare(timed(cell), {name: partial(running, cell)}, 5)
    run.stop()
    report_ratios("A cell beside a running run, against a paused one", ratios)


def main() -> None:
    for name, case in cases.CASES.items():
        ours = partial(cases.ours, case, show=False)
        contenders = {
            "trainwidget, DataLoader": timed(ours),
            "trainwidget, DataLoader read row by row": timed(partial(ours, cases.row_loaders)),
            "trainwidget, (X, y)": timed(partial(ours, cases.digits)),
        }
        baseline = timed(partial(cases.plain, case))
        ratios = compare(baseline, contenders, rounds=7)
        rivals = {"Ignite": others.with_ignite, "Lightning": others.with_lightning}
        ratios |= compare(baseline, {k: timed(partial(fit, case)) for k, fit in rivals.items()}, 3)
        report_ratios(f"{name} in a script, against the plain loop", ratios)

    case = cases.CASES["MLP"]
    ours = partial(cases.ours, case, cases.digits, show=False)
    without = timed(partial(ours, snapshots=tw.Snapshots(megabytes=0)))
    report_ratios(
        "MLP, against no snapshots", compare(without, {"automatic ones": timed(ours)}, 11)
    )
    _beside_a_run(case)
    # Last, since the training thread keeps its profile function.
    report("An ordinary step", {"calls": _calls_a_step(case)})


if __name__ == "__main__":
    main()
