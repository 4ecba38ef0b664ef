"""The surroundings of a rank other than 0."""

from collections.abc import Sequence
from typing import Any

from ...core.host import Host
from ...core.run import Run


class FollowerHost(Host):
    """A rank other than 0 shows nothing, and waits for as long as rank 0 does."""

    def __init__(self, host: Host, attended: bool) -> None:
        self._host, self.attended = host, attended

    def has_controls(self, *, if_shown: bool = False) -> bool:
        return True

    def plot(self, runs: Sequence[Run], **options: Any) -> Any:
        return self._host.plot(runs, **options)
