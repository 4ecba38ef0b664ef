"""Paired, interleaved timings. A machine's speed drifts, so only neighbours are compared."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def spread(values: Sequence[float], unit: str = "", digits: int = 2) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f}–{high:.{digits}f})"


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        gc.collect()
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return seconds


def compare(
    baseline: Callable[[], float],
    contenders: Mapping[str, Callable[[], float]],
    rounds: int,
    *,
    warm_up: bool = True,
) -> dict[str, list[float]]:
    """Each function returns its seconds. A contender is held against the baselines around it."""
    for each in (baseline, *contenders.values()) if warm_up else ():
        each()
    ratios: dict[str, list[float]] = {name: [] for name in contenders}
    before = baseline()
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds, after = contender(), baseline()
            ratios[name].append(2 * seconds / (before + after))
            before = after
    return ratios


def report(title: str, figures: Mapping[str, str]) -> None:
    print(f"\n{title}")
    for name, figure in figures.items():
        print(f"  {name:<58} {figure}", flush=True)


def report_ratios(title: str, ratios: Mapping[str, Sequence[float]]) -> None:
    report(title, {name: spread(values, "×") for name, values in ratios.items()})
