"""The run of ``tw.watch``, with ``log`` and the iterators."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from threading import get_ident
from typing import Any, TypeVar

from ...core import checks
from ...core.commands import CommandError
from ...core.control.handlers import Handler
from ...core.samples.checks import named_values, number
from ...features.config import note_batches
from .. import refusals
from ..handle import FrameworkRun, checked_count
from ..loop import Stopped, WatchedLoop
from .iterators import Iterators

T = TypeVar("T")


class WatchedRun(FrameworkRun):
    """The run of ``tw.watch``. Commands take effect in the iterators, or else in ``log``."""

    def __init__(self, loop: WatchedLoop) -> None:
        super().__init__(loop)
        assert isinstance(loop.state.driver, Iterators)
        self._iterators = loop.state.driver

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, count: float = 1, **named: Any
    ) -> None:
        """Chart numbers or one-element tensors, and let commands in. Call it after the step.

        A bare name is a ``train/`` series; for others write ``log({"valid/loss": value})``.
        ``count`` is the number of samples behind the values: their weight in a mean.

        As in other loggers, ``val_loss`` and ``val/loss`` are ``valid/loss`` too, and ``step``
        places the values at that step, unless their curve is past it.
        """
        loop = self._loop
        if get_ident() != loop.thread_id:
            raise CommandError(refusals.outside("log"))
        if values is not None:
            named = named_values(values, named)
        weight, given = checked_count(count), named.pop("step", None)
        at = None if given is None else int(number("step", given))
        for name, value in named.items():
            # A curve cannot hold every step, such as a count of tokens.
            loop.log_value(name, value, weight, at if at is None or 0 <= at < 2**31 else None)
        if not loop.boundaries.reach("log"):
            raise Stopped(loop)

    def steps(self, count: int, stop: int | None = None, /) -> Iterator[int]:
        """Like ``range(count)`` or ``range(first, stop)``. It lets the run rewind exactly.

        The loop may choose its batches by the step, or draw them from random generators.
        """
        return self._iterators.steps(_numbers(count, stop))

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield the training batches. It lets the run rewind exactly, and ends at Next phase.

        It has the ``len`` of ``data``, if that has one.
        """
        return self._batches(data, None)

    def enumerate(self, data: Iterable[T], start: int = 0) -> Iterator[tuple[int, T]]:
        """Like ``enumerate(run.batches(data), start)``, with an index that goes back too."""
        return self._batches(data, operator.index(start))

    def _batches(self, data: Iterable[Any], start: int | None) -> Iterator[Any]:
        note_batches(self._loop.record, data)
        items = self._iterators.batches(data, start)
        return _Sized(items, data) if isinstance(data, Sized) else items

    def epochs(self, count: int | None = None, stop: int | None = None) -> Iterator[int]:
        """Like ``range``, with a row for each epoch, and an end at Next phase.

        Without ``count`` it has the length given in ``phases``, or else no end of its own.
        """
        if count is None:
            return self._iterators.epochs(0, None)
        numbers = _numbers(count, stop)
        return self._iterators.epochs(numbers.start, len(numbers))

    def phases(self, phases: Sequence[str] | Mapping[str, int | None]) -> Iterator[str]:
        """Yield each phase's name. A dict also gives each one's epochs, for ``epochs()``."""
        own, lengths = self._iterators, _lengths(phases)
        self._loop.control.register({"next_phase": Handler(self._loop.cut_phase, own.cannot_cut)})
        return own.phases(lengths)


class _Sized(Iterator[Any]):
    """An iterator with the length of its data, for a progress bar."""

    def __init__(self, items: Iterator[Any], data: Sized) -> None:
        self._items, self._data = items, data

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __next__(self) -> Any:
        return next(self._items)

    def __len__(self) -> int:
        return len(self._data)


def _numbers(count: int, stop: int | None) -> range:
    if stop is None:
        return range(checks.whole("count", count))
    return range(checks.whole("count", count, least=0), checks.whole("stop", stop, least=0))


def _lengths(phases: Any) -> dict[str, int | None]:
    names = list(phases) if isinstance(phases, Mapping | list | tuple) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f'phases={phases!r} cannot be used. Give names, as in ["head", "all"], or names with '
            'their epochs, as in {"head": 3, "all": 10}.'
        )
    if len(set(names)) < len(names):
        raise ValueError(f"phases={names} repeats a name. Give each phase its own.")
    lengths = phases if isinstance(phases, Mapping) else dict.fromkeys(names)
    return {name: n if n is None else checks.whole(name, n) for name, n in lengths.items()}
