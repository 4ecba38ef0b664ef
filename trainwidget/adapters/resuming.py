"""Taking up the record of a loop that loads its own checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core import branches, history, journal
from ..core.facts import Progress
from ..core.record import Record
from ..storage import FolderError, salvage, status
from ..storage.log import Mark

# Plain data that a framework keeps for us in its checkpoint: see ``WatchedLoop.bookmark``.
CallbackState = dict[str, Any]


def read_folder(folder: Path, record: Record) -> Mark:
    """All of the history is kept."""
    try:
        mark, progress = status.read(folder).mark, status.progress_in(folder)
    except FolderError as refusal:
        if "format version" in str(refusal):
            raise
        past = salvage.past_of(folder, None)
        progress = Progress(past.last_step, history.epoch_count(past.record.history))
    else:
        past = salvage.past_of(folder, mark)
    record.progress = progress
    past.hand_to(record)
    return past.mark


def go_back(record: Record, begun: Progress, bookmark: CallbackState | None) -> None:
    """The framework goes on from an earlier step. What came after that becomes a branch."""
    for line in record.branches:
        if (
            bookmark
            and line.number == bookmark["branch"]
            and line.whole
            and line.journal is not None
        ):
            branches.switch(record, line)
            record.history, record.events = line.whole, line.journal
    curves, events, step = record.history, record.events, begun.step
    whole, rows = history.cursor(curves), curves.epochs
    points = {n: int(np.searchsorted(curves[n].steps, step, "right")) for n in whole["points"]}
    epochs = sum(row["step"] <= step and row["epoch"] <= begun.epoch for row in rows)
    cut = min(bookmark["events"], len(events)) if bookmark else journal.cut_at(events, step)
    if points != whole["points"] or any(map(journal.is_undoable, events[cut:])):
        branches.fork(record, step, cut)
        record.events = events[:cut]
    kept = {"points": {name: length for name, length in points.items() if length}, "epochs": epochs}
    record.history = history.head(curves, kept)
    record.progress = replace(record.progress, step=step, epoch=begun.epoch)
