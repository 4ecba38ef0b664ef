"""A loop's variables in a checkpoint or a snapshot of format 3, in the present form.

That format has every variable that had changed. Those that do not go back any more are named, and
the file keeps them, so a program that lists them in ``state=`` resumes exactly.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ...loop import format3
from ...loop.inspection import is_scalar
from ...loop.restoring import TAG
from .scope import UNBOUND, Scope


def upgraded(old: Mapping[str, Any], start: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
    """``start`` is the loop's state before it has loaded any, and the "counters" of the first."""
    new = {**start, "when": None, "data": old.get("data"), "untracked": [], "last": {}}
    new |= {part: dict(start[part]) for part in ("listed", "found", "numbers")}
    for key, value in start["numbers"].items():
        # In its first lap the epoch's number has not changed, and so is not in the file.
        is_target = key in scope.variables and scope.variables[key].is_target
        if is_target and _lap(old) is not None and value == _lap(start):
            new["numbers"][key] = _lap(old)
    own_states: dict[int, Any] = {}
    for key, node in _by_key(old["scopes"]):
        if (variable := scope.variables.get(key)) is None:
            continue
        states = {id(x): own for x, own in format3.own_states(node, variable.value)}
        own_states |= states
        is_number = type(node) is not tuple or (node[0] == "array" and node[2])
        if key in start["listed"]:
            in_place = not variable.is_assigned
            new["listed"][key] = format3.upgraded(node, start["listed"][key], in_place=in_place)
        elif is_number and (variable.value is UNBOUND or is_scalar(variable.value)):
            new["numbers"][key] = format3.upgraded(node, None)
        elif variable.is_listed and format3.is_whole(node):
            new["listed"][key] = format3.upgraded(node, None)
        elif not variable.is_carried:
            if format3.is_whole(node) and variable.is_read_after:
                new["last"][key] = format3.upgraded(node, None)
        elif not states and (format3.is_whole(node) or format3.attributes_in(node)):
            new["untracked"].append(variable.name)
    for key, each in start["found"].items():
        if (own := own_states.get(id(each["object"].value))) is not None:
            new["found"][key] = each | {"state": own}
    with_state = [k for k, x in start["listed"].items() if type(x) is dict and x[TAG] == "stateful"]
    named = {key for key, each in scope.variables.items() if each.is_listed}
    given = [key for key in with_state if key not in named]
    for key, (*_, own) in zip(given, old["listed"], strict=False):
        new["listed"][key] = start["listed"][key] | {"state": own}
    return new


def with_levels(state: dict[str, Any]) -> dict[str, Any]:
    """Where the loop had a ``range`` around the run's iterator, that says which lap it was in."""
    if (lap := _lap(state["variables"])) is None or "iterators" not in state:
        return state
    *outer, inner = state["iterators"]["levels"]
    levels = [*outer, inner | {"is_pinned": True, "next": lap + 1}]
    return state | {"iterators": state["iterators"] | {"levels": levels}}


def _lap(variables: Mapping[str, Any]) -> int | None:
    """The number that the loop's ``range`` had come to. A counter has what is left of it."""
    ranges = [each for each in variables.get("counters", ()) if len(each) == 3]
    return ranges[-1][0] - ranges[-1][2] if ranges else None


def _by_key(scopes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Its scopes are "<depth> <function>", "closure <function>" and "<module>.<name>"."""
    for scope, nodes in scopes.items():
        kind, _, function = scope.partition(" ")
        home = function if function else scope.rpartition(".")[0]
        if kind == "closure":
            home = function.rpartition(".<locals>")[0].rpartition(".")[2]
        for name, node in nodes.items():
            yield f"{home} {name}", node
            if name == "self" or scope == "given":  # the function, which may be a method
                yield from ((f"self self.{n}", x) for n, x in format3.attributes_in(node).items())
