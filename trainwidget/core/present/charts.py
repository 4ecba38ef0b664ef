"""What a chart shows, whoever draws it: the live canvas and matplotlib both read this."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Literal

from ..commands import CHANGES
from ..facts import Branch
from ..history import History, usual_name
from ..journal import AUTOMATIC_SOURCES, Event
from ..record import Record
from .text import is_headline

MAX_CHARTS = 12
MAX_LINES = 12  # on one chart
MAX_GHOSTS = 4
RATE = "learning rate"

# Hues that colour-blind viewers can tell apart, at a lightness that suits white and black.
COLORS = ("#1f83c9", "#dd6b0d", "#0f9d77", "#c569a0", "#a08a00", "#7d7d8c")
# For the classes of a view and the runs of a comparison.
PALETTE = (*COLORS, "#56b4e9", "#c43c39", "#7a5fd0", "#8c6444")
# For the other branches. None is the colour of training, of validation or of the rate.
BRANCH_COLORS = ("#8d6bd9", "#a08a00", "#d4589b", "#7d7d8c", "#b5654a", "#1fa6b8", "#74a12e")
# For runs that lie under one. The dull ones come first, since it has the bright ones.
UNDER_COLORS = ("#7d7d8ca6", "#8c6444a6", "#56b4e9a6", "#c43c39a6", "#a08a00a6", "#c569a0a6")
DASHES: tuple[tuple[float, ...], ...] = ((), (4, 2), (1, 2), (6, 2, 1, 2), (8, 3), (2, 2))
_USUAL = {"train": 0, "valid": 1}

MarkKind = Literal["change", "back", "alarm", "tick"]
SYMBOLS: dict[MarkKind, str] = {"change": "◆", "back": "↺", "alarm": "⚠", "tick": ""}


@dataclass(frozen=True)
class Line:
    """A series on a chart. ``noisy`` ones have a point for each batch and are drawn smoothed."""

    name: str
    label: str
    color: str
    dash: tuple[float, ...]
    noisy: bool
    dots: bool

    def of_run(self, run: str, color: str) -> "Line":
        """The same series in one run among several."""
        return replace(self, label=f"{run} {self.label}".strip(), color=color)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: tuple[Line, ...]
    levels: Mapping[str, float]
    percent: bool
    strip: bool  # the thin chart of the rate, under the others


@dataclass(frozen=True)
class Band:
    """The steps of a phase. ``end`` is None while nothing says where it will end."""

    name: str
    start: int
    end: int | None


def split_name(name: str) -> tuple[str, str]:
    """The chart that a series goes on, and its label there."""
    prefix, slash, rest = name.partition("/")
    if prefix == "lr":
        return RATE, rest
    return (rest, prefix) if slash and rest else (name, "")


def charts_of(
    names: Iterable[str],
    reference: Mapping[str, Mapping[str, float]],
    chosen: Mapping[str, Sequence[str]] | None = None,
) -> list[Chart]:
    """A chart for each metric: the loss first, the gradient norm late and the rate last.

    The series that are ``chosen`` for a chart leave their own.
    """
    names, grouped = list(names), dict[str, dict[str, str]]()
    shared = {
        title: found
        for title, wanted in (chosen or {}).items()
        if (found := [name for each in wanted for name in _meant_by(each, names)])
    }
    moved = {name for found in shared.values() for name in found}
    for name in (name for name in names if name not in moved):
        title, label = split_name(name)
        grouped.setdefault(title, {})[name] = label
    for title, found in shared.items():
        grouped[title] = _labels([*grouped.get(title, ()), *found])
    # A chart that was given a level is one to watch.
    rank = dict.fromkeys(reference, 1.5) | {"loss": 0, "accuracy": 1, "grad_norm": 3}
    rank |= dict.fromkeys(shared.keys() - {"loss"}, 0.5)
    titles = sorted((title for title in grouped if title != RATE), key=lambda t: rank.get(t, 2))
    if len(titles) > MAX_CHARTS:
        titles = _most_wanted(titles, grouped, rank)
    if RATE in grouped:
        titles.append(RATE)
    levels: dict[str, dict[str, float]] = {}
    for name, named_levels in reference.items():
        homes = (title for title, found in shared.items() if _meant_by(name, found))
        title = name if name in grouped else next(homes, split_name(name)[0])
        levels.setdefault(title, {}).update(named_levels)
    return [
        Chart(
            title,
            _lines(grouped[title], strip=title == RATE, shared=title in shared),
            levels.get(title, {}),
            percent=all(split_name(name)[0].endswith("accuracy") for name in grouped[title]),
            strip=title == RATE,
        )
        for title in titles
    ]


def _meant_by(wanted: str, names: Collection[str]) -> list[str]:
    """The series named ``wanted``, or else every split of the metric of that name."""
    exact = [name for name in (wanted, usual_name(wanted)) if name in names]
    usual = usual_name(f"train/{wanted}")
    return exact[:1] or [name for name in names if name == usual or split_name(name)[0] == wanted]


def _labels(names: list[str]) -> dict[str, str]:
    """Label the series on one chart by metric or by split, or else by their full names."""
    parts = {name: split_name(name) for name in names}
    for part in (0, 1):
        if len({each[1 - part] for each in parts.values()}) == 1:
            return {name: each[part] for name, each in parts.items()}
    return {name: name for name in names}


def unknown_series(names: Collection[str], chosen: Mapping[str, Sequence[str]]) -> str:
    """What to say if ``Display(charts=)`` names a series that has not been logged."""
    unknown = [x for wanted in chosen.values() for x in wanted if not _meant_by(x, names)]
    if not unknown:
        return ""
    known = ", ".join(islice(names, 40)) + (", …" if len(names) > 40 else "")
    return f"charts= names {unknown[0]!r}, which has not been logged. The series are: {known}."


def undrawn_text(record: Record, names: Collection[str], drawn: Iterable[Chart]) -> str:
    """The line under the charts, on the series that are missing from them."""
    count = len(names) - len({line.name for chart in drawn for line in chart.lines})
    more = f"{count:,} more series are in run.history." if count > 0 else ""
    is_due = record.ended or record.progress.epoch or record.best
    return f"{unknown_series(names, record.display.charts) if is_due else ''} {more}".strip()


def _most_wanted(
    titles: list[str], grouped: Mapping[str, Mapping[str, str]], rank: Mapping[str, float]
) -> list[str]:
    """Choose among too many charts: first those that have a rank or a headline series."""
    wanted = [t for t in titles if t in rank or any(map(is_headline, grouped[t]))]
    chosen = list(dict.fromkeys([*wanted, *titles]))[:MAX_CHARTS]
    return [title for title in titles if title in chosen]


def _lines(labels: Mapping[str, str], *, strip: bool, shared: bool) -> tuple[Line, ...]:
    """Give each series its look. Training and validation have the same on every chart."""
    lines: list[Line] = []
    spare = 0 if shared and not _USUAL.keys() & labels.values() else len(_USUAL)
    in_order = sorted(labels.items(), key=lambda x: _USUAL.get(x[1], 2 + bool(x[1])))
    for name, label in in_order[:MAX_LINES]:
        look = _USUAL.get(label, spare) % len(COLORS)
        if label not in _USUAL:
            spare += 1
        dash = DASHES[look] if lines or label == "valid" else ()
        split = "" if strip else split_name(name)[1]
        noisy, dots = split == "train", split.startswith("valid")
        lines.append(Line(name, label, COLORS[look], dash, noisy, dots))
    return tuple(lines)


def ghosts_of(record: Record) -> tuple[Branch, ...]:
    """The other branches to draw: the latest that took a step, and none from before a reset."""
    if not record.branches:
        return ()
    start = list(takewhile(lambda event: event["step"] == 0, record.events))
    reset = max((i + 1 for i, event in enumerate(start) if event["kind"] == "rewind"), default=0)
    since = (b for b in reversed(record.branches) if (b.journal or [])[:reset] == start[:reset])
    trained = (branch for branch in since if len(branch.history))
    return tuple(islice(trained, MAX_GHOSTS))[::-1]


def headroom_of(branch: Branch, record: Record) -> float:
    """How many times the curves' range a ghost may rise above it, and still stretch the axis.

    What raised an alarm or was undone gets little, since it is often a ruin.
    """
    undos = (e["step"] for e in record.events[:] if e["kind"] in ("undo", "rescue"))
    return 0.2 if branch.step in undos or any(e["kind"] == "alarm" for e in branch.events) else 2


def color_of(branch: Branch) -> str:
    return BRANCH_COLORS[branch.number % len(BRANCH_COLORS)]


def last_step(history: History) -> int:
    return max((int(series.steps[-1]) for series in history.values() if len(series)), default=0)


def taken_back(events: Iterable[Event]) -> list[tuple[int, int]]:
    """The spans of steps that were rolled back: after the first step, up to the second."""
    return [(event["to"], event["step"]) for event in events if event["kind"] == "roll_back"]


def names_of(record: Record) -> list[str]:
    """Every series to draw, those that only a ghost has included."""
    histories = [record.history, *(branch.history for branch in ghosts_of(record))]
    return list(dict.fromkeys(name for history in histories for name in history))


def bands_of(record: Record) -> list[Band]:
    """The phases that have begun, and the coming ones as far as their place is known."""
    bands, plan = [], record.plan
    edge: int | None = 0
    for index, phase in enumerate(plan):
        start = edge if phase.start is None else phase.start
        if start is None or (phase.start is None and record.ended):
            break
        edge = plan[index + 1].start if index + 1 < len(plan) else None
        if edge is None and record.ended:
            edge = record.progress.step
        elif edge is None and phase.steps is not None:
            edge = start + phase.steps
        bands.append(Band(phase.name, start, edge))
    return bands


def mark_of(event: Event) -> MarkKind | None:
    """How an event is marked. A tick is for a pause, and for what a callback may do each step."""
    kind = event["kind"]
    if kind in ("undo", "rewind", "rescue", "roll_back", "switch"):
        return "back"
    if kind in ("alarm", "skip_batch", "drop_batch"):
        return "alarm"
    if kind in ("set_lr", "set_knob") and event["source"] in AUTOMATIC_SOURCES:
        return "tick"
    if kind in CHANGES or kind == "stop":
        return "change"
    return "tick" if kind in ("pause", "reopen") else None
