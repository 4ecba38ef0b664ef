"""How often diagnose() is right, and what it costs.

``python -m benchmarks.diagnosis [seen unseen healthy ...]`` runs the parts named, or all.
"""

import itertools
import sys
import time
import warnings

from ..pairing import report, spread
from . import costs, data_faults, faults, healthy, taught
from .jobs import job
from .loops import LOOPS, trained
from .unseen import UNSEEN

TIMES = []  # each diagnosis: its seconds, and those in units of 500 of the run's own steps


def diagnosed(run):
    began = time.perf_counter()
    found = run.diagnose()
    seconds = time.perf_counter() - began
    TIMES.append((seconds, seconds / (500 * run.times.total / max(run.progress.step, 1))))
    run.stop()
    for kind, reason in found.skipped.items():
        if "failed" in reason:
            print(f"  {kind}: {reason}")
    return found


def planted(title, cases):
    """Each fault in three of its loops, by turns paused and ended."""
    right, turn = [], itertools.count()
    for number, fault in enumerate(cases):
        for place in range(3):
            loop = fault.loops[(number + place * (len(fault.loops) // 3)) % len(fault.loops)]
            ends = bool(next(turn) % 2)
            found = diagnosed(trained(fault.plant(job(fault.job, place)), loop, ends=ends))
            right.append(bool(found) and found[0].kind == fault.kind)
            if not right[-1]:
                said = found[0] if found else found.skipped.get(fault.kind, "nothing")
                print(f"  missed {fault.kind}: {fault.job}, {loop}, {ends=}. {said}", flush=True)
    share = f"{sum(right)} of {len(right)} ({sum(right) / len(right):.0%})"
    report(title, {"the first finding is the planted cause": share})


def seen():
    planted("Faults that the checks were written against", faults.SEEN)


def unseen():
    planted("Faults that were written afterwards", UNSEEN)


def healthy_runs():
    def runs():
        for number, (name, base, change) in enumerate(healthy.HEALTHY):
            loop, ends = list(LOOPS)[number % 6], bool(number // 6 % 2)
            yield f"{name}: {base}, {loop}", trained(change(job(base, number)), loop, ends=ends)
        yield from taught.runs()

    spared("Healthy runs", runs())


def healthy_data():
    runs = (
        (f"{name}: {loop}", trained(change(job(base, number)), loop, ends=bool(number % 2)))
        for number, (name, base, change) in enumerate(data_faults.HEALTHY)
        for loop in list(LOOPS)[number % 2 :: 2]
    )
    spared("Healthy data that resembles a fault", runs)


def spared(title, runs):
    accused = []
    for name, run in runs:
        accused.append(bool(found := diagnosed(run)))
        if found:
            print(f"  accused {name}. {found[0]}", flush=True)
    report(title, {"with any finding": f"{sum(accused)} of {len(accused)}"})


PARTS = {"seen": seen, "unseen": unseen, "healthy": healthy_runs}
PARTS |= {
    "data": lambda: planted("Faults of the data, for tuning", data_faults.TUNING),
    "data-held-out": lambda: planted("Faults of the data, held out", data_faults.HELD_OUT),
    "data-healthy": healthy_data,
}
PARTS |= {"cost": costs.never_asking, "distilbert": costs.distilbert}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
    if TIMES:
        seconds, shares = zip(*TIMES, strict=True)
        figures = {"seconds": f"{spread(seconds)}, at most {max(seconds):.1f}"}
        figures["against 500 steps"] = f"{spread(shares, '×')}, at most {max(shares):.2f}×"
        report("Time of diagnose()", figures)
