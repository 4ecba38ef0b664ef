"""Shows a comparison: as a widget where someone is at a notebook, and elsewhere as its table."""

from collections.abc import Callable, Mapping

from .. import notebook
from ..core.record import Record
from ..notebook import cells, inbox, outputs

IsolatedEval = Callable[[], tuple[Mapping[str, Record], Mapping[str, str]]]


def has_widgets() -> bool:
    return notebook.in_kernel() and (notebook.request().interactive or notebook.in_voila())


class ComparisonHost:
    def __init__(self, look: IsolatedEval) -> None:
        self._look = look
        self._last_shown_by: object = None

    def display(self, table: str) -> None:
        if not notebook.in_kernel():
            print(table)
            return
        request = notebook.request()
        if request.header == self._last_shown_by:  # compare() as the last line of a cell
            return
        self._last_shown_by = request.header
        if not has_widgets():
            print(table)
            return
        from ..ui.sharing.comparison import ComparisonWidget

        cells.follow()
        inbox.install()
        with inbox.opening:
            widget = ComparisonWidget(self._look)
            stop_serving = inbox.serve(lambda: [widget])

        def close() -> None:
            stop_serving()
            widget.close()

        cells.on_rerun(request.cell, close)
        outputs.show_widget(widget, table)
