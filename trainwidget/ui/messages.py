"""What the user should read: a notice, a refusal, a warning, the run's error or a diagnosis."""

from collections.abc import Sequence

import ipywidgets

from ..core.facts import Notice
from ..core.present.report import Cure, Finding, Report, body_html, title_of
from ..core.record import Record
from .kit import Kit, set_class, set_shown, set_text, set_usable
from .sender import Sender


class Messages:
    def __init__(self, kit: Kit, record: Record, sender: Sender) -> None:
        self._record, self._send = record, sender
        self._notice: Notice | None = None
        self._text = kit.text("tw-notice-text")
        self._offer = kit.button("", self._accept, "tw-primary tw-hidden")
        self._why = kit.button("Find the cause", lambda: sender.once("diagnose"), "tw-hidden")
        self._report = ReportCard(kit, record, sender)
        banner = [self._text, self._why, self._offer]
        self._banner = kit.box("tw-message tw-notice tw-hidden", banner)
        self._refusal = kit.text("tw-message tw-warning tw-refusal")
        self.warning = kit.text("tw-message tw-warning tw-host-warning")
        self._error = kit.text("tw-message tw-alarm tw-error")
        parts = [self.warning, self._refusal, self._banner, self._error, self._report.box]
        self.box = kit.box("tw-messages", parts)

    def _accept(self) -> None:
        if self._notice and (offer := self._notice.offer):
            self._send.once(offer.kind, **offer.args)

    def refresh(self) -> None:
        self._report.refresh()
        record, notice, findings = self._record, self._record.notice, self._report.findings()
        if notice and notice.text in (record.irreversible, *(each.text for each in findings)):
            notice = None  # it is on the screen already
        can_ask = notice and notice.level == "alarm" and self._send.can("diagnose")
        set_shown(self._why, can_ask and not findings)
        offer = notice.offer if notice else None
        obstacle = record.commands.get(offer.kind) if offer else None
        self._notice = notice
        set_text(self._refusal, self._send.refusal)
        set_text(self._error, record.error_text.rstrip())
        set_text(self._text, notice.text if notice else "")
        self._offer.description = notice.offer_label if notice else ""
        set_usable(self._offer, obstacle, self._offer.description)
        set_shown(self._offer, offer)
        with self._banner.hold_sync():
            set_shown(self._banner, notice)
            for level in ("warning", "alarm"):
                set_class(self._banner, f"tw-{level}", bool(notice and notice.level == level))


class ReportCard:
    """The card that Why? opens. It holds widgets, so a cure's button works while a cell blocks."""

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
        """The findings that are on the screen and up to date."""
        return self._report if self._is_open and self._report and not self._report.is_stale else ()

    def _close(self) -> None:
        self._is_open = False
        set_shown(self.box, False)

    def _apply(self) -> None:
        if self._cure and self._is_open:
            self._close()
            if not self._cure.goes_back:
                self._send.train_on()
            for each in self._cure.commands("control"):
                self._send(each.kind, **each.args)

    def refresh(self) -> None:
        report = self._record.report
        if report is not self._report and report is not None:
            self._report, self._is_open = report, self._is_open or not report.is_stale
            self._cure = next((x.cure for x in report if x.cure and not report.is_stale), None)
            set_text(self._title, title_of(report))
            self._findings.value = body_html(report)
            self._use.description = self._cure.label if self._cure else ""
            set_shown(self.box, self._is_open)
        if self._is_open:
            kind = self._cure.commands("control")[0].kind if self._cure else ""
            set_shown(self._use, kind in self._record.commands)
            trains_on = kind == "set_lr" and self._send.epochs_to_add()
            obstacle = None if trains_on else self._record.commands.get(kind)
            set_usable(self._use, obstacle, "It was tried on your batches")
