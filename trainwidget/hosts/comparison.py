"""Shows a comparison: as a widget where someone is at a notebook, and elsewhere as its table."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .. import jupyter
from ..core.display import Display
from ..core.present.table import Table
from ..core.record import Record
from ..jupyter import cells, inbox, outputs
from .picture import Drawing, Picture

if TYPE_CHECKING:
    import pandas

MOST_DRAWN = 6  # as many as have a colour
_ONE_LINE = "<style>.tw-saved table td {white-space: nowrap}</style>"

Look = Callable[[], tuple[Mapping[str, Record], Mapping[str, str]]]


class ComparisonPicture(Picture):
    """It knows of the runs only through ``look``, which the widget's requests go through."""

    def __init__(self, host: "ComparisonHost") -> None:
        self._host, self._records = host, host.look()[0]
        super().__init__(headless=False)
        self._refresh(in_cell=True)

    def look(self) -> tuple[Mapping[str, Record], Mapping[str, str]]:
        self._records, skipped = self._host.look()
        if self._content() != self._drawn:
            self.wake()
        return self._records, skipped

    def _content(self) -> object:
        return [(record, record.version) for record in self._records.values()]

    def _is_moving(self) -> bool:
        return any(record.state == "running" for record in self._records.values())

    def _draw(self) -> Drawing:
        from .. import figures

        host, table = self._host, self._host.table()
        rows = dict(list(Table(self._records, host.group_by).members.items())[:MOST_DRAWN])
        html = table.to_html(float_format="{:.4g}".format, na_rep="–", index_names=False)
        html = f'<div class="tw-saved">{_ONE_LINE}{html}</div>'
        return figures.picture_of_many(rows, host.options), table.to_string(), html


def has_widgets() -> bool:
    return jupyter.in_kernel() and (jupyter.request().interactive or jupyter.in_voila())


class ComparisonHost:
    def __init__(
        self,
        look: Look,
        table: Callable[[], "pandas.DataFrame"],
        group_by: Sequence[str],
        options: Display,
    ) -> None:
        self.look, self.table, self.group_by, self.options = look, table, group_by, options
        self._last_shown_by: object = None

    def display(self) -> None:
        table = self.table().to_string()
        if not jupyter.in_kernel():
            print(table)
            return
        request = jupyter.request()
        if request.header == self._last_shown_by:  # compare() as the last line of a cell
            return
        self._last_shown_by = request.header
        if not has_widgets():
            print(table)
            return
        from ..ui.comparison import ComparisonWidget

        picture = ComparisonPicture(self)
        with inbox.opening():
            widget = ComparisonWidget(picture.look, picture.output.id, self.group_by, self.options)
            picture.output.mirror(widget)
            stop_serving = inbox.serve(lambda: [widget])

        def close() -> None:
            stop_serving()
            picture.close()
            widget.close()

        cells.on_rerun(request.cell, close)
        outputs.show_widget(widget)
        picture.output.show()
