"""The methods that change a training, written once for a run and for a replay."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast, runtime_checkable

from .checks import Scalar
from .commands import Command, command

T = TypeVar("T")


@runtime_checkable
class PhaseLike(Protocol):
    def _describe(self) -> dict[str, Any]: ...


def add_phase_command(phase: object, source: str) -> Command:
    if not isinstance(phase, PhaseLike):
        raise TypeError(f'add_phase takes a phase, such as tw.Phase("more", epochs=5): {phase!r}')
    return command("add_phase", source, attachment=phase, phase=phase._describe())  # noqa: SLF001


class Changes(Generic[T]):
    """A ``Run`` applies each of these now, and ``tw.at(step)`` plans it for that step."""

    _source: str  # for the journal

    def _send(self, change: Command) -> T:
        raise NotImplementedError

    def stop(self) -> T:
        """End the run. The weights and the history are kept."""
        return self._send(command("stop", self._source))

    def set_lr(self, lr: float | Sequence[float] | None, *, peak: bool = False) -> T:
        """Set the largest group's rate and keep the ratios, or give one rate per group.

        The next step uses exactly the typed rate, and the scheduler never sees it. From there the
        rate is typed × (schedule now ÷ schedule when typed). While the schedule rises, as in a
        warm-up, a raised rate is held until the schedule passes it: no step uses more than the
        higher of the typed rate and the planned peak. Where the schedule has ended, the typed rate
        is held. The dashboard draws the projected curve. For that a schedule's function is called
        ahead of time, and an error from it counts only when its step comes.

        One number sets the group with the largest rate, and the others keep their ratios. A rate
        that you write into ``optimizer.param_groups`` acts like a typed one, and is journalled if
        a cell writes it, or the run is paused or held. A rate held in a tensor is filled in place.

        With ``peak``, ``lr`` is not the next step's rate but the highest that the schedule reaches.
        None, as from a sweep that offers nothing, leaves the rate as it is.
        """
        if lr is None and self._source == "code":  # a replay has no use for None, and refuses it
            return cast(T, None)
        return self._send(command("set_lr", self._source, lr=lr, peak=peak))

    def set_knob(self, name: str, value: Scalar) -> T:
        """Turn a knob. Like a change of rate, it is in the journal and can be undone."""
        return self._send(command("set_knob", self._source, name=name, value=value))

    def cool_down(self, steps: int | None = None) -> T:
        """Let the rate fall in a line to zero, and finish. A paused run goes on for that.

        By default it takes a fifth of the steps so far, and never more than the run has left. A
        rate that is typed on the way calls it off. ``undo()`` returns to before it.
        """
        return self._send(command("cool_down", self._source, steps=steps))

    def next_phase(self) -> T:
        """End this phase now. The next starts with a new epoch."""
        return self._send(command("next_phase", self._source))

    def add_epochs(self, n: int) -> T:
        """Lengthen the current phase. An ended run goes on for ``n`` more epochs.

        On a finished or stopped run, ``add_epochs(n)`` completes ``n`` more epochs of the phase in
        which it ended, and any later phases follow. An epoch that was stopped half way is the first
        of the ``n``. ``add_steps(n)`` goes on with the batch that was next, and ``add_phase`` with
        the new phase in place of the rest. All reset the patience, and start from the last weights,
        even with ``restore_best``. None works once a later run has trained the model.
        """
        return self._send(command("add_epochs", self._source, epochs=n))

    def add_steps(self, n: int) -> T:
        """Like ``add_epochs``, in steps. An ended run goes on with the batch that was next."""
        return self._send(command("add_steps", self._source, steps=n))

    def add_phase(self, phase: PhaseLike) -> T:
        """Append a phase to the plan. An ended run goes on with it."""
        return self._send(add_phase_command(phase, self._source))

    def drop_samples(self, indices: Iterable[int]) -> T:
        """Train without the samples at these positions from the next step on. It can be undone.

        Their batches get smaller, so an epoch keeps its steps, and the schedule its course.
        """
        return self._send(command("drop_samples", self._source, indices=indices))
