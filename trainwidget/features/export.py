"""``export=``: the run goes to outside trackers as it trains."""

import time
from collections.abc import Iterable
from typing import Any

from ..export._exporter import exporters_of
from ..export._following import Follower
from ..loop.loop import Loop
from ..loop.plugin import Plugin

END_SECONDS = 5.0


class Export(Plugin):
    def __init__(self, loop: Loop, exporters: Iterable[Any]) -> None:
        self._loop, self._exporters = loop, exporters_of(exporters)
        self._followers: list[Follower] = []

    def on_start(self) -> None:
        """Begin once a resumed run has its history. The earlier job has sent its branches."""
        if not self._followers and not self._loop.rank:
            for each in self._exporters:
                follower = Follower(self._loop.record, repr(each), each.sink, past_branches=False)
                follower.follow()
                self._followers.append(follower)

    def teardown(self) -> None:
        deadline = time.monotonic() + END_SECONDS
        for follower in self._followers:
            follower.end(self._loop.control.ending or "stopped")
        for follower in self._followers:
            follower.wait(deadline)
