"""Snapshots, and where they are kept: in memory, then in a temporary file, and in the folder."""

import json
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ... import storage
from ...core import history
from ...core.history import History
from ...core.journal import Event
from ...loop.loop import Loop
from ...storage import checkpoints
from ...storage.writer import writer_in
from ...torchutil import memory_budget
from ...torchutil.tensors import copied
from ..checkpoints.checkpointer import Checkpointer

_MAX_SNAPSHOTS, _MAX_IN_FOLDER = 64, 16
_FOLDER = "snapshots"
_MEGABYTE = 2**20
_ALWAYS_FREE = 32 * _MEGABYTE  # any machine has this much memory
_LARGE = 256 * _MEGABYTE  # such a snapshot goes straight to disk, if there is room
_FINISHED_FOLDER_BYTES = 256 * _MEGABYTE
_STORED_FIELDS = ("step", "events", "reach", "mark", "size", "place")

# Why it was taken: by the clock, on leaving a branch, or at the start or before a change.
Reason = Literal["automatic", "tip", "anchor"]


@dataclass(eq=False)
class Snapshot:
    """A copy of a loop's state, and the point of the run at which it was taken."""

    step: int
    events: int  # the journal's length
    reach: dict[str, Any]  # the history's cursor
    mark: int  # the ``checksum`` of the run up to there
    size: int  # in bytes
    reason: Reason = "anchor"
    place: Any = None  # where a watched loop's code stood
    state: dict[str, Any] | None = None  # None if it is only in its file
    # What the step after it gave, by the changes made in between: see repeats.py.
    next_gradients: dict[object, Any] = field(default_factory=dict)
    next_counters: dict[object, dict[str, Any]] = field(default_factory=dict)
    on_disk: bool = False  # its tensors are mapped from a temporary file
    file: Path | None = None  # in the run's folder

    def lies_on(self, curves: History, events: Sequence[Event]) -> bool:
        """Whether it is a point of this branch. That goes by content, so it outlasts a resume."""
        if len(events) < self.events:
            return False
        if len(events) > self.events and events[self.events]["step"] < self.step:
            return False
        lengths = history.cursor(curves)["points"]
        if any(lengths.get(name, 0) < n for name, n in self.reach["points"].items()):
            return False
        return self.mark == checksum(curves, self.reach, events, self.events)


def checksum(curves: History, reach: Mapping[str, Any], events: Sequence[Event], count: int) -> int:
    """A CRC-32 of the last losses and rates before ``reach``, and events before ``count``."""
    crc = zlib.crc32(json.dumps(events[max(count - 16, 0) : count], sort_keys=True).encode())
    for name, end in sorted(reach["points"].items()):
        if name.startswith(("train/", "lr")) and name in curves:
            values = curves[name].values[max(end - 64, 0) : end]
            values = values if np.isfinite(values).all() else np.nan_to_num(values)  # it is slow
            crc = zlib.crc32(values.tobytes(), crc)
    return crc


class SnapshotStore:
    """Keeps snapshots within the budgets for memory and disk. ``by_worth`` says which go first.

    Every rank keeps the same ones, so the ranks agree on whatever depends on the machine.
    """

    def __init__(
        self,
        loop: Loop,
        checkpointer: Checkpointer,
        megabytes: float | None,
        by_worth: Callable[[], list[Snapshot]],
    ) -> None:
        self._loop, self._checkpointer = loop, checkpointer
        self._megabytes, self._by_worth = megabytes, by_worth
        self.kept: list[Snapshot] = []
        self.shared_bytes = 0  # of thawed weights, which snapshots share
        self._writing: threading.Thread | None = None
        self._lost: list[Snapshot] = []  # on their way to a full disk

    # Memory and the temporary disk.

    def _used(self, *, on_disk: bool) -> int:
        own = sum(s.size for s in self.kept if s.state is not None and s.on_disk == on_disk)
        return own + (0 if on_disk else self.shared_bytes)

    def _budget(self, size: int, *, on_disk: bool) -> float:
        """The bytes that all snapshots there may take, when one of ``size`` is to be added."""
        used, loop = self._used(on_disk=on_disk), self._loop
        if on_disk:
            free = memory_budget.free_disk(memory_budget.temporary_folder())
        elif self._megabytes is not None:
            return self._megabytes * _MEGABYTE
        elif used + size <= _ALWAYS_FREE:
            return _ALWAYS_FREE
        else:
            free = memory_budget.free_memory()
        return memory_budget.SHARE * (min(loop.gather(free)) / loop.ranks + used)

    def why_no_room(self, size: int, *, needed: bool) -> str:
        """Empty if it fits. Beyond the user's budget, only one ``needed`` for undo goes to disk."""
        if size <= self._budget(size, on_disk=False):
            return ""
        takes = f"A snapshot takes {size / _MEGABYTE:,.1f} MB"
        if self._megabytes is not None and not (needed and self.kept):
            return (
                f"{takes}, and the budget is {self._megabytes:,g} MB. For undo, raise "
                "tw.Snapshots(megabytes=...)."
            )
        if size <= self._budget(size, on_disk=True):
            return ""
        return f"{takes}, more than a quarter of the free memory and of the free temporary disk."

    def add(self, snapshot: Snapshot, state: dict[str, Any]) -> str:
        """Keep ``snapshot`` with a copy of the live ``state``, or return why there is no room."""
        self._drop_lost()
        if why := self.why_no_room(snapshot.size, needed=snapshot.reason != "automatic"):
            return why
        snapshot.on_disk = snapshot.size > self._budget(snapshot.size, on_disk=False)
        if snapshot.size > _LARGE and self._megabytes is None:
            snapshot.on_disk |= snapshot.size <= self._budget(snapshot.size, on_disk=True)
        if not self._make_room(snapshot):
            return "The room for snapshots is taken by those that undo needs."
        if not snapshot.on_disk:
            with suppress(MemoryError, RuntimeError):  # torch's allocator raises the latter
                snapshot.state = copied(state)
        if snapshot.state is None:
            try:
                snapshot.state, snapshot.on_disk = memory_budget.copied_to_disk(state), True
            except (OSError, MemoryError, RuntimeError) as error:
                why = f"A snapshot could not be kept: {error}."
        if not (why := max(self._loop.gather(why))):
            self.kept.append(snapshot)
        return why

    def _make_room(self, new: Snapshot) -> bool:
        """Move others to disk, or drop them, until ``new`` fits. False if it cannot."""
        budget = self._budget(new.size, on_disk=new.on_disk)
        while len(self.kept) >= _MAX_SNAPSHOTS:
            self.remove(self._by_worth()[0])
        while self._used(on_disk=new.on_disk) + new.size > budget:
            rivals = [
                s for s in self._by_worth() if s.state is not None and s.on_disk == new.on_disk
            ]
            if not rivals:
                return False
            if not new.on_disk and self._move_to_disk(min(rivals, key=self.kept.index)):
                continue
            if new.reason == "automatic" and rivals[0].reason != "automatic":
                return False
            self.remove(rivals[0])
        return True

    def _move_to_disk(self, snapshot: Snapshot) -> bool:
        """Begin to move it out of memory. False if there is no room, or the user set a budget."""
        if self._megabytes is not None:
            return False
        if self._used(on_disk=True) + snapshot.size > self._budget(snapshot.size, on_disk=True):
            return False

        def write() -> None:
            try:
                snapshot.state = memory_budget.copied_to_disk(snapshot.state or {})
            except OSError:
                self._lost.append(snapshot)

        snapshot.on_disk = True
        self._in_background(write)
        return True

    def _drop_lost(self) -> None:
        """Drop the snapshots that any rank could not move to disk."""
        self.finish_writing()
        lost, self._lost = [self.kept.index(s) for s in self._lost if s in self.kept], []
        for snapshot in {self.kept[i] for each in self._loop.gather(lost) for i in each}:
            self.remove(snapshot)

    def remove(self, snapshot: Snapshot) -> None:
        self.kept.remove(snapshot)
        self._delete_file(snapshot)

    # Writing in the background.

    def _in_background(self, job: Callable[..., None], *arguments: Any) -> None:
        """Run ``job`` after the earlier ones. An executor would refuse it as the process exits."""
        earlier = self._writing

        def work() -> None:
            if earlier:
                earlier.join()
            job(*arguments)

        self._writing = threading.Thread(target=work, name="trainwidget", daemon=True)
        self._writing.start()

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and self._writing.is_alive()

    def finish_writing(self) -> None:
        if self._writing:
            self._writing.join()
            self._writing = None

    # The run's folder.

    def write_folder(self) -> None:
        """Save the first anchor and the last few, so that undo reaches back past a resume."""
        if (folder := self._loop.record.folder) is None:
            return
        anchors = [each for each in self.kept if each.reason == "anchor"]
        for old in anchors[1 : -_MAX_IN_FOLDER + 1]:
            self._drop_from_folder(old)
        for each in anchors[:1] + anchors[1:][-_MAX_IN_FOLDER + 1 :]:
            file = folder / _FOLDER / f"{each.step}-{each.events}-{each.mark:08x}.pt"
            if each.file == file or not each.state:
                continue
            if not (state := self._checkpointer.storable(each.state)):
                continue
            each.file, content = file, {name: getattr(each, name) for name in _STORED_FIELDS}
            if (writer := writer_in(folder)) and writer.link is self._loop.control:
                with writer.warn_on_failure("a snapshot"):
                    writer.claim.verify()
                    checkpoints.store_frozen(folder, state)
                    self._in_background(_write, writer, file, content | {"state": state})

    def trim_folder(self) -> None:
        """Keep only the latest files that fit in the budget of a finished run."""
        room_left = _FINISHED_FOLDER_BYTES
        for each in reversed([each for each in self.kept if each.file]):
            room_left -= each.size
            if room_left < 0:
                self._drop_from_folder(each)

    def _drop_from_folder(self, snapshot: Snapshot) -> None:
        if snapshot.state is None:  # the file is its only copy
            self.kept.remove(snapshot)
        self._delete_file(snapshot)

    def _delete_file(self, snapshot: Snapshot) -> None:
        file, snapshot.file = snapshot.file, None
        if file and not self._loop.rank and file.parent.parent == self._loop.record.folder:
            self._in_background(_delete, file)

    def read_folder(self, folder: Path) -> None:
        """List the snapshots of an earlier job. A state is read only when it is needed."""
        found: list[tuple[Path, dict[str, Any]]] = []
        for file in [] if self._loop.rank else sorted((folder / _FOLDER).glob("*.pt")):
            with suppress(storage.FolderError):
                content = checkpoints.read(file, verify=False, mmap=True)
                found.append((file, {n: content[n] for n in _STORED_FIELDS if n in content}))
        older = [Snapshot(**fields, file=file) for file, fields in self._loop.agree(found)]
        self.kept[:0] = sorted(older, key=lambda each: (each.step, each.events))

    def state_of(self, snapshot: Snapshot) -> dict[str, Any]:
        if snapshot.state is not None:
            return snapshot.state
        assert snapshot.file is not None
        folder, content = snapshot.file.parent.parent, checkpoints.read(snapshot.file, mmap=True)
        state: dict[str, Any] = checkpoints.with_frozen(folder, content)["state"]
        return {"samples": {}, "cool_down": {}} | state  # an earlier format had neither


def _write(writer: storage.Writer, file: Path, content: dict[str, Any]) -> None:
    """Write a snapshot's file, unless it would crowd out the checkpoints."""
    with writer.warn_on_failure("a snapshot"):
        if content["size"] > memory_budget.SHARE * memory_budget.free_disk(writer.path):
            raise OSError("it would take over a quarter of the free disk")
        file.parent.mkdir(exist_ok=True)
        checkpoints.write(file, content)


def _delete(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
