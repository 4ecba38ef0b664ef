"""The options that ``watch`` and the framework callbacks share."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core import checks
from ..core.display import Display, display_of
from ..core.replay import ScheduledCommand, read_replay
from ..plugins.knobs.knob import Knob

Knobs = Iterable[Knob | str]
Folder = str | os.PathLike[str]
IfExists = Literal["error", "resume", "new"]
Replay = Iterable[ScheduledCommand | Mapping[str, Any]]


@dataclass
class Options:
    knobs: Knobs
    paused: bool
    show: bool | Display
    name: str | None
    folder: Folder | None
    if_exists: IfExists
    replay: Replay | None
    scheduled: list[ScheduledCommand] = field(init=False)

    def __post_init__(self) -> None:
        display_of(self.show)
        checks.choice("if_exists", self.if_exists, ("error", "resume", "new"))
        self.scheduled = read_replay(self.replay or ())
