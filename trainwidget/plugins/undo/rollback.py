"""Rolling back: the weights and the optimizer return, and the data and the step count go on."""

import numpy as np

from ...core.commands import Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.facts import Best
from ...core.journal import CHANGES
from ...core.present.charts import taken_back
from ...core.record import Record
from ..plugin import Plugin
from ..protocols import AnyLoop, ExternalLoop
from .snapshot import Snapshot
from .snapshots import SnapshotKeeper


class RollBack(Plugin):
    def __init__(self, loop: AnyLoop, external: ExternalLoop, snapshots: SnapshotKeeper) -> None:
        self._loop, self._record = loop, loop.record
        self._external, self._snapshots = external, snapshots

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
            self._external.roll_back(store.state_of(snapshot))
        except Exception as error:
            self._external.roll_back(backup)
            raise CommandError(f"The run cannot go back, and is as it was: {error!r}") from error
        line = self._snapshots.on_line()
        for later in line[line.index(snapshot) + 1 :] if snapshot in line else ():
            store.remove(later)
        done = command("roll_back", source, to=snapshot.step, after=self._changes_before(snapshot))
        self._loop.control.note(done, undid=len(record.events) - snapshot.events)
        record.notice = None
        self._snapshots.take("anchor")  # no retraining could cross it
        if record.best and record.best.step > snapshot.step:
            record.best = best_of(record)


def best_of(record: Record) -> Best | None:
    """The lowest monitored value, of the steps that are still in the weights."""
    if (series := record.history.get(record.monitor)) is None:
        return None
    values = np.where(np.isfinite(series.values), series.values, np.inf)
    for start, end in taken_back(record.events):
        values[(series.steps > start) & (series.steps <= end)] = np.inf
    if not np.isfinite(values).any():
        return None
    step = int(series.steps[at := int(values.argmin())])
    epoch = 1 + sum(row["step"] < step for row in record.history.epochs)
    has_epochs = record.best is None or record.best.epoch > 0
    return Best(epoch * has_epochs, step, float(values[at]))
