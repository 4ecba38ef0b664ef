"""A watched run's folder: its history and journal. The checkpoints are the loop's own affair."""

from .. import storage
from ..core.commands import Command, CommandError
from ..core.control.control import Control
from ..core.control.handlers import Handler
from .options import Folder, IfExists


class Archive:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._writer: storage.Writer | None = None
        control.register("save", Handler(self._save, check=self._check, after_end=True))

    @property
    def is_kept(self) -> bool:
        """Then another process can send commands."""
        return self._writer is not None

    def claim(self, folder: Folder, if_exists: IfExists) -> None:
        """Take the folder. If it holds a run, the record goes on from that."""
        record, claim = self._control.record, storage.claim(folder, if_exists)
        try:
            self._writer = storage.Writer(claim, record, self._control)
            if claim.holds_run:
                record.progress = self._writer.take_over()
                record.note("reopen", "system")
        except BaseException:
            self._writer = None
            claim.release()
            raise

    def start(self) -> None:
        if self._writer is not None:
            self._writer.start()

    def end(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            assert self._control.ending is not None
            self._control.refresh()
            writer.end(self._control.ending)

    def _save(self, command: Command) -> None:
        """From now on the new folder is the one that is kept up to date."""
        earlier = self._writer
        try:
            self.claim(command.args["folder"], "error")
            self.start()
        except (OSError, storage.FolderError) as error:
            self._writer = earlier
            raise CommandError(str(error)) from error
        if earlier is not None:
            earlier.end()

    def _check(self, command: Command) -> None:
        storage.check_folder(command.args["folder"], "error")
