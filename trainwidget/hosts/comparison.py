"""Shows a comparison in a notebook: its widget, and a picture for the saved file."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..core.display import Display
from ..core.present.table import Look, Table
from ..core.record import Record
from ..jupyter import cells, inbox, outputs, request
from .picture import Drawing, Picture

MOST_DRAWN = 6  # as many as have a colour
_ONE_LINE = "<style>.tw-saved table td {white-space: nowrap}</style>"


def show_comparison(look: Look, group_by: Sequence[str], display: Display) -> None:
    """Show it until the cell is run again. The picture follows what the widget asks for."""
    from ..ui.comparison import ComparisonWidget

    def draw() -> Drawing:
        from .. import figures

        table = Table(look()[0], group_by)
        rows, brief = dict(list(table.members.items())[:MOST_DRAWN]), table.to_frame(brief=True)
        html = brief.to_html(float_format="{:.4g}".format, na_rep="–", index_names=False)
        html = f'<div class="tw-saved">{_ONE_LINE}{html}</div>'
        return figures.picture_of_many(rows, display), brief.to_string(), html

    def look_and_redraw() -> tuple[Mapping[str, Record], Mapping[str, str]]:
        records, skipped = look()
        picture.follow(records.values())
        return records, skipped

    picture = Picture(look()[0].values(), draw, headless=False)
    picture.refresh(in_cell=True)
    showing = ExitStack()
    with inbox.opening():
        widget = ComparisonWidget(look_and_redraw, picture.output.id, group_by, display)
        picture.output.mirror(widget)
        showing.callback(widget.close)
        showing.callback(picture.close)
        showing.callback(inbox.serve(lambda: [widget]))
    cells.on_rerun(request().cell, showing.close)
    outputs.show_widget(widget)
    picture.output.show()
