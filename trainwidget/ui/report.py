"""The card that Why? opens. It holds widgets, so a cure's button works while a cell blocks."""

from collections.abc import Sequence

import ipywidgets

from ..core.present.report import Cure, Finding, Report, finding_html, notes_html, title_of
from ..core.record import Record
from .controls import epochs_to_add, train_on
from .kit import Kit, set_class, set_text, set_usable
from .sender import Sender


class ReportCard:
    def __init__(self, kit: Kit, record: Record, sender: Sender) -> None:
        self._record, self._send = record, sender
        self._report: Report | None = None
        self._cure: Cure | None = None
        self._is_open = False
        self._title = kit.text("tw-report-title")
        self._findings = kit.make(ipywidgets.HTML, "tw-findings")
        self._use = kit.button("", self._apply, "tw-primary tw-hidden")
        head = kit.box("tw-report-head", [self._title, self._use, kit.button("Close", self._close)])
        self.box = kit.box("tw-report tw-hidden", [head, self._findings])

    def findings(self) -> Sequence[Finding]:
        """Those on the screen."""
        return self._report if self._is_open and self._report and not self._report.is_stale else ()

    def _close(self) -> None:
        self._is_open = False
        set_class(self.box, "tw-hidden", True)

    def _apply(self) -> None:
        if self._cure and self._is_open:
            self._close()
            if not self._cure.goes_back:
                train_on(self._record, self._send)
            for each in self._cure.commands("control"):
                self._send(each.kind, **each.args)

    def refresh(self) -> None:
        report = self._record.report
        if report is not self._report and report is not None:
            self._report, self._is_open = report, self._is_open or not report.is_stale
            self._cure = next((x.cure for x in report if x.cure and not report.is_stale), None)
            set_text(self._title, title_of(report))
            found = "".join(f"<p>{finding_html(each)}</p>" for each in report)
            self._findings.value = found + notes_html(report)
            self._use.description = self._cure.label if self._cure else ""
            set_class(self.box, "tw-hidden", not self._is_open)
        if self._is_open:
            kind = self._cure.commands("control")[0].kind if self._cure else ""
            set_class(self._use, "tw-hidden", kind not in self._record.commands)
            goes_on = kind == "set_lr" and epochs_to_add(self._record)
            obstacle = None if goes_on else self._record.commands.get(kind)
            set_usable(self._use, obstacle, "It was tried on your batches")
