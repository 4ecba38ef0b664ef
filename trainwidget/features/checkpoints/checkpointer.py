"""The checkpoints in a run's folder: going on from one, and writing the next."""

import time
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import storage
from ...core import history
from ...core.facts import Best
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...storage import checkpoints, files, status
from ...storage.checkpoints import NotPlain, plain
from ...storage.recovery import Past
from ...torchutil import compat
from .cadence import Cadence
from .job import Job, Resumption

_KEEP_PLAIN = "Keep it to numbers, text, tensors, lists and dicts."


class Checkpointer(Plugin):
    """Loads and writes checkpoints. Without a ``state``, the folder has only the record."""

    def __init__(self, loop: Loop, state: LoopState | None, job: Job, cadence: Cadence) -> None:
        self._loop, self._state, self._job, self.cadence = loop, state, job, cadence
        self.keeps_weights = state is not None
        self._resumption: Resumption | None = None
        self._read_version: object = None  # of the file that it was read from
        self._saved_fingerprint: object = None
        self._saved_best: tuple[Path, Best | None] | None = None
        self._warnings: set[str] = set()

    def setup(self) -> None:
        self._description = self._job.describe()

    def check(self, folder: Path) -> None:
        """Raise if the run in the folder cannot be resumed. Change nothing."""
        file = folder / files.LATEST
        if not file.exists() and _has_not_begun(folder):
            return
        stat = file.stat() if file.exists() else None
        version = (stat.st_ino, stat.st_mtime_ns, stat.st_size) if stat else None
        if not (self._resumption and version and version == self._read_version):
            self._resumption = None  # so that two checkpoints are never in memory
            self._resumption, self._read_version = self._job.resumption(folder), version

    def load_history(self, folder: Path, *, resume: bool) -> Past | None:
        """Fill the record with the run so far, and return the part of the log that stays."""
        record = self._loop.record
        if resume:
            self.check(folder)
        if resumption := self._resumption:
            self._description = resumption.description(self._description)
            record.progress = resumption.progress
            resumption.past.load_into(record, writes=not self._loop.rank)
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
        """Read best.pt for a loop that has loaded its own checkpoint, which lacks them."""
        record, scores = self._loop.record, self._loop.scores
        own = scores.state_dict()
        if not (record.folder and record.best and own["weights"] is None):
            return
        with suppress(storage.FolderError):
            saved = storage.read_checkpoint(record.folder, files.BEST)
            if (saved["step"], saved["monitor"]) == (record.best.step, record.monitor):
                scores.load_state_dict(own | {"weights": saved["model"]})

    def write(self, writer: storage.Writer | None, *, must_succeed: bool) -> bool:
        """Write one unless nothing has changed. False if the state cannot be stored.

        Every rank calls it, and only rank 0 has a ``writer``. Unless it ``must_succeed``, a write
        that fails only warns.
        """
        loop, began = self._loop, time.perf_counter()
        self.cadence.begin()
        if self._state is None:
            return True
        now = self._fingerprint(self._state)
        if loop.agree(now == self._saved_fingerprint):
            return True
        loop.publish()
        if (state := self.storable(self._state.state_dict())) and writer:
            what = "the last checkpoint" if loop.control.ending else "a checkpoint"
            with nullcontext() if must_succeed else writer.warn_on_failure(what):
                self._write(writer, state)
                self._saved_fingerprint = now
        self.cadence.written(time.perf_counter() - began)
        return state is not None

    def _fingerprint(self, state: LoopState) -> object:
        """A value that differs whenever a new checkpoint would."""
        loop, record = self._loop, self._loop.record
        journal = len(record.events), len(record.branches)
        curves = history.cursor(record.history)  # a cell may have logged something
        at = asdict(loop.position), loop.control.ending, self._job.replaces_latest()
        return record.folder, journal, curves, at, compat.edit_count(state.weights.tensors())

    def _write(self, writer: storage.Writer, state: dict[str, Any]) -> None:
        record, control, scores = self._loop.record, self._loop.control, state["scores"]
        mark = writer.mark()  # which finds out if the folder is still ours
        checkpoints.store_frozen(folder := writer.path, state)
        if self._saved_best != (folder, record.best):
            if scores["weights"] is None:
                (folder / files.BEST).unlink(missing_ok=True)
            else:
                best = scores["best"] | {"monitor": record.monitor, "model": scores["weights"]}
                checkpoints.write(folder / files.BEST, best)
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
        # A divergence that nobody has seen must not replace the last healthy checkpoint.
        if record.diverged and not control.paused and (folder / files.LATEST).exists():
            checkpoints.write(folder / files.DIVERGED, content)
        else:
            checkpoints.write(folder / files.LATEST, content)
            (folder / files.DIVERGED).unlink(missing_ok=True)

    def storable(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """The state as plain data, or None if no resume could use it. Every rank calls it."""
        left_out: dict[str, NotPlain] = {}

        def leave_out(error: NotPlain) -> None:
            if not callable(error.value):  # a function is there again once it is rebuilt
                left_out[error.where] = error

        try:
            loose = {key: plain(state[key], key, leave_out) for key in self._job.loose_pieces}
            callbacks = dict(state.get("callbacks", {}))
            for key, own in list(callbacks.items()):
                try:
                    plain(own, "state_dict()")
                except NotPlain as error:
                    left_out[f"the state of the callback {key.partition(' ')[2]}"] = error
                    del callbacks[key]
            state = dict(plain(state | loose | {"callbacks": callbacks}, "state"))
        except NotPlain as error:
            self._warn_once(f"No checkpoint can be written: {error}. {_KEEP_PLAIN}")
            return None
        for what, why in left_out.items():
            cause = str(why).replace(what, "it")
            self._warn_once(f"Checkpoints leave out {what}: {cause}. {_KEEP_PLAIN}")
        self._left_out = sorted(left_out)
        if self._loop.ranks > 1:
            own = {key: state[key] for key in self._job.each_ranks_own if key in state}
            state["ranks"] = self._loop.gather(own)
        return state

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._loop.record.warn(text)


def _has_not_begun(folder: Path) -> bool:
    """Whether the folder has no steps, as when a job is killed before its first checkpoint."""
    try:
        return not (storage.holds_run(folder) and status.progress_in(folder).step)
    except storage.FolderError:
        return False
