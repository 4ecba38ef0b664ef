"""Many runs in one table and on the same charts."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from . import hosts, jupyter
from .core import checks
from .core.display import Display, display_of
from .core.host import write_page
from .core.present.charts import unknown_series
from .core.present.table import Table
from .core.record import Record
from .core.run import Run, record_of
from .hosts.comparison import show_comparison
from .storage.collection import RunCollection
from .storage.files import Folder, FolderError

if TYPE_CHECKING:
    import pandas


class Comparison:
    """What ``compare`` returns. It follows the runs that are live, and finds new ones."""

    def __init__(
        self,
        gathering: RunCollection,
        group_by: tuple[str, ...] = (),
        display: Display | None = None,
    ) -> None:
        self._collection, self._looking = gathering, threading.Lock()
        self._group_by, self._display = group_by, display or Display()
        self._last_shown_by: object = None

    @property
    def runs(self) -> dict[str, Run]:
        """Each run, by its name in the table."""
        self._look()
        return dict(self._collection.runs)

    @property
    def skipped(self) -> dict[str, str]:
        """The folders that were left out, each with the reason."""
        return dict(self._look()[1])

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each run, indexed by name: its config, ``state``, ``step`` and best figures.

        The validation figures are those of the step with the best monitored metric, and
        ``train/loss`` is that of the last epoch. Nested config names are joined with dots.

        With ``group_by`` a row is a group: the config that its runs share, the number of ``runs``,
        the shortest one's ``step``, and each figure's mean and sample deviation ``<name>_std``.
        """
        return Table(self._look()[0], self._group_by).to_frame()

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the table and the charts to one file, which needs no network and no kernel."""
        from .ui.page import comparison_page

        write_page(path, comparison_page(*self._look(), self._group_by, self._display))

    def __repr__(self) -> str:
        return Table(self._look()[0], self._group_by).to_frame(brief=True).to_string()

    def _ipython_display_(self) -> None:
        if jupyter.in_kernel():
            before, self._last_shown_by = self._last_shown_by, jupyter.request().header
            if before == self._last_shown_by:  # compare() as the last line of a cell
                return
        if _has_widgets():
            show_comparison(self._look, self._group_by, self._display)
        else:
            print(self)

    def _look(self) -> tuple[Mapping[str, Record], Mapping[str, str]]:
        with self._looking:
            self._collection.refresh()
        runs = self._collection.runs
        return {name: record_of(run) for name, run in runs.items()}, self._collection.skipped


def _has_widgets() -> bool:
    return jupyter.in_kernel() and jupyter.request().has_viewer


def compare(
    *runs: Run | Folder | Iterable[Run | Folder],
    group_by: str | Iterable[str] | None = None,
    show: bool | Display = True,
) -> Comparison:
    """Show runs in the same charts, under a table of what differs and their best figures.

    Give runs, their folders, folders of such folders, or lists of these. A folder that is damaged
    or holds no run is named and left out. A script prints the table.

    ``group_by`` names config values. Runs that agree in them, such as seeds or folds, become one
    mean curve with a band of one standard deviation, over the stretch that all of them have.
    ``show=tw.Display(x="epoch")`` sets the axis. Its ``charts`` and ``reference`` apply too.
    """
    display, by = display_of(show), checks.several(group_by)
    collection = RunCollection(runs, hosts.make_host)
    if not collection.runs:
        reasons = "".join(f" {why}" for why in list(collection.skipped.values())[:3])
        raise FolderError(f"There is no run to compare.{reasons or ' Give runs or their folders.'}")
    records = {name: record_of(run) for name, run in collection.runs.items()}
    for name in by:
        checks.choice("group_by", name, Table(records).config)
    series = {name: None for record in records.values() for name in record.history}
    is_final = all(record.ended for record in records.values())
    if is_final and (unknown := unknown_series(series, display.charts)):
        raise ValueError(unknown)
    if not isinstance(show, Display) and len(axes := {r.display.x for r in records.values()}) == 1:
        display = Display(x=axes.pop())
    if not (show and _has_widgets()):  # the widget names them itself
        collection.warn()
    comparison = Comparison(collection, by, display)
    if show:
        comparison._ipython_display_()
    return comparison
