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
    # Last, since the training thread keeps its profile function.
    report("An ordinary step", {"calls": _calls_a_step(case)})


if __name__ == "__main__":
    main()
