"""Rolling back: the weights and the optimizer return, and the data and the step count go on."""

import math
from typing import Any

from ...core.commands import CHANGES, Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.facts import Best
from ...core.present.charts import taken_back
from ...core.record import Record
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from .snapshots import SnapshotKeeper
from .store import Snapshot


class RollBack(Plugin):
    def __init__(self, loop: Loop, state: LoopState, snapshots: SnapshotKeeper) -> None:
        self._loop, self._record = loop, loop.record
        self._state, self._snapshots = state, snapshots

    def commands(self) -> dict[str, Handler]:
        return {"roll_back": Handler(self._replay, after_end=True)}

    def on_start(self) -> None:
        planned = [each.command for each in self._loop.control.scheduled]
        self._snapshots.wanted_steps = {x.args["to"] for x in planned if x.kind == "roll_back"}

    def _changes_before(self, snapshot: Snapshot) -> int:
        """How many changes at its own step it has. A replay finds it by that, despite pauses."""
        events = self._record.events[: snapshot.events]
        return sum(
            e["step"] == snapshot.step and e["kind"] in {*CHANGES, "roll_back"} for e in events
        )

    def _replay(self, sent: Command) -> None:
        wanted = sent.args["to"], sent.args["after"]
        for snapshot in reversed(self._snapshots.of_branch()):
            if (snapshot.step, self._changes_before(snapshot)) == wanted:
                return self.to(snapshot, sent.source)
        raise CommandError(f"There is no snapshot of step {wanted[0]:,} to roll back to.")

    def to(self, snapshot: Snapshot, source: str) -> None:
        record, store = self._record, self._snapshots.store
        backup = self._snapshots.backup()
        try:
            self._state.roll_back(state := store.state_of(snapshot))
        except Exception as error:
            self._state.roll_back(backup)
            raise CommandError(f"The run cannot go back, and is as it was: {error!r}") from error
        if snapshot in (own := self._snapshots.of_branch()):
            for later in own[own.index(snapshot) + 1 :]:
                store.remove(later)
        done = command("roll_back", source, to=snapshot.step, after=self._changes_before(snapshot))
        self._loop.control.note(done, undid=len(record.events) - snapshot.events)
        record.notice = None
        self._roll_back_best(snapshot, state)
        self._snapshots.take("anchor")  # no retraining could cross it

    def _roll_back_best(self, snapshot: Snapshot, state: dict[str, Any]) -> None:
        """Forget a best value, and its weights, from the steps that were rolled back."""
        record, scores = self._record, self._loop.scores
        if not record.best or record.best.step <= snapshot.step:
            return
        best = best_of(record)
        scores.load_state_dict(state["scores"])
        if best and best.step == snapshot.step:  # it was validated after the snapshot was taken
            scores.judge(best.value, epoch=best.epoch, step=best.step)


def best_of(record: Record) -> Best | None:
    """The best monitored value, of the steps that are still in the weights."""
    name, rows, gone = record.monitor, record.history.epochs, taken_back(record.events)
    if name.startswith("train/"):  # it is judged by its mean over an epoch
        points = [(row["step"], row[name]) for row in rows if name in row]
    elif series := record.history.get(name):
        points = list(zip(series.steps.tolist(), series.values.tolist(), strict=True))
    else:
        return None
    found: tuple[int, float] | None = None
    for step, value in points:
        is_gone = any(start < step <= end for start, end in gone)
        if math.isfinite(value) and not is_gone and (not found or record.beats(value, found[1])):
            found = step, value
    if found is None:
        return None
    epoch = 1 + sum(row["step"] < found[0] for row in rows)
    has_epochs = record.best is None or record.best.epoch > 0
    return Best(epoch if has_epochs else 0, *found)
