"""Time to train, in a script, against a plain DataLoader loop."""

from functools import partial

import trainwidget as tw

from . import cases, others
from .pairing import compare, report_ratios, timed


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


if __name__ == "__main__":
    main()
