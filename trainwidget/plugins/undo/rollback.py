"""Rolling back: the weights and the optimizer return, and the data and the step count go on."""

from ...core.commands import Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.journal import CHANGES
from ..needs import AnyLoop, Borrowed
from ..plugin import Plugin
from .snapshot import Snapshot
from .snapshots import SnapshotKeeper


class RollBack(Plugin):
    def __init__(self, loop: AnyLoop, borrowed: Borrowed, snapshots: SnapshotKeeper) -> None:
        self._loop, self._record = loop, loop.record
        self._borrowed, self._snapshots = borrowed, snapshots

    def commands(self) -> dict[str, Handler]:
        return {"roll_back": Handler(self._replay, after_end=True)}

    def opened(self) -> None:
        planned = [each.command for each in self._loop.control.scheduled]
        self._snapshots.wanted = {each.args["to"] for each in planned if each.kind == "roll_back"}

    def _changes_before(self, snapshot: Snapshot) -> int:
        """At its own step. A replay finds the snapshot by this, whatever pauses were made."""
        events = self._record.events[: snapshot.events]
        return sum(
            e["step"] == snapshot.step and e["kind"] in {*CHANGES, "roll_back"} for e in events
        )

    def _replay(self, sent: Command) -> None:
        wanted = sent.args["to"], sent.args["after"]
        for snapshot in reversed(self._snapshots.on_line()):
            if (snapshot.step, self._changes_before(snapshot)) == wanted:
                return self.to(snapshot, sent.source)
        raise CommandError(f"There is no snapshot of step {wanted[0]:,} to roll back to.")

    def to(self, snapshot: Snapshot, source: str) -> None:
        record, store = self._record, self._snapshots.store
        backup = self._snapshots.backup()
        try:
            self._borrowed.roll_back(store.state_of(snapshot))
        except Exception as error:
            self._borrowed.roll_back(backup)
            raise CommandError(f"The run cannot go back, and is as it was: {error!r}") from error
        line = self._snapshots.on_line()
        for taken_back in line[line.index(snapshot) + 1 :] if snapshot in line else ():
            store.remove(taken_back)
        done = command("roll_back", source, to=snapshot.step, after=self._changes_before(snapshot))
        self._loop.control.note(done, undid=len(record.events) - snapshot.events)
        record.notice = None
