"""Keeping a run in a folder: from its start or from ``save``, with its loop's checkpoints."""

import math
from pathlib import Path

from ... import storage
from ...core.commands import Command, CommandError
from ...core.control.handlers import Handler
from ...core.facts import State
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...storage import files, locks
from ...storage.writer import Writer, writer_in
from ...torchutil import owners
from ..options import RunOptions
from .checkpointer import Checkpointer


class RunFolder(Plugin):
    """Claims the folder and checkpoints to it. Every rank reads it, and rank 0 writes it."""

    def __init__(self, loop: Loop, checkpointer: Checkpointer, options: RunOptions) -> None:
        self._loop, self._checkpointer, self._options = loop, checkpointer, options
        self._writer: Writer | None = None
        loop.checkpoint = self._checkpoint_now
        self._has_folder = loop.record.attachable = options.folder is not None
        if options.folder is None:
            return
        path = self._path = files.path_of(options.folder)
        if loop.rank == 0:
            storage.check_folder(path, options.if_exists)
        if options.if_exists == "resume":
            writer, owner = writer_in(path), owners.owner_of(loop.model)
            # An earlier run of this model may hold the folder. It is about to be stopped.
            about_to_be_free = writer and owner and writer.link is owner.link
            if loop.rank == 0 and storage.holds_run(path) and not about_to_be_free:
                storage.claim(path, "resume").release()  # it raises if another job is writing
            checkpointer.check(path)

    def commands(self) -> dict[str, Handler]:
        return {
            "save": Handler(self._save, self._cannot_save, self._check_save, after_end=True),
            "checkpoint": Handler(lambda _: self._checkpoint_now()),
        }

    def setup(self) -> None:
        if not self._has_folder:
            return
        loop, options = self._loop, self._options
        claim = None if loop.rank else storage.claim(self._path, options.if_exists)
        path = claim.path if claim else self._path
        loop.record.name, loop.record.folder = str(options.name or path.name), path
        try:
            past = self._checkpointer.load_history(path, resume=options.if_exists == "resume")
            if claim:
                self._writer = Writer(claim, loop.record, loop.control)
                if past:
                    self._writer.resume(past.mark, past.record)
                self._writer.start()
        except BaseException:
            if claim:
                claim.release()
            raise

    def close(self, state: State | None) -> None:
        if self._writer:
            self._writer.end(state)

    def on_start(self) -> None:
        if writer := self._writer:
            try:
                writer.start()
            except (OSError, storage.FolderError) as error:
                self._writer = self._loop.record.folder = None
                self._loop.record.warn(
                    f"The run is no longer kept in {writer.path}: {error}. "
                    "run.save(another_folder) keeps it again."
                )

    def due(self, step: int) -> float:
        return self._checkpointer.cadence.next_step(step) if self._has_folder else math.inf

    def on_boundary(self) -> None:
        if self._has_folder and self._checkpointer.cadence.is_due():
            self._checkpoint_unless_ending()

    def on_pause(self) -> None:
        if self._loop.control.paused:
            self._checkpoint_unless_ending()

    def on_end(self) -> None:
        self._checkpoint(self._writer, must_succeed=False)

    def _checkpoint_unless_ending(self) -> None:
        if not self._loop.control.ending:  # the last one is about to be written
            self._checkpoint_now()

    def _checkpoint_now(self) -> None:
        if not self._loop.control.busy:  # in a rewind or a trial, the journal is not the final one
            self._checkpoint(self._writer, must_succeed=False)

    def _checkpoint(self, writer: Writer | None, *, must_succeed: bool) -> bool:
        """False if the state cannot be stored."""
        # A failure leaves a step half done.
        if not self._has_folder or self._loop.superseded or self._loop.control.ending == "failed":
            return True
        return self._checkpointer.write(writer, must_succeed=must_succeed)

    def teardown(self) -> None:
        self._loop.control.refresh()
        self.close(self._loop.control.ending)

    def _cannot_save(self) -> str | None:
        if self._loop.ranks > 1:
            return "A run on several ranks is saved from its start: give folder=."
        if self._loop.superseded and self._checkpointer.keeps_weights:
            return (
                "A later run has trained this model since, so this one's weights are gone. "
                "Its numbers can still be kept with run.history.to_csv(path)."
            )
        return None

    def _is_own_folder(self, sent: Command) -> bool:
        return self._loop.record.folder == Path(sent.args["folder"])

    def _check_save(self, sent: Command) -> None:
        if not self._is_own_folder(sent) and not locks.is_vacant(Path(sent.args["folder"])):
            raise FileExistsError(
                f"{sent.args['folder']} exists, and nothing is overwritten. Give a new folder."
            )

    def _save(self, sent: Command) -> None:
        """Write the run to the folder, which from now on is the one that is kept up to date."""
        loop = self._loop
        try:
            if self._writer and self._is_own_folder(sent):
                self._write_all(self._writer)
                return
            writer = self._start_writer_in(sent.args["folder"])
        except (OSError, storage.FolderError) as error:
            raise CommandError(
                f"The run was not saved in {sent.args['folder']}: {error}. It is as it was, and "
                "so is any earlier checkpoint."
            ) from None
        self.close(loop.control.ending or "stopped")
        self._writer = writer

    def _start_writer_in(self, folder: str) -> Writer:
        """Write the whole run to a new folder, or else leave that empty for another try."""
        record = self._loop.record
        writer = Writer(storage.claim(folder), record, self._loop.control)
        before = self._has_folder, record.folder
        try:
            writer.start()
            self._has_folder, record.folder = True, writer.path
            self._write_all(writer)
        except BaseException:
            self._has_folder, record.folder = before
            writer.discard()
            raise
        return writer

    def _write_all(self, writer: Writer) -> None:
        writer.flush()
        if not self._checkpoint(writer, must_succeed=True):
            raise storage.FolderError("its state holds more than tensors and plain data")
