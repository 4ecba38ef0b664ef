"""The run's iterators that are running, and how the user's own ``for`` loops lie between them.

Only ours can be set back. So a rewind stays within one lap of any other ``for``.
"""

import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .. import refusals
from ..stack.frames import ForLoop, Frame, consumers_of, site_of, wrapper_in

INNER = ("batches", "steps")
_SAVED = ("kind", "order", "length", "done", "name", "lap", "is_pinned", "was_left")


@dataclass(eq=False)
class Level:
    """One running iterator."""

    kind: str
    length: float
    first: int = 0  # the number of its first epoch
    order: int = 0  # among the lines that begin an iterator within one item of its parent
    lap: int = 0  # how often its line has begun one before, within that item
    done: int = 0
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_pinned: bool = False  # it is inside a ``for`` that its parent is outside of
    was_left: bool = False  # by ``break`` or ``return``
    obstacle: str = ""  # why it cannot go back at all
    caveat: str = ""  # what stays as it is when it goes back
    loops: frozenset[ForLoop] = frozenset()  # the ``for``s that are around it, or go through it
    children: Counter[object] = field(default_factory=Counter)  # by their lines

    def place_under(self, parent: "Level", frames: list[Frame]) -> None:
        """Learn where it lies among the user's loops, from the code that starts it."""
        site, consumers = site_of(frames), consumers_of(frames)
        self.lap = parent.children[site]
        parent.children[site] += 1
        self.order = list(parent.children).index(site)
        asking = [each for each in consumers if each.flow.is_for(each.at)]
        self.loops = frozenset(loop for each in frames for loop in each.loops())
        foreign = self.loops - parent.loops - {(each.flow.code, each.at) for each in asking}
        self.is_pinned = bool(foreign)
        if self.is_pinned and consumers[0] not in asking:
            self.obstacle = refusals.BY_NEXT
        for frame in asking:
            self._read_for(frame)

    def _read_for(self, frame: Frame) -> None:
        """Note what in that ``for`` would not go back: a wrapper, an index or a comprehension."""
        flow, wrapper = frame.flow, wrapper_in(frame)
        if wrapper == "enumerate":
            index = flow.targets_of(frame.at)[:1]
            if not index or index[0] in flow.names_in(flow.block_from(None)).read - {"_"}:
                self.caveat = refusals.ENUMERATE
        elif wrapper:
            self.obstacle = refusals.wrapped(wrapper)
        if flow.is_comprehension(frame.at):
            self.caveat = refusals.COMPREHENSION

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}


def aligned(saved: list[dict[str, Any]], levels: list[Level]) -> list[dict[str, Any]]:
    """The saved levels, for a program that now has ``run.epochs`` where it had a ``range``."""
    for depth, (then, now) in enumerate(zip(saved, levels, strict=False)):
        if now.kind == "epochs" and then["kind"] in INNER and then.get("is_pinned"):
            # Format 3 has the next number of the range, and no count of its laps.
            done = then["next"] - now.first if "next" in then else then["lap"] + 1
            epochs = now.state_dict() | {"done": done, "order": then["order"]}
            inner = then | {"order": 0, "lap": 0, "is_pinned": False}
            return [*saved[:depth], epochs, {key: inner[key] for key in _SAVED if key in inner}]
    return saved
