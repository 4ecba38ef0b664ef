"""The numbers of one branch of a run: append-only, written by one thread, read by any."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import checks
from .present.legible import legible

if TYPE_CHECKING:
    import pandas

# A series whose name begins so is no curve. It is left out when a history is listed.
HIDDEN = "/samples/"
# Nor is this: the seconds of training up to some of the steps. No two runs have the same.
SECONDS = "/seconds"
EPOCH_COLUMNS = ("epoch", "phase", "step", "steps", "seconds")

Steps = NDArray[np.int32]
Values = NDArray[np.float64]
EpochRow = dict[str, Any]


_SPLIT = "train|training|val|valid|validation|eval|test"
_OTHER_NAMES = (
    re.compile(rf"train/(?P<split>{_SPLIT})_(?P<metric>[^/]+)"),
    re.compile(rf"(?P<split>{_SPLIT})/(?P<metric>.+)"),
    re.compile(rf"(?P<metric>.+)/(?P<split>{_SPLIT})"),
)


def usual_name(series: str) -> str:
    """Other loggers' "val/loss", "Loss/val" and, with no split, "val_loss" are "valid/loss"."""
    for pattern in _OTHER_NAMES:
        if (found := pattern.fullmatch(series)) and not series.startswith(("lr/", "/")):
            split = {"train": "train", "test": "test"}.get(found["split"][:5], "valid")
            return f"{split}/{'loss' if found['metric'] == 'Loss' else found['metric']}"
    return series


class Series:
    """A curve as it stood when it was read: ``steps`` and ``values`` are read-only arrays."""

    def __init__(self, steps: Steps, values: Values) -> None:
        self.steps, self.values = steps.view(), values.view()
        self.steps.flags.writeable = self.values.flags.writeable = False

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        last = f", last {self.values[-1]:.4g} at step {self.steps[-1]}" if len(self) else ""
        return f"<Series of {len(self)} points{last}>"


class History(Mapping[str, Series]):
    """Curves by name, such as ``history["train/loss"]``, and a row for each epoch."""

    def __init__(self) -> None:
        # A buffer is swapped in together with its filled length, so readers need no lock.
        self._buffers: dict[str, tuple[Steps, Values, int]] = {}
        self._epochs: list[EpochRow] = []

    def __getitem__(self, name: str) -> Series:
        if not (buffer := self._buffers.get(name)):
            raise KeyError(f"The history has no {name!r}. So far it has {list(self)}.")
        steps, values, length = buffer
        return Series(steps[:length], values[:length])

    def __contains__(self, name: object) -> bool:
        return name in self._buffers

    def __iter__(self) -> Iterator[str]:
        names = list(self._buffers)
        return iter([name for name in names if name != SECONDS and not name.startswith(HIDDEN)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<History of {len(self._epochs)} epochs: {', '.join(self)}>"

    # Mapping would compare arrays. A branch is known by its identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def epochs(self) -> list[EpochRow]:
        """A row per epoch: its number, phase, last step, steps, seconds and each metric's mean."""
        return epochs_since(self, 0)

    def to_frame(self, *, by: Literal["epoch", "step"] = "epoch") -> "pandas.DataFrame":
        """The epoch rows, or by "step" a ``step`` column and every curve, NaN where it has none."""
        import pandas

        checks.choice("by", by, ("epoch", "step"))
        if by == "step":
            curves = dict(self)
            steps = np.unique(
                np.concatenate([np.empty(0, int), *(s.steps for s in curves.values())])
            )
            columns = {name: np.full(len(steps), np.nan) for name in curves}
            for name, series in curves.items():
                columns[name][np.searchsorted(steps, series.steps)] = series.values
            return pandas.DataFrame({"step": steps, **legible(columns)})
        rows = legible(self.epochs)
        return pandas.DataFrame(rows, columns=None if rows else EPOCH_COLUMNS)

    def to_csv(self, path: str | Path) -> None:
        """Write the epoch rows as CSV. Text that looks like a formula gets a leading quote."""
        frame = self.to_frame().rename(columns=_as_text)
        frame["phase"] = frame["phase"].map(_as_text)
        # Only the characters of the line's end get a text quoted.
        frame.to_csv(path, index=False, encoding="utf-8", lineterminator="\r\n")


def _as_text(text: str) -> str:
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


# The functions below are for the package. They stay off History, which users hold.


def extend(
    history: History, name: str, steps: Sequence[int] | Steps, values: Sequence[float] | Values
) -> None:
    """Append points. Only the thread that runs the loop may."""
    buffers = history._buffers
    all_steps, all_values, start = buffers.get(name) or (np.empty(0, np.int32), np.empty(0), 0)
    end = start + len(steps)
    if end > len(all_steps):
        # A point takes 12 bytes; growing by a fifth keeps it under 16 with the spare room.
        room = end + end // 5 + 16
        all_steps, all_values = _grown(all_steps[:start], room), _grown(all_values[:start], room)
    all_steps[start:end], all_values[start:end] = steps, values
    buffers[name] = (all_steps, all_values, end)


def _grown(filled: NDArray[Any], room: int) -> NDArray[Any]:
    grown = np.empty(room, filled.dtype)
    grown[: len(filled)] = filled
    return grown


def add_epoch(history: History, row: EpochRow) -> None:
    history._epochs.append(row)


def epoch_count(history: History) -> int:
    return len(history._epochs)


def epochs_since(history: History, cursor: int) -> list[EpochRow]:
    return [dict(row) for row in history._epochs[cursor:]]


def sampled_epochs(history: History, most: int) -> list[EpochRow]:
    """Evenly spread rows and the last one. They are not copies."""
    rows = history._epochs
    return rows[:: 1 << (len(rows) // most).bit_length()] + rows[-1:]


def cursor(history: History, *, times: bool = False) -> dict[str, Any]:
    """How far the history reaches, as plain data for ``head``. Hidden series are in it.

    The times are only on request, since their number differs when the same steps are retrained.
    """
    points = {name: length for name, (_, _, length) in history._buffers.copy().items()}
    if not times:
        points.pop(SECONDS, None)
    return {"points": points, "epochs": len(history._epochs)}


def head(history: History, reach: Mapping[str, Any], *, timed_until: int | None = None) -> History:
    """A copy of the history as it was at an earlier ``cursor``.

    Times that the cursor does not count are kept up to ``timed_until``, or else its last step.
    """
    copy = History()
    for name, length in reach["points"].items():
        series = history[name]
        extend(copy, name, series.steps[:length], series.values[:length])
    if SECONDS not in copy and (times := history.get(SECONDS)):
        if timed_until is None:
            timed_until = int(rates.steps[-1]) if (rates := copy.get("lr")) else 0
        steps = np.unique(times.steps.clip(max=timed_until))
        extend(copy, SECONDS, steps, np.interp(steps, times.steps, times.values))
    copy._epochs = history._epochs[: reach["epochs"]]
    return copy


def tail(history: History, step: int) -> History:
    """A copy of what came after ``step``. Each curve keeps the point that it forks from."""
    copy = History()
    for name, series in history.items():
        after = int(np.searchsorted(series.steps, step, side="right"))
        if after < len(series):
            start = max(after - 1, 0)
            extend(copy, name, series.steps[start:], series.values[start:])
    copy._epochs = [row for row in history._epochs if row["step"] > step]
    return copy
