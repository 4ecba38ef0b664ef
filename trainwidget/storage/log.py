"""The history, the journal and the branches, as lines that are only ever appended.

A rewind is a line too. So any earlier length of the file is the run as it stood then, and a
checkpoint needs to hold only a ``Mark``.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core import branches, history
from ..core.facts import Branch
from ..core.history import History
from ..core.journal import Event
from ..core.record import Record
from . import files

Answers = dict[str, dict[str, Any]]
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_START: dict[str, Any] = {"points": {}, "epochs": 0}  # the cursor of an empty history


@dataclass(frozen=True)
class Mark:
    """How many bytes of the log count, and their CRC-32."""

    length: int = 0
    crc: int = 0

    def after(self, data: bytes) -> "Mark":
        return Mark(self.length + len(data), zlib.crc32(data, self.crc))


class LogWriter:
    """Remembers how much of a record it has written, and appends the difference.

    A record's history and journal only grow, until a rewind replaces them with other objects.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / files.LOG
        self.resume(Mark(), Record())

    def resume(self, mark: Mark, record: Record) -> None:
        """Take it that the log up to ``mark`` holds ``record``. The next append cuts it there."""
        self.mark, self._is_truncated = mark, False
        self._history, self._reach = record.history, history.cursor(record.history, times=True)
        self._journal, self._written_events = record.events, record.events[:]
        self._branches, self._number = record.branches, record.branch_number

    def append(self, record: Record, answers: Answers) -> None:
        """Write what is new as one line. After an error, the next call tries again."""
        curves, journal, others = record.history, record.events, record.branches
        reach, kept = self._reach, len(self._written_events)
        # What a rewind or a switch has replaced.
        line: dict[str, Any] = {}
        if curves is not self._history:
            line["keep"] = reach = _shared_reach(self._history, reach, curves)
        if journal is not self._journal:
            line["keep_events"] = kept = _shared_length(self._written_events, journal)
        if (number := record.branch_number) != self._number:
            line["branch"] = number
        if others[: len(self._branches)] != self._branches:
            line["tree"] = [[b.number, b.parent_number, b.step, branches.cut_of(b)] for b in others]
        # What has been added.
        added, reach = _points_since(curves, reach)
        added["events"] = events = journal[kept:]
        if others is not self._branches:
            old, earlier = set(map(_curves_of, self._branches)), self._written_events[:kept]
            new = [each for each in others if _curves_of(each) not in old]
            added["branches"] = [_saved_branch(b, curves, reach, earlier + events) for b in new]
        added["answers"] = answers
        line |= {key: value for key, value in added.items() if value}
        if line or not self._is_truncated:
            self._write(files.as_json(line) + b"\n" if line else b"")
        self._history, self._reach, self._journal, self._branches = curves, reach, journal, others
        self._written_events[kept:], self._number = events, number

    def make_durable(self) -> None:
        with self._file.open("r+b") as stream:
            os.fsync(stream.fileno())

    def _write(self, data: bytes) -> None:
        with self._file.open("r+b" if self.mark.length else "wb") as stream:
            stream.seek(self.mark.length)
            stream.write(data)
            stream.truncate()
        self.mark, self._is_truncated = self.mark.after(data), True


def read(folder: Path, record: Record, start: Mark, end: Mark) -> Answers:
    """Bring a record from one mark to a later one, and return the answers between them."""
    file = folder / files.LOG
    answers: Answers = {}
    if end == start:
        return answers
    try:
        with file.open("rb") as stream:
            stream.seek(start.length)
            data = stream.read(max(min(end.length, file.stat().st_size) - start.length, 0))
    except FileNotFoundError:
        raise files.damaged(file, "it is missing") from None
    if start.after(data) != end:
        raise files.damaged(file, "it is cut short or its checksum is wrong")
    try:
        for line in map(json.loads, data.splitlines()):
            _apply(line, record)
            answers |= line.get("answers", {})
    except _MALFORMED as error:
        raise files.damaged(file, repr(error)) from None
    return answers


def read_up_to(folder: Path, mark: Mark) -> Record:
    """A record with the history, the journal and the branches as they stood at the mark."""
    record = Record()
    read(folder, record, Mark(), mark)
    return record


def read_whole_lines(folder: Path, most: int | None) -> tuple[Record, Mark]:
    """Read as much of the first ``most`` bytes as can be, with no checksum to go by."""
    record, mark = Record(), Mark()
    with suppress(OSError, *_MALFORMED):
        for line in (folder / files.LOG).read_bytes()[:most].split(b"\n")[:-1]:
            _apply(json.loads(line), record)
            mark = mark.after(line + b"\n")
    return read_up_to(folder, mark), mark


def read_beyond(folder: Path, past: Record, mark: Mark) -> Record:
    """A copy of ``past``, the log up to ``mark``, with the whole lines that come after that."""
    record = Record()
    record.go_on_from(past)
    record.history = history.head(past.history, history.cursor(past.history, times=True))
    record.events = past.events[:]
    with suppress(OSError, *_MALFORMED), (folder / files.LOG).open("rb") as stream:
        stream.seek(mark.length)
        for line in stream.read().split(b"\n")[:-1]:
            _apply(json.loads(line), record)
    return record


def _apply(line: Mapping[str, Any], record: Record) -> None:
    if "keep" in line:
        record.history = history.head(record.history, line["keep"])
    if "keep_events" in line:
        record.events = record.events[: line["keep_events"]]
    if "keep_branches" in line:
        record.branches = record.branches[: line["keep_branches"]]
    _fill(record.history, line)
    record.events += line.get("events", ())
    record.branch_number = line.get("branch", record.branch_number)
    for saved in line.get("branches", ()):
        record.branches += (_read_branch(saved, record),)
    if "tree" in line:
        known = {each.number: each for each in record.branches}
        record.branches = tuple(
            _with_parent(known[number], *place) for number, *place in line["tree"]
        )


def _read_branch(saved: Mapping[str, Any], record: Record) -> Branch:
    step, events = saved["step"], saved["events"]
    if "number" not in saved:  # version 1
        name = branches.name_of(events, (each.name for each in record.branches))
        number, parent = -1 - len(record.branches), record.branch_number
        return Branch(step, _fill(History(), saved), events, name, None, number, parent)
    branch = Branch(step, History(), events, saved["name"], None, saved["number"])
    if "keep" not in saved:
        return replace(branch, history=_fill(History(), saved), parent_number=saved["parent"])
    whole = _fill(history.head(record.history, saved["keep"]), saved)
    branch = replace(branch, whole=whole, journal=record.events[: saved["keep_events"]] + events)
    return branches.hung(branch, saved["parent"], step, saved["cut"])


def _with_parent(branch: Branch, parent: int, step: int, cut: int) -> Branch:
    if (step, cut) == (branch.step, branches.cut_of(branch)):
        return replace(branch, parent_number=parent)
    return branches.hung(branch, parent, step, cut)


def _fill(curves: History, line: Mapping[str, Any]) -> History:
    for name, (steps, values) in line.get("points", {}).items():
        history.extend(curves, name, steps, values)
    for row in line.get("epochs", ()):
        history.add_epoch(curves, row)
    return curves


def _points_since(
    curves: History, reach: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What lies beyond a cursor, and the cursor after it."""
    # The rows first: the loop adds an epoch's points before its row.
    rows = history.epochs_since(curves, reach["epochs"])
    lengths, points = history.cursor(curves, times=True)["points"], {}
    for name, end in lengths.items():
        if (start := reach["points"].get(name, 0)) < end:
            series = curves[name]
            points[name] = [series.steps[start:end].tolist(), series.values[start:end].tolist()]
    now = {"points": lengths, "epochs": reach["epochs"] + len(rows)}
    return {"points": points, "epochs": rows}, now


def _curves_of(branch: Branch) -> History:
    return branch.history if branch.whole is None else branch.whole


def _saved_branch(
    branch: Branch, curves: History, reach: Mapping[str, Any], events: Sequence[Event]
) -> dict[str, Any]:
    """A branch as JSON-ready data: only what it does not share with the current branch."""
    head = {"step": branch.step, "name": branch.name, "number": branch.number}
    head |= {"parent": branch.parent_number, "cut": branches.cut_of(branch)}
    if branch.whole is None or branch.journal is None:
        return head | _points_since(branch.history, _START)[0] | {"events": branch.events}
    keep, known = _shared_reach(curves, reach, branch.whole), _shared_length(events, branch.journal)
    own = {"keep": keep, "keep_events": known, "events": branch.journal[known:]}
    return head | _points_since(branch.whole, keep)[0] | own


def _shared_reach(old: History, reach: Mapping[str, Any], new: History) -> dict[str, Any]:
    """The cursor up to which ``new`` equals ``old``, of which only ``reach`` counts."""
    points = {}
    for name, length in reach["points"].items():
        if name in new:
            was, now = old[name], new[name]
            end = min(length, len(now))
            differs = was.steps[:end] != now.steps[:end]
            differs |= was.values[:end].view(np.int64) != now.values[:end].view(np.int64)
            points[name] = int(differs.argmax()) if differs.any() else end
    return {"points": points, "epochs": _shared_length(old.epochs[: reach["epochs"]], new.epochs)}


def _shared_length(old: Sequence[Event], new: Sequence[Event]) -> int:
    pairs = list(zip(old, new, strict=False))
    return next((i for i, (a, b) in enumerate(pairs) if a is not b and a != b), len(pairs))
