"""Puts the dashboard together."""

import time
from collections.abc import Set
from typing import Any

import ipywidgets
import traitlets

from ..core.present.charts import PALETTE
from ..core.record import Record
from ..core.run import Run, record_of
from ..storage.collection import OpenedRun
from . import bundle
from .controls import Controls, wanted_controls
from .kit import Kit, PicturedWidget, Widget, set_text
from .messages import Messages
from .publisher import Publisher
from .sender import FREED, Sender, forget_ended, keep_ended
from .suspects import SuspectsCard

PLAIN_STYLES = ("dashboard", "controls", "report", "suspects")
STYLES = ("dashboard", "panes", "system", "controls", "charts", "views", "samples", "report")
FOLLOW_SECONDS = 0.5  # how often the controls follow a run in which nothing but training happens
NO_SCRIPT = (
    "The live charts need anywidget's script, which this page could not load. The controls work "
    "without it. In VS Code, add jsdelivr.com to the setting jupyter.widgetScriptSources. "
    "Elsewhere, install anywidget where Jupyter itself runs. Then reload the page."
)


class LiveChart(PicturedWidget):
    """All that changes with each frame: the status, the phase bar, the charts and the panes."""

    _esm = bundle.script("main.js")
    _css = bundle.styles(*STYLES, "suspects")
    attention = traitlets.Unicode().tag(sync=True)  # a trait, since a hidden tab gets no frames


def _attention(record: Record) -> str:
    """What the title of a hidden tab should say of the run."""
    if record.ended:
        return record.state.capitalize()
    return "Needs attention" if record.notice and record.notice.level == "alarm" else ""


def chart_options(record: Record, picture_id: str, wanted: Set[str]) -> dict[str, Any]:
    return {
        "pictureId": picture_id,
        "x": record.display.x,
        "smooth": record.display.smooth,
        "palette": PALETTE,
        "more": "more" in wanted,
        "rewind": bool({"undo", "reset"} & wanted),
    }


def _fallback(kit: Kit) -> Widget:
    """The controls' style sheets and a notice, which need no script. The live chart hides it."""
    styles = bundle.styles(*PLAIN_STYLES)
    notice = f'<div class="tw-message tw-warning">{NO_SCRIPT}</div>'
    return kit.make(ipywidgets.HTML, "tw-fallback", value=f"<style>{styles}</style>{notice}")


class Dashboard:
    """The widgets for one run. They can be shown any number of times."""

    def __init__(self, run: Run, *, picture_id: str = "") -> None:
        self._record = record = record_of(run)
        self._run: Run | None = run  # until it ends
        self._has_ended = self._is_freed = False
        self._situation: object = None
        self._follow_at = 0.0
        wanted = wanted_controls(record)
        self._kit = kit = Kit()
        self._send = Sender(run, lambda: self._publisher.hurry())
        self._controls = Controls(kit, record, self._send)
        self._messages = Messages(kit, record, self._send)
        follows = isinstance(run, OpenedRun)
        options = chart_options(record, picture_id, wanted) | {"follows": follows}
        self.chart = kit.make(LiveChart, "tw-live", options=options)
        self.chart.on_msg(self._received)
        self._suspects = SuspectsCard(kit, record, self._send)
        has_more = "more" in wanted
        more = [*self._controls.more, self._suspects.button] if has_more else []
        # The style sheet slots the live chart's header and panes in around the other parts.
        parts = [_fallback(kit), self._controls.bar, self._messages.box, self.chart]
        parts.append(kit.box("tw-more-controls", more))
        if has_more:
            parts.append(self._suspects.box)
        classes = "tw-dashboard tw-large" if record.display.large else "tw-dashboard"
        self.widget = kit.box(classes, parts)
        self._publisher = Publisher(
            record, self.chart.send, self._refresh, self.warn, self._send.halting
        )
        self._publisher.publish()

    def widgets(self) -> list[Widget]:
        """Every widget whose messages must be served while a cell blocks. Knobs can add more."""
        return self._kit.widgets[:]

    def warn(self, text: str) -> None:
        """Show a warning of the host's, or with no text take it down."""
        set_text(self._messages.warning, text)

    def close(self) -> None:
        self._publisher.close()
        forget_ended(self._publisher.hurry)
        self._kit.close()

    def _notice_end(self) -> None:
        """Hand an ended run over to ``keep_ended``, and say so once it has been freed."""
        run, record = self._send.run(), self._record
        if run is None and not self._is_freed:
            self._is_freed = True
            record.commands = dict.fromkeys(record.commands, FREED)
            self.warn(FREED)
        had_ended, self._has_ended = self._has_ended, record.ended
        if run and record.ended and not had_ended and not isinstance(run, OpenedRun):
            keep_ended(run, self._publisher.hurry)
            self._run = None

    def _refresh(self, hands: Set[str], urgent: bool) -> None:
        """Bring the ipywidgets up to date, except on most of the frames of steady training."""
        self._notice_end()
        record, now = self._record, time.monotonic()
        situation = (
            (record.state, record.progress.phase, len(record.events), hands),
            (record.commands, record.earliest, record.way_back, record.notice, record.report),
        )
        is_steady = record.state == "running" and situation == self._situation
        if is_steady and not urgent and now < self._follow_at:
            return
        self._situation, self._follow_at = situation, now + FOLLOW_SECONDS
        self.chart.attention = _attention(record)
        self._controls.refresh_buttons()
        self._controls.refresh_fields(hands)
        self._messages.refresh()
        self._suspects.refresh()

    def _received(self, _widget: Widget, message: Any, _buffers: Any) -> None:
        match message:
            case {"type": "ask" | "sleep" | "leave"}:
                if run := self._send.run():
                    record_of(run)  # a run that was opened takes a look at its folder
                self._publisher.request(message)
            case {"type": "rewind", "step": step}:
                self._send("rewind", step=step)
            case {"type": "switch", "name": name}:
                self._send("switch", name=name)
            case {"type": "set_lr", "lr": float() | int() as lr}:  # the rate finder's offer
                self._send("set_lr", lr=lr, peak=True)
