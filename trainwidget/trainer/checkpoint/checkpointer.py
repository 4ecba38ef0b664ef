"""The trainer's checkpoints in a run's folder: going on from one, and writing the next."""

import time
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import storage
from ...core import history
from ...core.facts import Best, Progress
from ...core.present.text import count_text
from ...plugins.plugin import Plugin
from ...plugins.protocols import AnyLoop, Checkpointer
from ...storage import checkpoints, files, frozen, salvage, status
from ...storage.checkpoints import NotPlain, plain
from ...storage.log import Mark
from ...torchutil import compat
from ...torchutil.frozen import frozen_in
from ...torchutil.optimizers import in_training_mode
from ...torchutil.tensors import copied
from ..state import TrainState
from .cadence import Cadence
from .resuming import Resumption, description_of
from .serialising import plain_state

_PLAIN = "Keep it to numbers, text, tensors, lists and dicts."
_EACH_RANKS_OWN = ("random", "data", "recorder", "callbacks")


class TrainerCheckpointer(Checkpointer, Plugin):
    keeps_weights = True

    def __init__(self, loop: AnyLoop, state: TrainState) -> None:
        self._loop, self._state = loop, state
        self._cadence = Cadence(loop, state.fit.checkpoint_every)
        self._resumption: Resumption | None = None
        self._read_as: object = None
        self._saved: object = None  # what the last checkpoint was of
        self._saved_best: tuple[Path, Best | None] | None = None
        self._told: set[str] = set()

    def attach(self) -> None:
        self._description = description_of(self._state)

    def check(self, folder: Path) -> None:
        file = folder / files.LATEST
        if not file.exists() and _has_not_begun(folder):
            return
        facts = file.stat() if file.exists() else None
        read_as = facts and (facts.st_ino, facts.st_mtime_ns, facts.st_size)
        if self._resumption and read_as == self._read_as:
            return
        self._resumption = None  # so that two checkpoints are never in memory
        checkpoint = storage.read_checkpoint(folder)
        if (ranks := len(checkpoint["state"].get("ranks", [0]))) != self._loop.ranks:
            raise storage.FolderError(
                f"The run in {folder} was trained on {count_text(ranks, 'rank')}, and this one "
                f"has {self._loop.ranks}. Resume it on as many, or load its weights into a new run."
            )
        self._resumption = Resumption(self._state, folder, checkpoint)
        self._past, self._read_as = salvage.past_of(folder, Mark(**checkpoint["log"])), read_as

    def take_over(self, folder: Path, *, resume: bool) -> Mark | None:
        record = self._loop.record
        if resume:
            self.check(folder)
        if resumption := self._resumption:
            record.progress = Progress(**resumption.checkpoint["progress"])
            self._past.hand_to(record, writes=not self._loop.rank)
            self._description = resumption.description()
            resumption.warn_of_options()
        if len(set(steps := self._loop.gather(record.progress.step))) > 1:
            raise ValueError(
                f"The ranks would resume from different steps, {steps}. Give a folder that all "
                "the machines share."
            )
        return self._past.mark if resumption else None

    def opened(self) -> None:
        resumption, self._resumption = self._resumption, None
        if resumption:
            resumption.load(self._loop.control)

    def is_due(self) -> bool:
        return self._cadence.is_due()

    def write(self, writer: storage.Writer | None, guard: AbstractContextManager[None]) -> bool:
        """Unless nothing has changed since the last."""
        loop, began = self._loop, time.perf_counter()
        self._cadence.journal, self._state.scores.keep_weights = loop.record.events, True
        if loop.agree(self._saved == (now := self._situation())):
            return True
        loop.publish()
        if (state := self.storable(self._state.state_dict())) and writer:
            with guard:
                self._write(writer, state)
                self._saved = now
        self._cadence.written(time.perf_counter() - began)
        return state is not None

    def _situation(self) -> object:
        record, model = self._loop.record, self._state.model
        edits = compat.edit_count([*model.parameters(), *model.buffers()])
        journal = len(record.events), len(record.branches)
        return (
            record.folder,
            asdict(self._state.position),
            journal,
            history.cursor(record.history),  # a cell may have logged something
            self._loop.control.ending,
            edits,
        )

    def _weights_to_use(self) -> dict[str, Any] | None:
        """A schedule-free optimizer trains at other weights than those that it gives."""
        if not in_training_mode(self._state.config.optimizer):
            return None
        with self._state.weights_to_use():
            return dict(copied(self._state.weights.of_model()))

    def _write(self, writer: storage.Writer, state: dict[str, Any]) -> None:
        record, scores = self._loop.record, state["scores"]
        stops = [event["source"] for event in record.events if event["kind"] == "stop"]
        content = {
            "model": self._weights_to_use() or state["weights"]["model"],
            "progress": asdict(record.progress),
            "state": state,
            "job": plain(self._description, "the job"),
            "log": asdict(writer.mark()),
            "stopped_itself": self._loop.control.ending == "stopped" and stops[-1:] == ["callback"],
            "left_out": self._left_out,
        }
        best = scores["best"] and scores["best"] | {"monitor": record.monitor}
        if self._loop.control.ending and any(frozen_in(state)):
            self._write_whole(writer.path, content, best, scores["weights"])
            return
        frozen.store(writer.path, state)
        if self._saved_best != (writer.path, record.best):
            if scores["weights"] is None:
                (writer.path / files.BEST).unlink(missing_ok=True)
            else:
                best = frozen.by_reference(best | {"model": scores["weights"]})
                checkpoints.write(writer.path / files.BEST, best)
            self._saved_best = writer.path, record.best
        checkpoints.write(writer.path / files.LATEST, frozen.by_reference(content))

    def _write_whole(
        self, folder: Path, content: dict[str, Any], best: Any, best_weights: Any
    ) -> None:
        """At the end, each file's "model" loads in plain PyTorch. Where it can, one is both."""
        self._saved_best = None
        same = best_weights is not None and _are_equal(best_weights, content["model"])
        whole = frozen.held_whole(content | (best if same else {}))
        checkpoints.write(folder / files.LATEST, whole)
        if best_weights is None:
            (folder / files.BEST).unlink(missing_ok=True)
        elif not (same and _linked(folder / files.LATEST, folder / files.BEST)):
            checkpoints.write(
                folder / files.BEST, frozen.held_whole(best | {"model": best_weights})
            )
        frozen.drop_copies(folder, whole)

    def storable(self, state: dict[str, Any]) -> dict[str, Any] | None:
        try:
            state, left_out = plain_state(state)
        except NotPlain as obstacle:
            self._tell(f"No checkpoint can be written: {obstacle}. {_PLAIN}")
            return None
        for what, why in left_out.items():
            self._tell(f"Checkpoints leave out {what}: {why}. {_PLAIN}")
        self._left_out = sorted(left_out)
        if self._loop.ranks > 1:
            state["ranks"] = self._loop.gather({key: state[key] for key in _EACH_RANKS_OWN})
        return state

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._loop.record.warn(text)


def _are_equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        dense = all(isinstance(each, Tensor) and not each.is_sparse for each in (a, b))
        return a is b or (dense and a.equal(b.cpu()))

    return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)


def _linked(file: Path, name: Path) -> bool:
    partial = name.with_name(name.name + files.PARTIAL)
    try:
        partial.hardlink_to(file)
    except OSError:  # not every file system has links
        return False
    partial.replace(name)
    return True


def _has_not_begun(folder: Path) -> bool:
    """The job that made the folder may have been killed before its first checkpoint."""
    return not (storage.holds_run(folder) and status.progress_in(folder).step)
