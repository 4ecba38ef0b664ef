"""Takes what the user logs: at once on the loop's own thread, and as a command from elsewhere."""

import base64

from ..core.commands import SUPERSEDED, Command
from ..core.control.handlers import Handler
from ..loop.loop import Loop
from ..loop.plugin import Plugin


class Logged(Plugin):
    def __init__(self, loop: Loop) -> None:
        self._loop, self._record = loop, loop.record

    def commands(self) -> dict[str, Handler]:
        handler = Handler(
            self._serve, self._refusal, self._check, after_end=True, apply_at_once=self._log_at_once
        )
        return {"log": handler, "log_sample": handler}

    def _refusal(self) -> str | None:
        return SUPERSEDED if self._loop.superseded else None

    def _check(self, sent: Command) -> None:
        if sent.kind == "log_sample":
            self._record.samples.check_room(sent.args["name"])
            base64.b64decode(sent.args["data"], validate=True)
            return
        log = self._loop.log
        for series in log.measured.intersection(map(log.series, sent.args["values"])):
            raise ValueError(f"The run measures {series!r} itself. Log under another name.")

    def _log_at_once(self, sent: Command) -> object:
        if not self._loop.control.mailbox.on_reader():  # only that thread writes the history
            return NotImplemented
        self._check(sent)
        self._take(sent)
        return None

    def _serve(self, sent: Command) -> None:
        self._take(sent)
        self._loop.log.close_step()
        self._loop.log.flush()

    def _take(self, sent: Command) -> None:
        record, args = self._record, sent.args
        if sent.kind == "log":
            self._loop.plugins.wake()
            for name, value in args["values"].items():
                self._loop.log.add(name, value, args["count"])
        elif self._loop.rank == 0:
            if not self._loop.control.ending:
                self._loop.publish()  # a watched loop shows its step only then
            data = base64.b64decode(args["data"])
            record.samples.add(record.history, args["name"], record.progress.step, args["as"], data)

    def teardown(self) -> None:
        self._loop.log.flush(whole=True)
