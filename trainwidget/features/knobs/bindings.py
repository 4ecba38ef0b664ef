"""A knob as wired to one run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from .knob import Course, Knob, fitted


class KnobBinding:
    """Only ``checked`` is called off the loop's thread."""

    view: KnobStatus  # its value is ignored
    schedule: Mapping[str | None, Course] = {}  # by phase, or by None for the whole run

    def checked(self, value: Scalar) -> Scalar:
        return fitted(self.view, value)

    def read(self) -> Scalar:
        raise NotImplementedError

    def write(self, value: Scalar) -> None:
        raise NotImplementedError

    def turn(self, value: Scalar) -> None:
        """A command's ``write``, as against one that restores a state."""
        self.write(value)

    def remember(self) -> None:
        """Note how things are, for ``put_back``."""
        self._found = self.read()

    def put_back(self) -> None:
        self.write(self._found)


class UserKnob(KnobBinding):
    def __init__(self, knob: Knob, note: str = "") -> None:
        self._knob, self.view = knob, replace(knob._view, note=note)  # noqa: SLF001
        self.schedule = knob._schedule  # noqa: SLF001

    def read(self) -> Scalar:
        return checks.scalar(self._knob.value)

    def write(self, value: Scalar) -> None:
        self._knob._set(value)  # noqa: SLF001


def by_name(bindings: Iterable[KnobBinding]) -> dict[str, KnobBinding]:
    named: dict[str, KnobBinding] = {}
    for binding in bindings:
        if named.setdefault(binding.view.name, binding) is not binding:
            raise ValueError(f"Two knobs are called {binding.view.name!r}. Give each its own name.")
    return named


class UserKnobs:
    """The user's own knobs, which the data may read."""

    def __init__(self, knobs: Iterable[object]) -> None:
        self._knobs = {each.name: UserKnob(each) for each in knobs if isinstance(each, Knob)}

    def values(self) -> dict[str, Scalar]:
        return {name: knob.read() for name, knob in self._knobs.items()}

    @contextmanager
    def as_of(self, values: Mapping[str, Scalar]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, now in self.values().items():
                if values.get(name, now) != now:
                    stack.callback(self._knobs[name].write, now)
                    self._knobs[name].write(values[name])
            yield
