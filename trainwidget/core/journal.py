"""The journal: every intervention as plain data, and what each one means for a repeat.

An event is a JSON-ready dict with ``step``, ``kind``, ``source`` and the command's arguments.

Sources: ``code`` (a method call), ``control`` (the dashboard), ``interrupt``, ``replay``,
``rescue``, ``system`` (a re-run cell, a later run, exit), ``callback``, ``until`` (a plateau)
and ``guard`` (an alarm).

Kinds beyond the commands': ``skip_batch`` (a non-finite batch was left out), ``alarm`` (the loss
exploded or a graph outgrew its limit) and ``reopen`` (the run was resumed from its folder).
"""

from collections.abc import Sequence
from typing import Any

Event = dict[str, Any]

# The commands that change what the training does.
CHANGES = frozenset({"set_lr", "set_knob", "next_phase", "add_epochs", "add_phase"})
# A repeat of the run makes these events again by itself.
AUTOMATIC_SOURCES = frozenset({"callback", "until"})


def is_undoable(event: Event) -> bool:
    return event["kind"] in CHANGES and event["source"] not in AUTOMATIC_SOURCES


def last_undoable(events: Sequence[Event]) -> int | None:
    return next((i for i in reversed(range(len(events))) if is_undoable(events[i])), None)


def must_repeat(events: Sequence[Event], index: int) -> bool:
    """Whether a repeat of the run has to be told about this event to reach the same weights."""
    event = events[index]
    if event["kind"] == "stop" and event["source"] not in AUTOMATIC_SOURCES:
        # Going back, or resuming from a folder, cancels the stop before it.
        sequels = {"add_epochs", "add_phase", "undo", "rewind", "rescue", "reopen"}
        later = (each["kind"] for each in events[index + 1 :] if each["kind"] in sequels)
        return next(later, None) in (None, "add_epochs", "add_phase")
    return event["kind"] == "skip_batch" or is_undoable(event)
