"""What a run did after the checkpoint that it resumes from. That stays as a branch, and is said."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..core import branches, journal
from ..core.facts import Branch, Notice
from ..core.history import History
from ..core.journal import Event
from ..core.present.text import event_text
from ..core.record import Record

_NAME = "cut off at step"
_MOST_NAMED = 5


def set_aside(record: Record, step: int, cut: int) -> Notice | None:
    """Fork a run that resumes at ``step`` with ``cut`` events, and say what it loses, if anything.

    The caller shortens the record's own curves and journal.
    """
    branches.fork(record, step, cut)
    *others, left = record.branches
    assert left.whole is not None
    end, lost = last_trained(left.whole), [e for e in left.events if journal.is_by_hand(e)]
    left = replace(left, name=f"{_NAME} {end}")
    lines = _without_duplicates([*others, left])
    if lines[-1] is left:
        kept = lines[-1] = replace(
            left, name=branches.unique(left.name, {x.name for x in lines[:-1]})
        )
    else:
        kept = next(each for each in reversed(lines) if _repeats(each, left))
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


def tell(record: Record, loss: Notice | None) -> None:
    """A lost change warns. Lost steps are trained again, which is routine, so they are logged."""
    if loss is None:
        return
    if loss.level == "warning":
        record.warn(loss.text)
    else:
        record.notice = loss
        logging.getLogger("trainwidget").warning("%s", loss.text)
    record.output.write(loss.text + "\n")  # a later notice may take this one's place


def last_trained(curves: History) -> int:
    """By the rate, which every loop notes at every step. Other curves may have any steps."""
    rates = curves.get("lr")
    return int(rates.steps[-1]) if rates else 0


def _without_duplicates(lines: list[Branch]) -> list[Branch]:
    """A job that is killed often keeps one such branch, and each that was steered apart."""
    for each in [each for each in lines if each.name.startswith(_NAME)]:
        rest = [other for other in lines if other is not each]
        is_parent = any(other.parent_number == each.number for other in rest)
        if not is_parent and any(_repeats(other, each) for other in rest):
            lines = rest
    return lines


def _repeats(line: Branch, part: Branch) -> bool:
    """Whether ``line`` trains all that ``part`` does, with the same interventions.

    The curves are not compared, since on a GPU they differ in every run.
    """
    if line.whole is None or part.whole is None:
        return False
    end, own = last_trained(part.whole), _decisions(part.journal or ())
    theirs = _decisions(line.journal or ())
    differs_later = all(event["step"] >= end for event in theirs[len(own) :])
    return last_trained(line.whole) >= end and theirs[: len(own)] == own and differs_later


def _decisions(events: Sequence[Event]) -> list[Event]:
    return [each for each in events if journal.is_undoable(each) or each["kind"] == "roll_back"]
