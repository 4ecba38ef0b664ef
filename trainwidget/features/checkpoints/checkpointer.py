"""The checkpoints in a run's folder: going on from one, and writing the next."""

import time
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import storage
from ...core import history
from ...core.facts import Best
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...storage import checkpoints, files, frozen, status
from ...storage.checkpoints import NotPlain, plain
from ...storage.salvage import Past
from ...torchutil import compat
from .cadence import Cadence
from .job import Job, Resumption

_PLAIN = "Keep it to numbers, text, tensors, lists and dicts."


class Checkpointer(Plugin):
    """Without a ``state``, the folder keeps the record alone."""

    def __init__(self, loop: Loop, state: LoopState | None, job: Job, cadence: Cadence) -> None:
        self._loop, self._state, self._job, self.cadence = loop, state, job, cadence
        self.keeps_weights = state is not None
        self._resumption: Resumption | None = None
        self._read_as: object = None
        self._saved: object = None  # what the last checkpoint was of
        self._saved_best: tuple[Path, Best | None] | None = None
        self._told: set[str] = set()

    def setup(self) -> None:
        self._description = self._job.describe()

    def check(self, folder: Path) -> None:
        """Raise if the run in the folder cannot be resumed. Change nothing."""
        file = folder / files.LATEST
        if not file.exists() and _has_not_begun(folder):
            return
        facts = file.stat() if file.exists() else None
        read_as = facts and (facts.st_ino, facts.st_mtime_ns, facts.st_size)
        if not (self._resumption and read_as and read_as == self._read_as):
            self._resumption = None  # so that two checkpoints are never in memory
            self._resumption, self._read_as = self._job.resumption(folder), read_as

    def take_over(self, folder: Path, *, resume: bool) -> Past | None:
        """Fill the record with the run so far, and return the part of the log that stays."""
        record = self._loop.record
        if resume:
            self.check(folder)
        if resumption := self._resumption:
            self._description = resumption.description(self._description)
            record.progress = resumption.progress
            resumption.past.hand_to(record, writes=not self._loop.rank)
        if len(set(steps := self._loop.gather(record.progress.step))) > 1:
            raise ValueError(
                f"The ranks would resume from different steps, {steps}. Give a folder that all "
                "the machines share."
            )
        return resumption.past if resumption else None

    def on_start(self) -> None:
        resumption, self._resumption = self._resumption, None
        if resumption:
            resumption.load(self._loop.control)
            self._load_best_weights()

    def _load_best_weights(self) -> None:
        """A loop that has loaded a checkpoint of its own knows only the best value."""
        record, scores = self._loop.record, self._loop.scores
        own = scores.state_dict()
        if not (record.folder and record.best and own["weights"] is None):
            return
        with suppress(storage.FolderError):
            saved = storage.read_checkpoint(record.folder, files.BEST)
            if (saved["step"], saved["monitor"]) == (record.best.step, record.monitor):
                scores.load_state_dict(own | {"weights": saved["model"]})

    def write(self, writer: storage.Writer | None, guard: AbstractContextManager[None]) -> bool:
        """Every rank calls it, and one has the writer. False if the state cannot be stored."""
        loop, began = self._loop, time.perf_counter()
        self.cadence.begin()
        if self._state is None or loop.agree(self._saved == (now := self._situation(self._state))):
            return True
        loop.publish()
        if (state := self.storable(self._state.state_dict())) and writer:
            with guard:
                self._write(writer, state)
                self._saved = now
        self.cadence.written(time.perf_counter() - began)
        return state is not None

    def _situation(self, state: LoopState) -> object:
        loop, record = self._loop, self._loop.record
        journal = len(record.events), len(record.branches)
        curves = history.cursor(record.history)  # a cell may have logged something
        at = asdict(loop.position), loop.control.ending, self._job.replaces_latest()
        return record.folder, journal, curves, at, compat.edit_count(state.weights.tensors())

    def _write(self, writer: storage.Writer, state: dict[str, Any]) -> None:
        record, control, scores = self._loop.record, self._loop.control, state["scores"]
        mark = writer.mark()  # which finds out if the folder is still ours
        frozen.store(folder := writer.path, state)
        if self._saved_best != (folder, record.best):
            if scores["weights"] is None:
                (folder / files.BEST).unlink(missing_ok=True)
            else:
                best = scores["best"] | {"monitor": record.monitor, "model": scores["weights"]}
                checkpoints.write(folder / files.BEST, frozen.by_reference(best))
            self._saved_best = folder, record.best
        if not self._job.replaces_latest() and (folder / files.LATEST).exists():
            return
        stops = [event["source"] for event in record.events if event["kind"] == "stop"]
        content = {
            "model": self._job.weights_to_use() or state["weights"]["model"],
            "progress": asdict(record.progress),
            "state": state,
            "job": plain(self._description, "the job"),
            "log": asdict(mark),
            "stopped_itself": control.ending == "stopped" and stops[-1:] == ["callback"],
            "left_out": self._left_out,
        }
        # Ruins that nobody has seen must not take the place of the last healthy checkpoint.
        is_ruin = record.diverged and not control.paused and (folder / files.LATEST).exists()
        name = files.DIVERGED if is_ruin else files.LATEST
        checkpoints.write(folder / name, frozen.by_reference(content))
        if not is_ruin:
            (folder / files.DIVERGED).unlink(missing_ok=True)

    def storable(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """A state as plain data, if a resumed run could use it. Every rank calls it."""
        left_out: dict[str, NotPlain] = {}

        def leave_out(obstacle: NotPlain) -> None:
            if not callable(obstacle.value):  # a function is there again once it is rebuilt
                left_out[obstacle.where] = obstacle

        try:
            loose = {key: plain(state[key], key, leave_out) for key in self._job.loose_pieces}
            callbacks = dict(state.get("callbacks", {}))
            for key, own in list(callbacks.items()):
                try:
                    plain(own, "state_dict()")
                except NotPlain as obstacle:
                    left_out[f"the state of the callback {key.partition(' ')[2]}"] = obstacle
                    del callbacks[key]
            state = dict(plain(state | loose | {"callbacks": callbacks}, "state"))
        except NotPlain as obstacle:
            self._tell(f"No checkpoint can be written: {obstacle}. {_PLAIN}")
            return None
        for what, why in left_out.items():
            self._tell(f"Checkpoints leave out {what}: {str(why).replace(what, 'it')}. {_PLAIN}")
        self._left_out = sorted(left_out)
        if self._loop.ranks > 1:
            own = {key: state[key] for key in self._job.each_ranks_own if key in state}
            state["ranks"] = self._loop.gather(own)
        return state

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._loop.record.warn(text)


def _has_not_begun(folder: Path) -> bool:
    """The job that made the folder may have been killed before its first checkpoint."""
    try:
        return not (storage.holds_run(folder) and status.progress_in(folder).step)
    except storage.FolderError:
        return False
