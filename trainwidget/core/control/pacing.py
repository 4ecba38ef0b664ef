"""The commands that every loop has: pause, resume, advance, stop and the speed limit."""

from collections.abc import Callable

from ..commands import Command
from ..record import Record
from .handlers import Handler
from .state import RunState, RunUntil


def is_harmless_after_end(kind: str, record: Record) -> bool:
    """Whether an ended run ignores the command: a pause, a stop, or a repeat of its last resume."""
    if kind == "resume":
        return record.error is None and [e["kind"] for e in record.events[-1:]] == [kind]
    return kind in ("pause", "stop")


class Pacing:
    """The handlers of those commands."""

    def __init__(self, state: RunState, record: Record, note: Callable[[Command], None]) -> None:
        self._state, self._record, self._note = state, record, note

    def handlers(self, check_advance: Callable[[Command], None]) -> dict[str, Handler]:
        return {
            "pause": Handler(self._pause),
            "resume": Handler(self._resume),
            "advance": Handler(self._advance, check=check_advance),
            "stop": Handler(self._stop),
            "set_speed_limit": Handler(self._set_speed_limit),
        }

    def _pause(self, command: Command) -> None:
        if not self._state.paused:
            self._note(command)
        self._state.pause()

    def _resume(self, command: Command) -> None:
        if self._state.paused or self._state.until:
            self._note(command)
        self._go_on(None)

    def _advance(self, command: Command) -> None:
        ((unit, distance),) = command.args.items()
        counter = unit.removesuffix("s")
        goal = getattr(self._record.progress, counter) + distance
        self._note(command)
        self._go_on(RunUntil(lambda: getattr(self._record.progress, counter) >= goal))

    def _go_on(self, until: RunUntil | None) -> None:
        self._state.resume(until)
        if self._record.notice and self._record.notice.level == "alarm":
            self._record.notice = None

    def _stop(self, command: Command) -> None:
        self._note(command)
        self._state.end("stopped")

    def _set_speed_limit(self, command: Command) -> None:
        self._record.speed_limit = command.args["limit"]
        self._note(command)
