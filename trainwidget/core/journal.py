"""The journal: every intervention as plain data, and what each one means for a repeat.

An event is a JSON-ready dict with ``step``, ``kind``, ``source`` and the command's arguments.

Sources: ``code`` (a method call), ``control`` (the dashboard), ``interrupt``, ``replay``,
``rescue``, ``system`` (a re-run cell, a later run, exit), ``callback``, ``until`` (a plateau),
``schedule`` (a knob's, as it takes over), ``guard`` (an alarm) and ``max_time``.

A ``roll_back`` has ``undid``: how many of the events just before it were taken back. A change that
``is_as_before`` has set nothing: it marks where a trial of the present value began.

Kinds beyond the commands': ``skip_batch`` (a non-finite batch was left out), ``alarm`` (the loss
exploded or a graph outgrew its limit), ``reopen`` (the run was resumed from its folder) and
``disturbed`` (another thread had the random generators at the same time).
"""

from collections.abc import Sequence
from typing import Any

from .commands import CHANGES, LENGTHENINGS

Event = dict[str, Any]

DISTURBED = "other code ran beside the run, with the same random generators"
# A repeat of the run makes these events again by itself.
AUTOMATIC_SOURCES = frozenset({"callback", "until", "schedule"})


def is_undoable(event: Event) -> bool:
    return event["kind"] in CHANGES and event["source"] not in AUTOMATIC_SOURCES


def is_by_hand(event: Event) -> bool:
    """Whether it changed the training, and the same program would not make it again by itself."""
    is_change = event["kind"] in CHANGES or event["kind"] == "roll_back"
    return is_change and event["source"] in ("code", "control")


def is_out_of_time(events: Sequence[Event]) -> bool:
    """Whether the last stop was that of ``max_time``."""
    return next((e["source"] for e in reversed(events) if e["kind"] == "stop"), "") == "max_time"


class Undoable:
    """Finds the last undoable event, reading each once: a callback may add one at every step."""

    def __init__(self) -> None:
        self._found: tuple[Sequence[Event], int, list[int]] = ((), 0, [])

    def last_in(self, events: Sequence[Event]) -> int | None:
        journal, read, standing = self._found
        if journal is not events:
            read, standing = 0, []
        for index in (fresh := range(read, len(events))):
            if is_undoable(event := events[index]):
                standing.append(index)
            elif event["kind"] == "roll_back":
                standing = [each for each in standing if each < index - event["undid"]]
        self._found = events, fresh.stop, standing
        return standing[-1] if standing else None


def must_repeat(events: Sequence[Event], index: int) -> bool:
    """Whether a repeat of the run has to be told about this event to reach the same weights."""
    event = events[index]
    if event.get("is_as_before"):
        return False
    if event["kind"] == "stop" and event["source"] not in AUTOMATIC_SOURCES:
        # Going back, or resuming from a folder, cancels the stop before it.
        sequels = {*LENGTHENINGS, "undo", "rewind", "rescue", "switch", "reopen"}
        later = (each["kind"] for each in events[index + 1 :] if each["kind"] in sequels)
        if (sequel := next(later, None)) is None:
            return bool(event["source"] != "max_time")  # that was the clock's doing
        return sequel in LENGTHENINGS  # they count from the stop
    if event["kind"] == "roll_back":
        return event["source"] not in AUTOMATIC_SOURCES
    return event["kind"] in ("skip_batch", "drop_batch") or is_undoable(event)


def cut_at(events: Sequence[Event], step: int, *, keep_plan: bool = False) -> int:
    """How many events stay in a rewind to ``step``: those before any intervention made there.

    With ``keep_plan``, those made there stay up to the last one that is not a change of rate.
    """
    cut = next((i for i, e in enumerate(events) if e["step"] > step), len(events))
    there = [i for i in range(cut) if events[i]["step"] == step and _decides(events[i])]
    # A resume begins from a checkpoint, which has in it whatever was done at its step.
    reopened = max((i for i in range(cut) if events[i]["kind"] == "reopen"), default=-1)
    there = [i for i in there if i > reopened]
    planned = [i for i in there if events[i]["kind"] in CHANGES - {"set_lr"}]
    if keep_plan and planned:
        there = [i for i in there if i > planned[-1]]
    return there[0] if there else cut


def _decides(event: Event) -> bool:
    by_hand = event["source"] not in AUTOMATIC_SOURCES
    return by_hand and event["kind"] in CHANGES | {"stop", "skip_batch", "drop_batch", "alarm"}


def as_retraced(kept: Sequence[Event], retraced: Sequence[Event]) -> list[Event]:
    """The kept journal, less the changes that callbacks have yet to make again at its last step."""

    def is_automatic(event: Event) -> bool:
        return event["source"] in AUTOMATIC_SOURCES and event["kind"] in CHANGES

    made = sum(map(is_automatic, retraced))
    to_come = set([i for i, event in enumerate(kept) if is_automatic(event)][made:])
    return [event for i, event in enumerate(kept) if i not in to_come]
