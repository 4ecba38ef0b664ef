"""Tying a run to a folder: checkpoints as it goes, ``save``, and going on from one."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import storage
from ...core.commands import Command, CommandError
from ...core.control.handlers import Handler
from ...core.every import due
from ...core.present.text import count_text
from ...core.record import Best, Progress
from ...core.replay import ScheduledCommand
from ...plugins.plugin import Plugin
from ...plugins.undo.timeline import Timeline
from ...storage import checkpoints, claims, files, log, status
from ...storage.checkpoints import NotPlain, plain
from ...storage.log import Mark
from ...storage.writer import writer_in
from ...torchutil import owners
from ..state import TrainState
from .resuming import Resumption, description_of

# Without checkpoint_every: at the ends of epochs, with this much training between two.
_LEAST_SECONDS, _LEAST_IN_WRITES, _MOST_SECONDS = 1.0, 20, 600.0
_STEPS_BETWEEN_AGREEMENTS = 20
_PLAIN = "Keep it to numbers, text, tensors, lists and dicts."


class Checkpointer(Plugin):
    """Building one checks the folder and changes nothing. Without ``writes`` it only resumes."""

    def __init__(
        self, loop: TrainState, script: Sequence[ScheduledCommand], *, writes: bool = True
    ) -> None:
        self._loop, self._script, self._writes = loop, script, writes
        self._writer: storage.Writer | None = None
        self._resumption: Resumption | None = None
        self._read_as: object = None
        self._saved: object = None  # what the last checkpoint was of
        self._saved_best: Best | bool | None = False
        self._journal: object = None
        self._epoch, self._saved_at, self._cost = 0, 0.0, 0.0
        self._told: set[str] = set()
        fit = loop.fit
        self._keeps = fit.folder is not None
        if fit.folder is None:
            return
        self._path = files.path_of(fit.folder)
        if writes:
            storage.check_folder(self._path, fit.if_exists)
        if fit.if_exists == "resume":
            if writes and storage.holds_run(self._path) and not self._is_about_to_be_free():
                storage.claim(self._path, "resume").release()
            self._read()

    def attach(self, timeline: Timeline) -> None:
        """Take the folder, once earlier runs on the model have stopped."""
        loop, fit = self._loop, self._loop.fit
        self._timeline, self._fit = timeline, description_of(loop)
        if self._writes:
            loop.control.register("save", Handler(self._save, self._refusal, self._check, True))
        if fit.folder is None:
            return
        claim = storage.claim(self._path, fit.if_exists) if self._writes else None
        try:
            if fit.if_exists == "resume":
                self._read()
            loop.record.name = str(fit.name or (claim.path if claim else self._path).name)
            if self._resumption:
                self._take_over(self._resumption)
            if claim:
                self._writer = storage.Writer(claim, loop.record, loop.control)
                if self._resumption:
                    self._writer.go_on_from(Mark(**self._resumption.checkpoint["log"]))
                self._writer.start()
        except BaseException:
            if claim:
                claim.release()
            raise

    @property
    def folder(self) -> Path | None:
        return self._writer.path if self._writer else None

    def abandon(self) -> None:
        """The run will not start after all."""
        if self._writer:
            self._writer.end("stopped")

    # Resuming.

    def _is_about_to_be_free(self) -> bool:
        writer, owner = writer_in(self._path), owners.owner_of(self._loop.config.model)
        return writer is not None and owner is not None and writer.link is owner.link

    def _read(self) -> None:
        file = self._path / files.LATEST
        if not file.exists() and self._has_not_begun():
            return
        facts = file.stat() if file.exists() else None
        read_as = facts and (facts.st_ino, facts.st_mtime_ns, facts.st_size)
        if self._resumption and read_as == self._read_as:
            return
        self._resumption = None  # so that two checkpoints are never in memory
        checkpoint = storage.read_checkpoint(self._path)
        if (ranks := len(checkpoint["state"].get("ranks", [0]))) != self._loop.ranks:
            raise storage.FolderError(
                f"The run in {self._path} was trained on {count_text(ranks, 'rank')}, and this one "
                f"has {self._loop.ranks}. Resume it on as many, or load its weights into a new run."
            )
        self._resumption = Resumption(self._loop, self._script, self._path, checkpoint)
        self._past = log.restored(self._path, Mark(**checkpoint["log"]))
        self._read_as = read_as

    def _has_not_begun(self) -> bool:
        """The job that made the folder may have been killed before its first checkpoint."""
        if not storage.holds_run(self._path):
            return True
        return not status.read(self._path).changes_since(self._path, None)["progress"].step

    def _take_over(self, resumption: Resumption) -> None:
        record, past = self._loop.record, self._past
        record.history, record.events, record.branches = past.history, past.events, past.branches
        record.progress = Progress(**resumption.checkpoint["progress"])
        self._fit = resumption.description()
        resumption.warn_of_options()

    # The loop's hooks.

    def opened(self) -> None:
        if resumption := self._resumption:
            self._resumption = None
            resumption.load()
            self._timeline.schedule_replay()
            resumption.lengthen()
        if writer := self._writer:
            try:
                writer.start()
            except (OSError, storage.FolderError) as error:
                self._writer = None
                self._loop.record.warn(
                    f"The run is no longer kept in {writer.path}: {error}. "
                    "run.save(another_folder) keeps it again."
                )

    def between_steps(self) -> None:
        if self._keeps and self._is_due():
            self._keep()

    def resting(self) -> None:
        if self._loop.control.paused:
            self._keep()

    def ending(self) -> None:
        if self._loop.control.ending != "failed":  # a failure leaves a step half done
            self.checkpoint()

    def closed(self) -> None:
        if self._writer:
            self._loop.control.refresh()
            self._writer.end(self._loop.control.ending)

    def _is_due(self) -> bool:
        loop, at = self._loop, self._loop.position
        epoch_ended, self._epoch = at.epoch != self._epoch, at.epoch
        if loop.record.events is not self._journal:  # at the start, and after a rewind
            return True
        if every := loop.fit.checkpoint_every:
            return due(every, step=at.step, epoch=at.epoch if epoch_ended else None)
        if not epoch_ended and loop.ranks > 1 and at.step % _STEPS_BETWEEN_AGREEMENTS:
            return False
        least = min(max(_LEAST_SECONDS, _LEAST_IN_WRITES * self._cost), _MOST_SECONDS)
        since = loop.timing.clock.now() - self._saved_at
        return loop.agree(since >= (least if epoch_ended else _MOST_SECONDS))

    def _keep(self) -> None:
        # While it retrains, the journal is not the final one.
        if not (self._loop.control.retraining or self._loop.control.ending):
            self.checkpoint()

    # Writing.

    def checkpoint(self) -> None:
        """Write one, unless nothing has changed since the last."""
        loop, writer = self._loop, self._writer
        if not self._keeps or loop.superseded:
            return
        self._journal = loop.record.events
        if loop.agree(self._saved == (now := self._situation())):
            return
        began = time.perf_counter()
        loop.publish()
        try:
            state, left_out = self._plain_state()  # every rank comes this far
            if writer:
                with writer.forgiving("a checkpoint"):
                    self._write(writer, state, left_out)
                    self._saved = now
        except NotPlain as obstacle:
            self._tell(f"No checkpoint can be written: {obstacle}. {_PLAIN}")
        self._saved_at, self._cost = loop.timing.clock.now(), time.perf_counter() - began

    def _situation(self) -> object:
        loop, model = self._loop, self._loop.config.model
        tensors = [*model.parameters(), *model.buffers()]
        edits = sum(each._version for each in tensors if not each.is_inference())
        journal = len(loop.record.events), len(loop.record.branches)
        return asdict(loop.position), journal, loop.control.ending, edits

    def _write(self, writer: storage.Writer, state: dict[str, Any], left_out: list[str]) -> None:
        loop, record = self._loop, self._loop.record
        stopped = loop.control.ending == "stopped"
        content = {
            "model": state["weights"]["model"],
            "progress": asdict(record.progress),
            "state": state,
            "job": plain(self._fit, "the job"),
            "log": asdict(writer.mark()),
            "stopped_itself": stopped and _last_stop_source(record.events) == "callback",
            "left_out": left_out,
        }
        self._write_best(writer.path, state["scores"])
        checkpoints.write(writer.path / files.LATEST, content)

    def _write_best(self, folder: Path, scores: dict[str, Any]) -> None:
        if (best := self._loop.record.best) is self._saved_best:
            return
        if scores["weights"] is None:
            (folder / files.BEST).unlink(missing_ok=True)
        else:
            content = {"model": scores["weights"], "monitor": self._loop.goal.name}
            checkpoints.write(folder / files.BEST, content | scores["best"])
        self._saved_best = best

    def _plain_state(self) -> tuple[dict[str, Any], list[str]]:
        state = self._loop.state_dict()
        left_out: list[str] = []

        def leave_out(obstacle: NotPlain, what: str) -> None:
            left_out.append(what)
            self._tell(f"Checkpoints leave out {what}: {obstacle}. {_PLAIN}")

        def leave_out_of_scheduler(obstacle: NotPlain) -> None:
            if not callable(obstacle.value):  # a function is there again once it is rebuilt
                leave_out(obstacle, "a part of the scheduler's state")

        rates, callbacks = state["rates"], {}
        rates["scheduler"] = plain(rates["scheduler"], "state_dict()", leave_out_of_scheduler)
        for key, own in state["callbacks"].items():
            try:
                callbacks[key] = plain(own, "state_dict()")
            except NotPlain as obstacle:
                leave_out(obstacle, f"the state of the callback {key.partition(' ')[2]}")
        return plain(state | {"callbacks": callbacks}, "state"), sorted(set(left_out))

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._loop.record.warn(text)

    # The command.

    def _refusal(self) -> str | None:
        if self._loop.superseded:
            return (
                "A later run has trained this model since, so this one's weights are gone. "
                "Its numbers can still be kept with run.history.to_csv(path)."
            )
        return None

    def _is_ours(self, sent: Command) -> bool:
        return self._writer is not None and self._writer.path == Path(sent.args["folder"])

    def _check(self, sent: Command) -> None:
        if not self._is_ours(sent) and not claims.is_vacant(Path(sent.args["folder"])):
            raise FileExistsError(
                f"{sent.args['folder']} exists, and nothing is overwritten. Give a new folder."
            )

    def _save(self, sent: Command) -> None:
        loop = self._loop
        if not self._is_ours(sent):
            try:
                writer = storage.Writer(
                    storage.claim(sent.args["folder"]), loop.record, loop.control
                )
                writer.start()
            except (OSError, storage.FolderError) as error:
                raise CommandError(f"The run was not saved: {error}") from None
            if self._writer:
                self._writer.end(loop.control.ending or "stopped")
            self._writer, self._saved, self._saved_best = writer, None, False
            loop.scores.keep_weights = self._keeps = True
        self.ending()


def _last_stop_source(events: Sequence[dict[str, Any]]) -> str | None:
    return next((e["source"] for e in reversed(events) if e["kind"] == "stop"), None)
