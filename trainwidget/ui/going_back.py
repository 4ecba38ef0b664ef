"""What the screen says about going back: where Undo and Redo lead, and the branches."""

import json
from collections.abc import Sequence
from typing import Any

from ..core import branches
from ..core.facts import Branch
from ..core.present import charts
from ..core.present.text import count_text, duration_text, event_text, value_texts
from ..core.record import Record

# These return to a step, which a loop that only rolls back cannot do.
_EXACT = ("rewind", "switch", "try_out")
_AFTER_GOING_BACK = ("pause", "switch", "set_speed_limit")


def has_control(record: Record, kind: str) -> bool:
    """Whether to show a control for the command. It may still be disabled."""
    return kind in record.commands and not (kind in _EXACT and record.way_back == "roll back")


def step_seconds(record: Record) -> float:
    """The seconds that retraining takes for a step, with no speed limit. 0 if none was timed."""
    free = 1 / record.speed if record.speed > 0 and not record.speed_limit else 0
    return float(f"{free or record.times.batch:.1e}")


def undo_text(record: Record) -> str:
    """Where Undo leads, and what that costs."""
    if (event := record.undo_to) is None:
        return "Go back to just before the last change"
    step, change = event["step"], event_text(event)
    start = max((each for each in record.snapshots if each <= step), default=step)
    if record.way_back == "roll back":
        return f"Roll the weights back to step {start:,}, before: {change}. The data goes on."
    text = f"Rewind to step {step:,}, before: {change}."
    if record.inexact:
        return f"Go back to step {step:,}, before: {change}. {record.inexact}"
    if start == step:
        return text
    seconds = (step - start) * step_seconds(record)
    time = f", in about {duration_text(seconds)}" if seconds >= 1 else ""
    return f"{text} It retrains {count_text(step - start, 'step')}{time}."


def _untracked_line(names: Sequence[str]) -> dict[str, str] | None:
    """The names that undo leaves, and the argument that takes them back too, to be pasted."""
    if not names:
        return None
    *first, last = names if len(names) <= 3 else [*names[:2], f"{len(names) - 2:,} more"]
    if first:
        listed = f"{', '.join(first)} and {last}"
        text = f"Undo leaves the variables {listed} as they are. To take them back too:"
    else:
        text = f"Undo leaves the variable {last} as it is. To take it back too:"
    return {"text": text, "code": f"state={json.dumps(list(names), ensure_ascii=False)}"}


def just_left(record: Record) -> Branch | None:
    """The branch that an undo or a rewind left, as long as nothing has been done since."""
    step, number = record.progress.step, record.branch_number
    last = next((e for e in reversed(record.events) if e["kind"] not in _AFTER_GOING_BACK), None)
    if not last or last["kind"] not in ("undo", "rewind") or last["step"] != step:
        return None
    left = (b for b in reversed(record.branches) if (b.parent_number, b.step) == (number, step))
    return next((b for b in left if b.number < number and b.journal is not None), None)


def ghosts(record: Record) -> list[dict[str, Any]]:
    """The other branches that are drawn, the latest first."""
    return [
        {"name": b.name, "color": charts.color_of(b), "headroom": charts.headroom_of(b, record)}
        for b in reversed(charts.ghosts_of(record))
    ]


def frame_fields(record: Record) -> dict[str, Any]:
    """What every frame says of going back. ``js/branches-types.d.ts`` has its shape."""
    event, commands = record.undo_to, record.commands
    can_undo = event and commands.get("undo", "") is None
    return {
        "forked": any(len(each.history) for each in record.branches),
        "undo": {"step": event["step"], "text": undo_text(record)} if event and can_undo else None,
        "untracked": _untracked_line(record.untracked),
        "snapshots": record.snapshots,
        "stepSeconds": step_seconds(record),
        "earliest": record.earliest,
        # For the commands that a click on a chart can send.
        "obstacles": {x: commands[x] for x in ("rewind", "set_lr") if has_control(record, x)},
    }


def branch_rows(record: Record) -> list[dict[str, Any]]:
    """The branches in the order in which they were made, so that none moves when it is clicked."""
    current = branches.current(record)
    trained = [each for each in branches.named(record) if len(each.history)]
    return [
        _row(record, each, each is current)
        for each in sorted([current, *trained], key=lambda b: (b.number >= 0, abs(b.number)))
    ]


def _row(record: Record, branch: Branch, is_current: bool) -> dict[str, Any]:
    obstacle = record.commands.get("switch", "This run cannot switch.")
    if branch.journal is None:
        obstacle = "Only its curves were saved."
    return {
        "name": branch.name,
        "color": charts.COLORS[0] if is_current else charts.color_of(branch),
        "current": is_current,
        "obstacle": obstacle,
        "cells": {
            "parent": branch.parent or "",
            "from step": "" if is_current else f"{branch.step:,}",
            "to step": f"{charts.last_step(branch.history):,}",
            **value_texts(branch.valid),
        },
    }
