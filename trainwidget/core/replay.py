"""Commands planned for given steps: a replay, written by hand or read from a journal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from . import checks
from .commands import ARGUMENTS, Command, arguments_in, command
from .journal import DISTURBED, Event, must_repeat


@runtime_checkable
class PhaseLike(Protocol):
    def _describe(self) -> dict[str, Any]: ...


def add_phase_command(phase: object, source: str) -> Command:
    if not isinstance(phase, PhaseLike):
        raise TypeError(f'add_phase takes a phase, such as tw.Phase("more", epochs=5): {phase!r}')
    return command("add_phase", source, attachment=phase, phase=phase._describe())  # noqa: SLF001


@dataclass(frozen=True)
class ScheduledCommand:
    """A command and the step at which it is due."""

    step: int
    command: Command


def _skip_batch(step: int, source: str) -> ScheduledCommand:
    # Not sent to the loop: later commands wait behind it until the non-finite batch has come.
    return ScheduledCommand(step, Command("skip_batch", {}, source))


class at:
    """An intervention for ``replay=``, made after ``step`` steps: ``at(210).set_lr(3e-4)``.

    A journal cannot hold functions or data. For a phase that was added with ``on_begin``, ``data``
    or a scheduler other than a named one, ``replay=run.events`` is refused, and ``as_code()``
    writes ``...`` where you fill them in.
    """

    def __init__(self, step: int) -> None:
        self._step = checks.whole("step", step, least=0)

    def set_lr(self, lr: float | Sequence[float], *, peak: bool = False) -> ScheduledCommand:
        """Set the rate of the steps that follow."""
        return ScheduledCommand(self._step, command("set_lr", "replay", lr=lr, peak=peak))

    def set_knob(self, name: str, value: checks.Scalar) -> ScheduledCommand:
        """Turn a knob at this step."""
        return ScheduledCommand(self._step, command("set_knob", "replay", name=name, value=value))

    def next_phase(self) -> ScheduledCommand:
        """End the phase at this step."""
        return ScheduledCommand(self._step, command("next_phase", "replay"))

    def add_epochs(self, n: int) -> ScheduledCommand:
        """Lengthen the phase that is under way at this step."""
        return ScheduledCommand(self._step, command("add_epochs", "replay", epochs=n))

    def add_steps(self, n: int) -> ScheduledCommand:
        """Lengthen the phase that is under way at this step, by a number of steps."""
        return ScheduledCommand(self._step, command("add_steps", "replay", steps=n))

    def add_phase(self, phase: PhaseLike) -> ScheduledCommand:
        """Append a phase to the plan."""
        return ScheduledCommand(self._step, add_phase_command(phase, "replay"))

    def cool_down(self, steps: int | None = None) -> ScheduledCommand:
        """From this step the rate falls to zero, and the run finishes."""
        return ScheduledCommand(self._step, command("cool_down", "replay", steps=steps))

    def stop(self) -> ScheduledCommand:
        """End the run at this step."""
        return ScheduledCommand(self._step, command("stop", "replay"))

    def roll_back(self, to: int, after: int = 0) -> ScheduledCommand:
        """Take back the weights of step ``to``, ``after`` that many of the changes made there."""
        return ScheduledCommand(self._step, command("roll_back", "replay", to=to, after=after))

    def drop_batch(self) -> ScheduledCommand:
        """Pass over the next step's data without training on it."""
        return ScheduledCommand(self._step, command("drop_batch", "replay"))

    def drop_samples(self, indices: Iterable[int]) -> ScheduledCommand:
        """Train without the samples at these positions from this step on."""
        return ScheduledCommand(self._step, command("drop_samples", "replay", indices=indices))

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
