"""What the exporters have in common."""

import importlib
from collections.abc import Iterable
from typing import Any

from ..core import checks
from ..core.run import Run, record_of
from ._following import Follower, Sink


class Exporter:
    """A tracker. It holds only settings, so one can serve many runs and go to another process."""

    def send(self, run: Run) -> None:
        """Send all that ``run`` has, or raise the tracker's error. A live run is followed."""
        checks.instance("run", run, Run)
        follower = Follower(record_of(run), repr(self), self.sink, keep=run)
        follower.catch_up()
        follower.follow()

    def sink(self, name: str, config: dict[str, Any]) -> Sink:
        """Make a run in the tracker."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return type(self).__name__


def require(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This exporter needs {extra} ({error}). In a clone, run: pip install '.[{extra}]'"
        ) from error


def exporters_of(given: Iterable[Any] | Exporter) -> tuple[Exporter, ...]:
    exporters = checks.several(given)
    for each in exporters:
        if not isinstance(each, Exporter):
            raise TypeError(
                f"export={each!r} cannot be used. Give exporters, as in "
                'export=[tw.export.TensorBoard("logs")].'
            )
    return exporters
