"""What the user should read: a notice with its offer, a refusal, a warning or the run's error."""

from ..core.facts import Notice
from ..core.record import Record
from .kit import Kit, set_class, set_text, set_usable
from .report import ReportCard
from .sender import Sender


class Messages:
    def __init__(self, kit: Kit, record: Record, sender: Sender) -> None:
        self._record, self._send = record, sender
        self._notice: Notice | None = None
        self._shown: object = None
        self._text = kit.text("tw-notice-text")
        self._offer = kit.button("", self._accept, "tw-primary")
        self._why = kit.button("Find the cause", self._ask_why, "tw-hidden")
        self._report = ReportCard(kit, record, sender)
        self._banner = kit.box("tw-message tw-notice", [self._text, self._why, self._offer])
        self._refusal = kit.text("tw-message tw-warning tw-refusal")
        self._warning = kit.text("tw-message tw-warning tw-host-warning tw-hidden")
        self._error = kit.text("tw-message tw-alarm tw-error")
        parts = [self._warning, self._refusal, self._banner, self._error, self._report.box]
        self.box = kit.box("tw-messages", parts)

    def warn(self, text: str) -> None:
        set_text(self._warning, text)

    def _accept(self) -> None:
        if self._notice and (offer := self._notice.offer) and not self._send.awaits(offer.kind):
            self._send(offer.kind, **offer.args)

    def _ask_why(self) -> None:
        if not self._send.awaits("diagnose"):
            self._send("diagnose")

    def refresh(self) -> None:
        self._report.refresh()
        record, refusal = self._record, self._send.refusal
        notice, error = record.notice, record.error_text
        if notice and notice.text == record.irreversible:  # that stands beside the controls
            notice = None
        if notice and any(notice.text == each.text for each in self._report.findings()):
            notice = None
        can_ask = notice and notice.level == "alarm" and record.commands.get("diagnose", "") is None
        set_class(self._why, "tw-hidden", not can_ask or bool(self._report.findings()))
        offer = notice.offer if notice else None
        obstacle = record.commands.get(offer.kind) if offer else None
        if (notice, refusal, error, obstacle) == self._shown:
            return
        self._shown, self._notice = (notice, refusal, error, obstacle), notice
        set_text(self._refusal, refusal)
        set_text(self._error, error.rstrip())
        set_text(self._text, notice.text if notice else "")
        self._offer.description = notice.offer_label if notice else ""
        set_usable(self._offer, obstacle, self._offer.description)
        set_class(self._offer, "tw-hidden", offer is None)
        with self._banner.hold_sync():
            set_class(self._banner, "tw-hidden", notice is None)
            for level in ("warning", "alarm"):
                set_class(self._banner, f"tw-{level}", bool(notice and notice.level == level))
