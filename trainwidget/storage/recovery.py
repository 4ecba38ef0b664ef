"""The history of a run that resumes, even if its log is lost or damaged.

What the run did after its checkpoint stays as a branch, and the user is told of it.
"""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..core import branches, journal
from ..core.facts import Branch, Notice
from ..core.history import History
from ..core.journal import Event
from ..core.present.text import event_text
from ..core.record import Record
from . import files, log
from .log import Mark

_CUT_OFF = "cut off at step"  # begins the name of such a branch
_MOST_NAMED = 5  # lost changes, in a notice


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

    def load_into(self, record: Record, *, writes: bool = True) -> None:
        """Give this history to a record that stands at the resume's step. One rank ``writes``."""
        record.go_on_from(self.record)
        if not self.damage:
            loss = self._keep_later_steps(record)
            if writes:
                announce_loss(record, loss)
        elif writes:
            self._warn_of_damage(record)

    def _keep_later_steps(self, record: Record) -> Notice | None:
        """Give the record what the log holds beyond the mark, as branches. Say what that was."""
        step, cut, number = record.progress.step, len(record.events), record.branch_number
        if _last_trained(record.history) > step:  # the loop forks at its own checkpoint
            return None
        later = log.read_beyond(self.file.parent, self.record, self.mark)
        ours = next((each for each in later.branches if each.number == number), None)
        went_back = ""
        if ours and ours.whole is not None and ours.journal is not None:
            left = branches.current(later).name
            went_back = f'The run had gone back since its checkpoint, to the branch "{left}".'
            branches.switch(later, ours)
            later.history, later.events = ours.whole, ours.journal
        loss = None
        has_trained = _last_trained(later.history) > step
        if has_trained or any(map(journal.is_by_hand, later.events[cut:])):
            loss = keep_as_branch(later, step, cut)
            branches.swap_numbers(later, number, later.branch_number)  # it is the same line
        record.branches = later.branches
        if went_back:
            return Notice("warning", f"{loss.text} {went_back}" if loss else went_back)
        return loss

    def _warn_of_damage(self, record: Record) -> None:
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


def read_past(folder: Path, mark: Mark | None) -> Past:
    """The log up to ``mark``, as far as it can be read. Without a mark, all whole lines."""
    file = folder / files.LOG
    if mark is None:
        return Past(file, *log.read_whole_lines(folder, None))
    with suppress(files.FolderError):
        return Past(file, log.read_up_to(folder, mark), mark)
    if not file.exists():
        return Past(file, Record(), Mark(), "is missing")
    if file.stat().st_size < mark.length:
        return Past(file, *log.read_whole_lines(folder, mark.length), "is cut short")
    return Past(file, Record(), Mark(), "is damaged")  # at an unknown place


def keep_as_branch(record: Record, step: int, cut: int) -> Notice | None:
    """Fork a run that resumes at ``step`` with ``cut`` events, and say what it loses, if anything.

    The caller shortens the record's own curves and journal.
    """
    branches.fork(record, step, cut)
    *others, left = record.branches
    assert left.whole is not None
    end, lost = _last_trained(left.whole), [e for e in left.events if journal.is_by_hand(e)]
    left = replace(left, name=f"{_CUT_OFF} {end}")
    lines = _without_duplicates([*others, left])
    if lines[-1] is left:
        name = branches.unique(left.name, {each.name for each in lines[:-1]})
        kept = lines[-1] = replace(left, name=name)
    else:
        kept = next(each for each in reversed(lines) if _covers(each, left))
    record.branches = tuple(lines)
    if end <= step and not lost:
        return None
    parts = [f"{event_text(each)} at step {each['step']:,}" for each in lost]
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED - 1 :] = [f"{len(parts) - _MOST_NAMED + 1:,} more changes"]
    if end > step:
        parts.insert(0, f"steps {step + 1:,} to {end:,}" if end > step + 1 else f"step {end:,}")
    return Notice(
        "warning" if lost else "info",
        f"The run resumes from its checkpoint at step {step:,}, and loses what came after it: "
        f'{"; ".join(parts)}. That stays as the branch "{kept.name}".',
    )


def announce_loss(record: Record, loss: Notice | None) -> None:
    """Warn of lost changes. Lost steps are trained again, so they are only logged."""
    if loss is None:
        return
    if loss.level == "warning":
        record.warn(loss.text)
    else:
        record.notice = loss
        logging.getLogger("trainwidget").warning("%s", loss.text)
    record.output.write(loss.text + "\n")  # a later notice may take this one's place


def _last_trained(curves: History) -> int:
    """The last step with a rate, which every loop notes. Other curves may have any steps."""
    rates = curves.get("lr")
    return int(rates.steps[-1]) if rates else 0


def _without_duplicates(lines: list[Branch]) -> list[Branch]:
    """Drop each cut-off branch that another covers, since a job may be killed very often."""
    for each in [each for each in lines if each.name.startswith(_CUT_OFF)]:
        rest = [other for other in lines if other is not each]
        is_parent = any(other.parent_number == each.number for other in rest)
        if not is_parent and any(_covers(other, each) for other in rest):
            lines = rest
    return lines


def _covers(line: Branch, part: Branch) -> bool:
    """Whether ``line`` trains all that ``part`` does, with the same interventions.

    The curves are not compared, since on a GPU they differ in every run.
    """
    if line.whole is None or part.whole is None:
        return False
    end, own = _last_trained(part.whole), _decisions(part.journal or ())
    theirs = _decisions(line.journal or ())
    differs_later = all(event["step"] >= end for event in theirs[len(own) :])
    return _last_trained(line.whole) >= end and theirs[: len(own)] == own and differs_later


def _decisions(events: Sequence[Event]) -> list[Event]:
    return [each for each in events if journal.is_undoable(each) or each["kind"] == "roll_back"]
