"""Runs side by side: a row for each, with its config and its best figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..history import epoch_count, epochs_since
from ..record import Record
from .charts import taken_back
from .text import rate_text
from .thinning import smoothed_end


def flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested names are joined with dots."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            values |= flat(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values


def config_of(record: Record) -> dict[str, Any]:
    """Folders of version 1 have no config, but their plan has the starting rate."""
    if record.config or not record.plan:
        return flat(record.config)
    return {"lr": record.plan[0].lr, "trainable": record.plan[0].trainable}


def figures_of(record: Record) -> dict[str, float]:
    """Validation as it was at the run's best step, and training in its last epoch."""
    history, figures = record.history, {}
    best = record.best.step if record.best and record.monitor.startswith("valid") else None
    if best is None and "valid/loss" in history and not taken_back(record.events):
        losses = history["valid/loss"]
        if np.isfinite(losses.values).any():
            best = int(losses.steps[np.nanargmin(losses.values)])
    for name, series in history.items():
        if name.startswith("valid") and len(series):
            at = -1 if best is None else np.searchsorted(series.steps, np.int32(best), "right") - 1
            figures[name] = float(series.values[at])
    rows = epochs_since(history, max(epoch_count(history) - 1, 0))
    if rows and "train/loss" in rows[-1]:
        figures["train/loss"] = rows[-1]["train/loss"]
    elif "train/loss" in history and len(series := history["train/loss"]):
        figures["train/loss"] = smoothed_end(series, taken_back(record.events))
    return figures


class Table:
    """``rows`` has each run's values by column. A run lacks those that it has none for."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        figures = [figures_of(record) for record in records.values()]
        self.figures = list(dict.fromkeys(name for each in figures for name in each))
        self.figures.sort(key=lambda name: (name == "train/loss", name != "valid/loss"))
        ours = {"name", "state", "step", *self.figures}
        configs = [
            {f"config.{k}" if k in ours else k: v for k, v in config_of(record).items()}
            for record in records.values()
        ]
        self.config = list(dict.fromkeys(name for each in configs for name in each))
        self.config.sort(key=lambda name: name == "date")
        self.rows = {
            name: config | {"state": record.state, "step": record.progress.step} | best
            for (name, record), config, best in zip(records.items(), configs, figures, strict=True)
        }
        # A run from before configs were kept would make every column differ.
        full = [config for config, r in zip(configs, records.values(), strict=True) if r.config]
        self.differing = [
            name
            for name in self.config
            if len({repr(each.get(name)) for each in configs if name in each or each in full}) > 1
        ]


def config_text(name: str, value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return rate_text(value) if name == "lr" else f"{value:.6g}"
    counted = isinstance(value, int) and name in ("parameters", "trainable", "step")
    return f"{value:,}" if counted else str(value)
