"""Runs side by side: a row for each, with its config and its best figures."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..branches import unique
from ..history import epochs_since
from ..record import Record
from .charts import taken_back
from .legible import legible
from .text import error_line, rate_text
from .thinning import smoothed_end

if TYPE_CHECKING:
    import pandas

# Reads the runs anew. It gives their records by name, and the reasons for skipping any folders.
Look = Callable[[], tuple[Mapping[str, Record], Mapping[str, str]]]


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
    """The run's flat config. A folder of version 1 has none, so its plan gives the rate."""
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
    rows = epochs_since(history, -1)
    if rows and "train/loss" in rows[-1]:
        figures["train/loss"] = rows[-1]["train/loss"]
    elif "train/loss" in history and len(series := history["train/loss"]):
        figures["train/loss"] = smoothed_end(series, taken_back(record.events))
    return figures


def state_of(record: Record) -> str:
    """The run's state, or "pruned": Optuna ends a trial by raising, but that is no failure."""
    error = error_line(record.error_text) if record.state == "failed" and record.error_text else ""
    return "pruned" if re.match(r"(\w+\.)*TrialPruned\b", error) else record.state


class Table:
    """A comparison's table. ``rows`` has each run's values, less the columns that it lacks.

    With ``group_by`` a row is for the runs that agree in those columns. ``members`` has them.
    """

    def __init__(self, records: Mapping[str, Record], group_by: Sequence[str] = ()) -> None:
        self.members = {name: [record] for name, record in records.items()}
        self.status, self.averaged = ["state", "step"], list[str]()
        figures = [figures_of(record) for record in records.values()]
        self.figures = list(dict.fromkeys(name for each in figures for name in each))
        self.figures.sort(key=lambda name: (name == "train/loss", name != "valid/loss"))
        ours = {"name", "state", "step", *self.figures, *(["runs"] if group_by else [])}
        configs = [
            {f"config.{k}" if k in ours else k: v for k, v in config_of(record).items()}
            for record in records.values()
        ]
        self.config = list(dict.fromkeys(name for each in configs for name in each))
        self.config.sort(key=lambda name: name == "date")
        self.rows: dict[str, dict[str, Any]] = {
            name: config | {"state": state_of(record), "step": record.progress.step} | best
            for (name, record), config, best in zip(records.items(), configs, figures, strict=True)
        }
        # A run from before configs were kept would make every column differ.
        full = [config for config, r in zip(configs, records.values(), strict=True) if r.config]
        self.differing = [
            name
            for name in self.config
            if len({repr(each.get(name)) for each in configs if name in each or each in full}) > 1
        ]
        if group_by:
            self._group(records, group_by)

    def to_frame(self, *, brief: bool = False) -> "pandas.DataFrame":
        """A ``brief`` one begins with the figures, and has only the config that differs."""
        import pandas

        endings = ("", "_std") if "runs" in self.status else ("",)
        figures = [name + ending for name in self.figures for ending in endings]
        columns = [*self.config, *self.status, *figures]
        if brief:
            columns = [*figures, *self.differing, *self.status[::-1]]
        rows = legible(self.rows)
        index = pandas.Index(list(rows), name="name")
        return pandas.DataFrame(list(rows.values()), index, legible(columns))

    def _group(self, records: Mapping[str, Record], by: Sequence[str]) -> None:
        """Replace the rows by one for each group, with each figure's mean and deviation."""
        found: dict[tuple[Any, ...], list[str]] = {}
        for run, row in self.rows.items():
            found.setdefault(tuple(_order(row.get(name)) for name in by), []).append(run)
        rows, self.rows, self.members = self.rows, {}, {}
        groups = [found[key] for key in sorted(found)]
        self.averaged = [
            name
            for name in self.differing
            if any(len({_order(rows[run].get(name)) for run in runs}) > 1 for runs in groups)
        ]
        dropped = {"date", *self.averaged} - set(by)
        self.config = [name for name in self.config if name not in dropped]
        self.differing = [name for name in self.differing if name not in dropped]
        self.status = ["runs", *self.status]
        for runs in groups:
            first, own = rows[runs[0]], [rows[run] for run in runs]
            name = unique(", ".join(f"{x} {config_text(x, first.get(x))}" for x in by), self.rows)
            row = {x: first[x] for x in self.config if x in first} | {"runs": len(runs)}
            row["state"] = ", ".join(sorted({each["state"] for each in own}))
            row["step"] = min(each["step"] for each in own)
            for figure in (x for x in self.figures if all(x in each for each in own)):
                values = np.array([each[figure] for each in own])
                with np.errstate(all="ignore"):
                    row[figure] = float(values.mean())
                    row[f"{figure}_std"] = float(values.std(ddof=1)) if len(own) > 1 else np.nan
            self.rows[name], self.members[name] = row, [records[run] for run in runs]


def _order(value: Any) -> tuple[int, Any]:
    """A key by which any config values group and sort: numbers first, and missing ones last."""
    if isinstance(value, int | float) and value == value:
        return 0, value
    return (2, "") if value is None else (1, repr(value))


def config_text(name: str, value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return rate_text(value) if name == "lr" else f"{value:.6g}"
    counted = isinstance(value, int) and name in ("parameters", "trainable", "step")
    return f"{value:,}" if counted else str(value)
