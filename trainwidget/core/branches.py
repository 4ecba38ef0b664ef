"""The branches of a run, as a tree whose root is always the current one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from . import history
from .facts import Branch
from .journal import Event, is_undoable
from .present.text import knob_text, rate_text, words_for
from .record import Record


def name_of(events: Sequence[Event], taken: Iterable[str]) -> str:
    """By the last intervention, and where others have that too, by the last way back."""
    last = next((event for event in reversed(events) if _names_it(event)), None)
    name, taken = "main", set(taken)
    if last:
        name = (
            last["name"] if last["kind"] == "switch" else f"{_words(last)} at step {last['step']}"
        )
    if name in taken and (back := [e["step"] for e in events if "from_step" in e]):
        name = f"{name.partition(', again from')[0]}, again from step {back[-1]}"
    return unique(name, taken)


def unique(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} ({number})" for number in range(2, len(taken) + 3))
    return next(each for each in (name, *numbered) if each not in taken)


def _names_it(event: Event) -> bool:
    return is_undoable(event) or event["kind"] == "switch"


def _words(event: Event) -> str:
    match event["kind"]:
        case "set_lr":
            return f"lr {rate_text(event['lr'])}"
        case "set_knob":
            return f"{event['name']} {knob_text(event['value'])}"
        case "drop_samples":
            return f"{len(event['indices']):,} dropped"
        case "add_epochs":
            return f"+{event['epochs']} epochs"
        case "add_steps":
            return f"+{event['steps']} steps"
        case "add_phase":
            return f"phase {event['phase']['name']}"
        case "cool_down":
            return "cool down"
    return words_for(event)


def current(record: Record) -> Branch:
    curves, events = record.history, record.events
    name = name_of(events, (each.name for each in record.branches))
    return Branch(0, curves, events, name, None, record.branch_number, None, curves, events)


def hung(branch: Branch, parent: int, step: int, cut: int) -> Branch:
    """The branch as it parts from another, with which it shares ``cut`` events."""
    assert branch.whole is not None and branch.journal is not None
    tail, events = history.tail(branch.whole, step), branch.journal[cut:]
    return replace(branch, step=step, history=tail, events=events, parent_number=parent)


def cut_of(branch: Branch) -> int:
    return len(branch.journal or branch.events) - len(branch.events)


def fork(record: Record, step: int, cut: int) -> None:
    """The run is about to go back to ``step``, and its line so far becomes another branch."""
    root, others = current(record), record.branches
    number = record.branch_number = max(each.number for each in (root, *others)) + 1
    record.branches = (*_adopted(others, root.number, number, step), hung(root, number, step, cut))


def switch(record: Record, target: Branch) -> None:
    """``target`` is about to be the current one. The path between the two is turned round."""
    root, others = current(record), record.branches
    by_number, path = {each.number: each for each in (root, *others)}, [target]
    while (parent := path[-1].parent_number) is not None:
        path.append(by_number[parent])
    turned = {
        above.number: hung(above, below.number, below.step, cut_of(below))
        for below, above in pairwise(path)
    }
    rest = [turned.get(each.number, each) for each in (*others, root) if each is not target]
    for below in path[-2::-1]:
        assert below.parent_number is not None
        rest = _adopted(rest, below.parent_number, below.number, below.step)
    record.branch_number, record.branches = target.number, tuple(rest)


def swap_numbers(record: Record, one: int, other: int) -> None:
    swapped: dict[int | None, int] = {one: other, other: one}
    record.branch_number = swapped.get(record.branch_number, record.branch_number)
    record.branches = tuple(
        replace(
            each,
            number=swapped.get(each.number, each.number),
            parent_number=swapped.get(each.parent_number, each.parent_number),
        )
        for each in record.branches
    )


def _adopted(others: Iterable[Branch], old: int, new: int, step: int) -> list[Branch]:
    """Up to ``step`` the two are one, so what left the old one by then now leaves the new."""
    return [
        replace(each, parent_number=new)
        if each.parent_number == old and each.step <= step and each.number != new
        else each
        for each in others
    ]


def named(record: Record) -> tuple[Branch, ...]:
    """The others, with their parents' names. The current one's changes with each intervention."""
    others = record.branches
    names = {each.number: each.name for each in (current(record), *others)}
    return tuple(replace(each, parent=names.get(each.parent_number or 0)) for each in others)
