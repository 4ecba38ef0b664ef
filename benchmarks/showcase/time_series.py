"""Two classification sets of the UCR archive, and the Mauna Loa CO₂ record."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import trainwidget as tw

from .result import Result, near_published


def _fcn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, size in [(1, 128, 8), (128, 256, 5), (256, 128, 3)]:
        layers += [nn.ZeroPad1d(((size - 1) // 2, size // 2)), nn.Conv1d(inputs, outputs, size)]
        layers += [nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 2))


def _accuracies(load: Callable[..., Any], seeds: range) -> list[float]:
    """With so few training series none is held out, and the last weights are tested."""
    train, test = (load(split=split, return_type="numpy3d") for split in ("train", "test"))
    accuracies = []
    for seed in seeds:
        torch.manual_seed(seed)
        run = tw.train_classifier(
            _fcn(), *train, valid=0, epochs=150, batch_size=16, seed=seed, show=False
        )
        accuracies.append(run.evaluate(test)["accuracy"])
    return accuracies


def gunpoint(seeds: range) -> Iterator[Result]:
    from sktime.datasets import load_gunpoint

    yield near_published("GunPoint, FCN", _accuracies(load_gunpoint, seeds), 100, points=2)


def italy_power_demand(seeds: range) -> Iterator[Result]:
    from sktime.datasets import load_italy_power_demand

    accuracies = _accuracies(load_italy_power_demand, seeds)
    yield near_published("ItalyPowerDemand, FCN", accuracies, 96.1, points=2)


def co2(seeds: range) -> Iterator[Result]:
    from statsmodels.datasets import co2

    weekly = co2.load_pandas().data["co2"]
    past, test = weekly[:"1993"], weekly["1994":]
    shape = {"window": 104, "horizon": 52, "season": 52, "missing": "interpolate"}
    runs = (tw.train_forecaster(None, past, **shape, seed=seed, show=False) for seed in seeds)
    reports = [run.evaluate(test) for run in runs]
    errors = [report["mae"] for report in reports]
    naive, seasonal = reports[0]["naive_mae"], reports[0]["seasonal_naive_mae"]
    each = ", ".join(f"{error:.2f}" for error in errors)
    yield Result(
        "CO₂, a year ahead",
        f"error {sum(errors) / len(errors):.2f} ppm ({each})",
        f"each under the seasonal-naive {seasonal:.2f} (naive: {naive:.2f})",
        max(errors) < seasonal,
    )
