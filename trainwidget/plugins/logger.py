"""Takes what the user logs: at once on the loop's own thread, and as a command from anywhere else.

The numbers that are logged under a name during one step become one point, their mean.
"""

import base64
from typing import Any

from ..core import history
from ..core.commands import SUPERSEDED, Command
from ..core.control.handlers import Handler
from .plugin import Plugin
from .protocols import AnyLoop

Sums = dict[str, tuple[float, float]]  # a total and its weight


def _add(sums: Sums, name: str, total: float, weight: float) -> None:
    before = sums.get(name, (0.0, 0.0))
    sums[name] = before[0] + total, before[1] + weight


class Logger(Plugin):
    key = "logged"

    def __init__(self, loop: AnyLoop) -> None:
        self._loop, self._record = loop, loop.record
        self._open: Sums = {}  # in this step
        self._epoch: Sums = {}
        self.latest: dict[str, float] = {}  # as an epoch's row would have them
        self._fresh: set[str] = set()

    def commands(self) -> dict[str, Handler]:
        handler = Handler(self._serve, self._refusal, self._check, after_end=True)
        return {"log": handler, "log_sample": handler}

    def attach(self) -> None:
        self._record.log_here = self._log_here

    def _refusal(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else None

    def _check(self, sent: Command) -> None:
        curves = self._record.history
        if sent.kind == "log_sample":
            self._record.samples.check_room(sent.args["name"])
            base64.b64decode(sent.args["data"], validate=True)
            return
        new = [name for name in sent.args["values"] if name not in self.latest | self._open]
        for index, name in enumerate(new):
            if name == "train/loss" or (name in curves and len(curves[name])):
                raise ValueError(f"The run measures {name!r} itself. Log under another name.")
            history.check_room(name, len({*curves, *self._open}) + index)

    def _log_here(self, sent: Command) -> bool:
        if is_here := self._loop.control.mailbox.on_reader():
            self._check(sent)
            self._take(sent)
        return is_here

    def _serve(self, sent: Command) -> None:
        self._take(sent)
        self.add_points()

    def _take(self, sent: Command) -> None:
        record, args = self._record, sent.args
        if sent.kind == "log":
            for name, value in args["values"].items():
                _add(self._open, name, value * args["count"], args["count"])
        elif self._loop.rank == 0:
            if not self._loop.control.ending:
                self._loop.publish()  # a watched loop shows its step only then
            data = base64.b64decode(args["data"])
            record.samples.add(record.history, args["name"], record.progress.step, args["as"], data)

    def add_points(self) -> None:
        if not self._open:
            return
        record, logged, self._open = self._record, self._open, {}
        for name, (total, weight) in logged.items():
            history.extend(record.history, name, [record.progress.step], [total / weight])
            if not name.startswith("train/"):  # in an epoch's row, the last validation counts
                self._epoch.pop(name, None)
            _add(self._epoch, name, total, weight)
            self.latest[name] = self._epoch[name][0] / self._epoch[name][1]
        self._fresh.update(logged)

    def between_steps(self) -> None:
        self.add_points()

    def closed(self) -> None:
        self.add_points()

    def take_fresh(self) -> dict[str, float]:
        """What was logged since the last call."""
        self.add_points()
        names, self._fresh = self._fresh, set()
        return {name: self.latest[name] for name in names}

    def end_epoch(self) -> dict[str, float]:
        """The figures for its row."""
        self.add_points()
        names, self._epoch = list(self._epoch), {}
        return {name: self.latest[name] for name in names}

    def state_dict(self) -> dict[str, Any]:
        self.add_points()
        epoch = {name: list(pair) for name, pair in self._epoch.items()}
        return {"epoch": epoch, "latest": dict(self.latest), "fresh": sorted(self._fresh)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._open = {}
        self._epoch = {name: (a, b) for name, (a, b) in state["epoch"].items()}
        self.latest, self._fresh = dict(state["latest"]), set(state["fresh"])
