"""Commands: what a button, a method call and a replay all send to a loop."""

import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from . import checks
from .samples import checks as logged

MOST_TRIES = 32
CALLED_OFF = "A pause or a stop called off the retraining."
STOPPED = "Stop has called off the diagnosis."
SUPERSEDED = "A later run has trained this model since. Go on with that one, or start a new run."


class FolderError(RuntimeError):
    """A run's folder cannot be used: it is damaged, in use, too new, or of another run."""


class CommandError(RuntimeError):
    """A command cannot apply to the run as it is now."""


@dataclass(frozen=True)
class Command:
    kind: str
    args: Mapping[str, Any]
    source: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # What is not data, such as a phase's on_begin. It never leaves the process.
    attachment: Any = None


class Link(Protocol):
    """Carries commands to a loop, wherever it runs."""

    def submit(self, command: Command) -> Future[Any]:
        """Queue the command. The future is its acknowledgement. Never blocks."""

    def can_block(self) -> bool:
        """False where waiting for the loop would mean waiting for oneself."""

    def hold(self) -> AbstractContextManager[None]:
        """Keep the loop away from the model for the length of the block."""


def _phase(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        raise TypeError(f"phase={value!r} does not describe a phase. Give a tw.Phase.")
    return dict(value)


def _values(values: Any) -> list[checks.Scalar]:
    if not 2 <= len(checked := list(map(checks.scalar, checks.several(values)))) <= MOST_TRIES:
        raise ValueError(f"values={values!r} cannot be tried. Give a list of 2 to {MOST_TRIES}.")
    return checked


def _sample_kind(kind: Any) -> str:
    checks.choice("as", kind, ("png", "txt"))
    return str(kind)


_step = partial(checks.whole, "step", least=0)
_steps = partial(checks.whole, "steps")
_epochs = partial(checks.whole, "epochs")

_FLAGS = {"peak", "repeat"}  # left out unless they are set
# Each command's arguments, with the check that turns each into JSON-ready data.
ARGUMENTS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "pause": {},
    "resume": {},
    "stop": {},
    "advance": {"steps": _steps, "epochs": _epochs},
    "set_lr": {"lr": checks.rate, "peak": bool},
    "set_knob": {"name": str, "value": checks.scalar},
    "set_speed_limit": {"limit": checks.speed_limit},
    "next_phase": {},
    "add_epochs": {"epochs": _epochs},
    "add_steps": {"steps": _steps},
    "add_phase": {"phase": _phase},
    "undo": {},
    "rewind": {"step": _step, "repeat": bool},
    "rescue": {},
    "cool_down": {"steps": lambda steps: steps if steps is None else _steps(steps)},
    "drop_batch": {},
    "drop_samples": {"indices": checks.positions},
    "suspects": {"shown": partial(checks.whole, "shown", least=0)},  # how many get a portrait
    "roll_back": {"to": _step, "after": partial(checks.whole, "after", least=0)},
    "switch": {"name": str},
    "try_out": {"name": str, "values": _values, "steps": _steps, "epochs": _epochs},
    "find_lr": {},
    "diagnose": {},
    "log": {"values": logged.numbers, "count": partial(checks.amount, "count", zero=False)},
    "log_sample": {"name": logged.sample_name, "as": _sample_kind, "data": str},  # in base64
    "save": {"folder": str},
    "checkpoint": {},
    "reset_memory_counters": {},
}
LENGTHENINGS = ("add_epochs", "add_steps", "add_phase")
# The commands that change what the training does. They can be undone, and a replay repeats them.
CHANGES = frozenset(
    {"set_lr", "set_knob", "next_phase", "cool_down", "drop_samples", *LENGTHENINGS}
)


def arguments_in(event: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the command that an event of the journal records."""
    return {name: event[name] for name in ARGUMENTS.get(event["kind"], ()) if name in event}


def command(kind: str, source: str, *, attachment: Any = None, **args: Any) -> Command:
    """Build a command, refusing bad arguments at the call."""
    checks.choice("kind", kind, ARGUMENTS)
    wanted = ARGUMENTS[kind]
    lengths = {"steps", "epochs"} if kind in ("advance", "try_out") else set()
    if lengths and len(lengths & args.keys()) != 1:
        raise ValueError(f"{kind} takes one of steps and epochs, as in steps=10.")
    args = {name: value for name, value in args.items() if name not in _FLAGS or value}
    if (args.keys() ^ wanted.keys()) - lengths - _FLAGS:
        raise TypeError(f"{kind} takes {list(wanted)}, but was given {list(args)}.")
    checked = {name: wanted[name](value) for name, value in args.items()}
    return Command(kind, checked, source, attachment=attachment)
