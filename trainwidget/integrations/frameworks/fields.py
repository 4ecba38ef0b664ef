"""Reading and setting what a framework keeps in attributes, outside its own state methods."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

from ...torchutil.tensors import copied


def read(root: object, paths: Iterable[str]) -> dict[str, Any]:
    """The values at those dotted paths. One that is set later, or not by this version, is left."""
    values = {}
    for path in paths:
        with suppress(AttributeError):
            values[path] = attrgetter(path)(root)
    return values


def write(root: object, values: Mapping[str, Any]) -> None:
    """Set copies of the values at their dotted paths."""
    for path, value in copied(dict(values)).items():
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(root) if owner else root, name, value)


class Fields:
    """Saves the plain data at ``paths``, but no unchanged number: a resume may bring another."""

    def __init__(self, root: object, paths: Iterable[str]) -> None:
        self._root, self.paths = root, list(paths)
        self._start = copied(read(root, self.paths))

    def state_dict(self) -> dict[str, Any]:
        values = read(self._root, self.paths)
        return {path: x for path, x in values.items() if not self._is_as_at_start(path, x)}

    def _is_as_at_start(self, path: str, value: object) -> bool:
        start = self._start.get(path)
        return isinstance(value, int | float) and type(value) is type(start) and value == start

    def load_state_dict(self, state: dict[str, Any]) -> None:
        write(self._root, self._start | state)


def by_class(callbacks: Iterable[Any]) -> dict[str, Any]:
    """The callbacks by the names of their classes. A second of one class is "Name 2"."""
    named, counts = {}, Counter[str]()
    for each in callbacks:
        counts[name := type(each).__name__] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = each
    return named


@contextmanager
def overridden(owner: object, **values: Any) -> Iterator[None]:
    """Give the object those attributes for the time being."""
    own = vars(owner)
    before = {name: own[name] for name in values.keys() & own.keys()}
    own.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


def is_from(value: object, *packages: str) -> bool:
    """True if its very class is from one of those packages, or is ours."""
    return type(value).__module__.partition(".")[0] in (*packages, "trainwidget", "builtins")
