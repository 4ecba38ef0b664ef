"""Where snapshots are kept: in memory, then in a temporary file, and in the run's folder."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ... import storage
from ...loop.loop import Loop
from ...storage import checkpoints, frozen
from ...storage.writer import writer_in
from ...torchutil import memory_budget
from ...torchutil.tensors import copied
from ..checkpoints.checkpointer import Checkpointer
from .snapshot import Snapshot

MOST = 64
MOST_IN_FOLDER = 16
FOLDER = "snapshots"
_MEGABYTE = 2**20
_TRIFLE = 32 * _MEGABYTE  # any machine has this much
_LARGE = 256 * _MEGABYTE  # such a snapshot goes straight to disk, if there is room
_FINISHED_FOLDER = 256 * _MEGABYTE
_FACTS = ("step", "events", "reach", "mark", "size", "place")


class SnapshotStore:
    """Every rank keeps the same ones, so whatever rests on the machine is agreed between them."""

    def __init__(
        self, loop: Loop, megabytes: float | None, by_worth: Callable[[], list[Snapshot]]
    ) -> None:
        self._loop, self._megabytes, self._by_worth = loop, megabytes, by_worth
        self.kept: list[Snapshot] = []
        self.shared_bytes = 0  # of thawed weights, which snapshots share
        self._writing: threading.Thread | None = None
        self._jobs: list[Callable[[], None]] = []
        self._lost: list[Snapshot] = []

    # Room.

    def _used(self, *, on_disk: bool) -> int:
        own = sum(s.size for s in self.kept if s.state is not None and s.on_disk == on_disk)
        return own + (0 if on_disk else self.shared_bytes)

    def _budget(self, size: int, *, on_disk: bool) -> float:
        used, loop = self._used(on_disk=on_disk), self._loop
        if on_disk:
            free = memory_budget.free_disk(memory_budget.temporary_folder())
        elif self._megabytes is not None:
            return self._megabytes * _MEGABYTE
        elif used + size <= _TRIFLE:
            return _TRIFLE
        else:
            free = memory_budget.free_memory()
        return memory_budget.SHARE * (min(loop.gather(free)) / loop.ranks + used)

    def why_no_room(self, size: int, *, needed: bool) -> str:
        """Beyond a budget that the user has set, only what an undo ``needed`` goes to disk."""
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
        """Copy the live state in, or say why there is no room."""
        self.settle()
        if why := self.why_no_room(snapshot.size, needed=snapshot.reason != "automatic"):
            return why
        snapshot.on_disk = snapshot.size > self._budget(snapshot.size, on_disk=False)
        if snapshot.size > _LARGE and self._megabytes is None:
            snapshot.on_disk |= snapshot.size <= self._budget(snapshot.size, on_disk=True)
        if not self._make_room(snapshot):
            return "The room for snapshots is taken by those that undo needs."
        why = ""
        try:
            with suppress(MemoryError, RuntimeError):  # torch's allocator raises the latter
                snapshot.state = None if snapshot.on_disk else copied(state)
            if snapshot.state is None:
                snapshot.state, snapshot.on_disk = memory_budget.copied_to_disk(state), True
        except (OSError, MemoryError, RuntimeError) as error:
            why = f"A snapshot could not be kept: {error}."
        if not (why := max(self._loop.gather(why))):
            self.kept.append(snapshot)
        self.set_going()
        return why

    def _make_room(self, new: Snapshot) -> bool:
        budget = self._budget(new.size, on_disk=new.on_disk)
        while True:
            crowded = len(self.kept) >= MOST
            if not crowded and self._used(on_disk=new.on_disk) + new.size <= budget:
                return True
            rivals = [
                each
                for each in self._by_worth()
                if crowded or (each.state is not None and each.on_disk == new.on_disk)
            ]
            if not rivals:
                return False
            # The oldest goes to disk, where a rewind still finds it.
            oldest = min(rivals, key=self.kept.index)
            if not (crowded or new.on_disk) and self._spill(oldest):
                continue
            if new.reason == "automatic" and rivals[0].reason != "automatic" and not crowded:
                return False
            self.remove(rivals[0])

    def _spill(self, snapshot: Snapshot) -> bool:
        if self._megabytes is not None:
            return False
        budget = self._budget(snapshot.size, on_disk=True)
        if self._used(on_disk=True) + snapshot.size > budget:
            return False

        def write() -> None:
            try:
                snapshot.state = memory_budget.copied_to_disk(snapshot.state or {})
            except OSError:
                self._lost.append(snapshot)

        snapshot.on_disk = True
        self._jobs.append(write)
        return True

    def remove(self, snapshot: Snapshot) -> None:
        self.kept.remove(snapshot)
        self._unlink(snapshot)

    # The background.

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and self._writing.is_alive()

    def set_going(self) -> None:
        jobs, self._jobs, before = self._jobs, [], self._writing

        def work() -> None:
            for job in [before.join, *jobs] if before else jobs:
                job()

        if jobs:
            self._writing = threading.Thread(target=work, name="trainwidget", daemon=True)
            self._writing.start()

    def finish_writing(self) -> None:
        self.set_going()
        if self._writing:
            self._writing.join()
            self._writing = None

    def settle(self) -> None:
        """A full disk costs the snapshots that were on their way to it."""
        self.finish_writing()
        lost, self._lost = [self.kept.index(s) for s in self._lost if s in self.kept], []
        for snapshot in {self.kept[i] for each in self._loop.gather(lost) for i in each}:
            self.remove(snapshot)

    # The run's folder.

    def persist(self, checkpointer: Checkpointer) -> None:
        """The start and the moments before changes, so that undo reaches back past a resume."""
        if (folder := self._loop.record.folder) is None:
            return
        anchors = [each for each in self.kept if each.reason == "anchor"]
        for old in anchors[1 : -MOST_IN_FOLDER + 1]:
            if old.state is None:
                self.remove(old)
            self._unlink(old)
        for each in anchors[:1] + anchors[1:][-MOST_IN_FOLDER + 1 :]:
            file = folder / FOLDER / f"{each.step}-{each.events}-{each.mark:08x}.pt"
            if each.file != file and each.state and (state := checkpointer.storable(each.state)):
                each.file, facts = file, {name: getattr(each, name) for name in _FACTS}
                if (writer := writer_in(folder)) and writer.link is self._loop.control:
                    with writer.forgiving("a snapshot"):
                        writer.claim.verify()
                        frozen.store(folder, state)
                        content = facts | {"state": frozen.by_reference(state)}
                        self._jobs.append(partial(_write, writer, file, content))
        self.set_going()

    def trim_folder(self) -> None:
        """A finished run keeps the latest that fit its budget."""
        room_left = _FINISHED_FOLDER
        for each in reversed([each for each in self.kept if each.file]):
            if (room_left := room_left - each.size) < 0:
                self._unlink(each) if each.state else self.remove(each)

    def _unlink(self, snapshot: Snapshot) -> None:
        file, snapshot.file = snapshot.file, None
        if file and not self._loop.rank and file.parent.parent == self._loop.record.folder:
            self._jobs.append(partial(_remove, file))

    def read_folder(self, folder: Path) -> None:
        """Each file is read only once it is gone back to."""
        found = [] if self._loop.rank else sorted((folder / FOLDER).glob("*.pt"))
        facts: list[tuple[Path, dict[str, Any]]] = []
        for file in found:
            with suppress(storage.FolderError):
                content = checkpoints.read(file, verify=False, mmap=True)
                facts.append((file, {name: content[name] for name in _FACTS if name in content}))
        older = [Snapshot(**each, file=file) for file, each in self._loop.agree(facts)]
        self.kept[:0] = sorted(older, key=lambda each: (each.step, each.events))

    def state_of(self, snapshot: Snapshot) -> dict[str, Any]:
        if snapshot.state is not None:
            return snapshot.state
        assert snapshot.file is not None
        content = checkpoints.read(snapshot.file, mmap=True)
        state: dict[str, Any] = frozen.resolved(snapshot.file.parent.parent, content)["state"]
        return {"samples": {}, "cool_down": {}} | state  # an earlier format had neither


def _write(writer: storage.Writer, file: Path, content: dict[str, Any]) -> None:
    """The checkpoints have the first claim on the disk."""
    with writer.forgiving("a snapshot"):
        if content["size"] > memory_budget.SHARE * memory_budget.free_disk(writer.path):
            raise OSError("it would take over a quarter of the free disk")
        file.parent.mkdir(exist_ok=True)
        checkpoints.write(file, content)


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
