"""Commands planned for given steps: a replay, written by hand or read from a journal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import checks
from .changes import Changes
from .commands import ARGUMENTS, Command, arguments_in, command
from .journal import DISTURBED, Event, must_repeat


@dataclass(frozen=True)
class ScheduledCommand:
    """A command and the step at which it is due."""

    step: int
    command: Command


def _skip_batch(step: int, source: str) -> ScheduledCommand:
    # Not sent to the loop: later commands wait behind it until the non-finite batch has come.
    return ScheduledCommand(step, Command("skip_batch", {}, source))


class at(Changes[ScheduledCommand]):
    """An intervention for ``replay=``, made after ``step`` steps: ``at(210).set_lr(3e-4)``.

    A journal cannot hold functions or data. For a phase that was added with ``on_begin``, ``data``
    or a scheduler other than a named one, ``replay=run.events`` is refused, and ``as_code()``
    writes ``...`` where you fill them in.
    """

    _source = "replay"

    def __init__(self, step: int) -> None:
        self._step = checks.whole("step", step, least=0)

    def _send(self, change: Command) -> ScheduledCommand:
        return ScheduledCommand(self._step, change)

    def roll_back(self, to: int, after: int = 0) -> ScheduledCommand:
        """Take back the weights of step ``to``, ``after`` that many of the changes made there."""
        return self._send(command("roll_back", "replay", to=to, after=after))

    def drop_batch(self) -> ScheduledCommand:
        """Pass over the next step's data without training on it."""
        return self._send(command("drop_batch", "replay"))

    def skip_batch(self) -> ScheduledCommand:
        """Expect a non-finite batch here: leave it out and go on without an alarm."""
        return _skip_batch(self._step, "replay")


def scheduled_from(event: Event, source: str) -> ScheduledCommand:
    step, kind = checks.whole("step", event["step"], least=0), event["kind"]
    if kind == "skip_batch":
        return _skip_batch(step, source)
    return ScheduledCommand(step, command(kind, source, **arguments_in(event)))


def read_replay(replay: Iterable[ScheduledCommand | Mapping[str, Any]]) -> list[ScheduledCommand]:
    """The commands of ``replay=``, in the order of their steps."""
    if isinstance(replay, str):
        raise TypeError("replay is text. Paste what as_code() prints into the call, as code.")
    items = [replay] if isinstance(replay, ScheduledCommand) else list(replay)
    for item in items:
        is_event = isinstance(item, Mapping) and {"step", "kind", "source"} <= item.keys()
        if not is_event and not isinstance(item, ScheduledCommand):
            raise TypeError(
                f"replay holds {item!r}. Give it run.events, or a list such as "
                "[tw.at(210).set_lr(3e-4)]."
            )
    events = [dict(item) for item in items if not isinstance(item, ScheduledCommand)]
    for event in events:
        known = [*ARGUMENTS, "skip_batch", "alarm", "reopen", "disturbed"]
        checks.choice("replay: kind", event["kind"], known)
    scheduled = [
        scheduled_from(e, "replay") for i, e in enumerate(events) if must_repeat(events, i)
    ]
    scheduled += [item for item in items if isinstance(item, ScheduledCommand)]
    return sorted(scheduled, key=lambda planned: planned.step)


def as_code(events: Sequence[Event]) -> str:
    """The journal as an argument for ``fit``."""
    lines = [
        f"    tw.at({planned.step}).{planned.command.kind}({_arguments(planned.command)}),\n"
        for planned in read_replay(events)
    ]
    steps = [event["step"] for event in events if event["kind"] == "disturbed"]
    doubt = f"# This run may not repeat: around step {steps[0]}, {DISTURBED}.\n" if steps else ""
    return doubt + (f"replay=[\n{''.join(lines)}]" if lines else "replay=[]")


def _arguments(command: Command) -> str:
    if command.kind != "add_phase":
        return ", ".join(f"peak={x!r}" if n == "peak" else repr(x) for n, x in command.args.items())
    fields = dict(command.args["phase"])
    parts = [repr(fields.pop("name"))]
    # A function or a dataset cannot be written out. The reader fills in the dots.
    parts += [f"{name}=..." for name in fields.pop("code", []) if name.isidentifier()]
    if until := fields.pop("until", None):
        parts.append(f"until=tw.Plateau({', '.join(_keywords(until))})")
    return f"tw.Phase({', '.join(parts + _keywords(fields))})"


def _keywords(fields: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in fields.items() if name.isidentifier()]
