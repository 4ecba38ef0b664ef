"""What a diagnosis has found."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any, overload

from ..commands import Command, CommandError, command
from ..replay import ScheduledCommand, at
from .legible import legible

FAILED = "The check failed"  # begins the reason why one that has raised is skipped


@dataclass(frozen=True)
class Cure:
    """A rate that was tried from ``step``, and that made the model learn."""

    step: int
    lr: float
    goes_back: bool = False  # the present weights are past saving, so return to the step
    rolls_back: bool = False  # the loop cannot rewind

    @property
    def label(self) -> str:
        rate = f"{self.lr:g}"
        return f"Use {rate} from step {self.step:,}" if self.goes_back else f"Use {rate}"

    def commands(self, source: str) -> list[Command]:
        set_lr = command("set_lr", source, lr=self.lr)
        if not self.goes_back:
            return [set_lr]
        if self.rolls_back:
            return [command("roll_back", source, to=self.step, after=0), set_lr]
        return [command("rewind", source, step=self.step), set_lr]


@dataclass(frozen=True)
class Finding:
    """One fault: its ``kind``, and a ``text`` with the place, the figure and the cure."""

    kind: str
    text: str
    cure: Cure | None = field(default=None, repr=False)

    @property
    def remedy(self) -> list[ScheduledCommand] | None:
        """The cure in the form of ``replay=``, or None where it is a change to your code."""
        return [at(self.cure.step).set_lr(self.cure.lr)] if self.cure else None

    def apply(self) -> None:
        """Make the remedy's change. If it was tried from an earlier step, rewind to that first."""
        if self.cure is None:
            raise CommandError(f"The cure for {self.kind} is a change to your code. {self.text}")
        for each in self.cure.commands("code"):
            vars(self)["_send"](each)

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True, repr=False)
class Report(Sequence[Finding]):
    """The findings at ``step``, most serious first. It is empty if nothing was found.

    ``checked`` has the kinds that were looked for, and ``skipped`` the others, with the reasons.
    """

    step: int
    findings: tuple[Finding, ...] = ()
    checked: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    is_stale: bool = False  # the run has been changed since

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | Sequence[Finding]:
        return self.findings[index]

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        items = [f"{number}. {each}" for number, each in enumerate(self, 1)] + _notes(self)
        wrapped = (textwrap.fill(each, 100, subsequent_indent="   ") for each in items)
        return "\n".join([f"{title_of(self)}.", *wrapped])

    def _repr_html_(self) -> str:
        return html_of(self)


def html_of(report: Report) -> str:
    return f"<div><p>{title_of(report)}.</p>{body_html(report)}</div>"


def body_html(report: Report) -> str:
    """The findings, and the notes. Those are folded away unless there is no finding."""
    found = "".join(f"<p><b>{escape(x.kind)}</b> {escape(legible(x.text))}</p>" for x in report)
    notes = "".join(f"<div>{escape(legible(each))}</div>" for each in _notes(report))
    counts = f"<summary>{len(report.checked)} checked, {len(report.skipped)} skipped</summary>"
    return f"{found}<details{'' if report else ' open'}>{counts}{notes}</details>"


def title_of(report: Report) -> str:
    count = len(report)
    found = f"{count} finding{'s' if count > 1 else ''}" if count else "Nothing found"
    if not count and len(report.skipped) > len(report.checked):
        found = "Too few checks could run to tell"
    stale = ", which is out of date: the run has been changed since" if report.is_stale else ""
    return f"{found} at step {report.step:,}{stale}"


def _notes(report: Report) -> list[str]:
    """What was checked, and what was skipped for which reason."""
    by_reason: dict[str, list[str]] = {}
    for kind, reason in report.skipped.items():
        by_reason.setdefault(reason, []).append(kind)
    checked = [f"Checked: {', '.join(report.checked)}."] if report.checked else []
    return checked + [f"Skipped {', '.join(kinds)}: {why}" for why, kinds in by_reason.items()]


def bound(report: Report, send: Callable[[Command], Any]) -> Report:
    """A copy whose findings can be applied. ``send`` is no field, so they stay plain data."""
    findings = tuple(map(replace, report.findings))
    for each in findings:
        vars(each)["_send"] = send
    return replace(report, findings=findings)
