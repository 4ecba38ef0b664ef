"""The history for a resume. A log that is lost or damaged does not stand in its way."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.record import Record
from . import files, log
from .log import Mark


@dataclass(frozen=True)
class Past:
    """``record`` is the log up to ``mark``. ``damage`` says why that is not all of it."""

    file: Path
    record: Record
    mark: Mark
    damage: str = ""

    @property
    def last_step(self) -> int:
        curves = self.record.history
        return max((int(curves[name].steps[-1]) for name in curves if len(curves[name])), default=0)

    def hand_to(self, record: Record, *, writes: bool = True) -> None:
        """The record's progress is that of the resume. Its writer will cut the log."""
        record.go_on_from(self.record)
        if not (self.damage and writes):
            return
        kept, spare = "", self.file.with_name(self.file.name + ".damaged")
        with suppress(OSError):
            shutil.copyfile(self.file, spare)
            kept = f" The file is kept as {spare.name}."
        first, last = self.last_step + 1, record.progress.step
        lost = f"of steps {first:,} to {last:,}" if first <= last else f"after step {first - 1:,}"
        record.warn(
            f"{self.file} {self.damage}. The run goes on, but any curves and interventions {lost} "
            f"are missing from its history.{kept}"
        )


def past_of(folder: Path, mark: Mark | None) -> Past:
    """Without a ``mark``, as when the status is lost, every whole line counts."""
    file = folder / files.LOG
    if mark is None:
        return Past(file, *log.whole_lines(folder, None))
    with suppress(files.FolderError):
        return Past(file, log.restored(folder, mark), mark)
    if not file.exists():
        return Past(file, Record(), Mark(), "is missing")
    if file.stat().st_size < mark.length:
        return Past(file, *log.whole_lines(folder, mark.length), "is cut short")
    return Past(file, Record(), Mark(), "is damaged")  # and nothing says where
