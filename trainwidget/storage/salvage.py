"""The history for a resume. A log that is lost or damaged does not stand in its way."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core import branches, journal
from ..core.facts import Notice
from ..core.record import Record
from . import cut_off, files, log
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
        if not self.damage:
            loss = self._keep_the_rest(record)
            cut_off.tell(record, loss if writes else None)
        elif writes:
            self._tell_of_damage(record)

    def _keep_the_rest(self, record: Record) -> Notice | None:
        """Give the record what the log holds beyond the mark, as branches. Say what that was."""
        step, cut, number = record.progress.step, len(record.events), record.branch_number
        if cut_off.last_trained(record.history) > step:  # the loop forks at its own checkpoint
            return None
        later = log.continued(self.file.parent, self.record, self.mark)
        ours = next((each for each in later.branches if each.number == number), None)
        went_back = ""
        if ours and ours.whole is not None and ours.journal is not None:
            left = branches.current(later).name
            went_back = f'The run had gone back since its checkpoint, to the branch "{left}".'
            branches.switch(later, ours)
            later.history, later.events = ours.whole, ours.journal
        loss = None
        has_trained = cut_off.last_trained(later.history) > step
        if has_trained or any(map(journal.is_by_hand, later.events[cut:])):
            loss = cut_off.set_aside(later, step, cut)
            branches.swap_numbers(later, number, later.branch_number)  # it is the same line
        record.branches = later.branches
        if went_back:
            return Notice("warning", f"{loss.text} {went_back}" if loss else went_back)
        return loss

    def _tell_of_damage(self, record: Record) -> None:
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
