"""The transport between ranks: rank 0's commands reach every rank at the same step."""

from concurrent.futures import Future
from typing import Any

from ...core.commands import Command
from ...core.control.control import Control
from ...core.control.handlers import Steered
from ...core.control.mailbox import Hold, Item, Request
from ...core.record import Record
from .peers import Peers

_HEARTBEAT_SECONDS = 0.1
ENDED = 'Its ranks have parted. To go on, start it again with folder=... and if_exists="resume".'


class _SharedHold(Hold):
    """One rank's hold, which the others sit out."""

    def __init__(self, peers: Peers, own: Hold | None) -> None:
        self._peers, self._own = peers, own

    def grant(self) -> None:
        own = self._own
        if own is not None:
            own.granted.set()
        while self._peers.connected:
            held = own is not None and not own.released.wait(_HEARTBEAT_SECONDS)
            if not self._peers.sum([held])[0]:
                return
        if own is not None:
            own.released.wait()


class SharedControl(Control):
    def __init__(
        self,
        record: Record,
        loop: Steered,
        peers: Peers,
        *,
        paused: bool,
    ) -> None:
        super().__init__(record, loop, paused=paused)
        self._peers = peers
        self._unshared: list[Request] = []  # from this rank's callbacks
        # It rides on each step's exchange of metrics, so a quiet step pays for no other.
        self.anyone_has_mail = False

    def has_own_mail(self) -> bool:
        return bool(self.mailbox.items or self._unshared)

    def _has_mail(self) -> bool:
        return self.anyone_has_mail

    def _enqueue(self, command: Command) -> Future[Any]:
        answer: Future[Any] = Future()
        # Every rank runs the same script, and a command must apply once: rank 0's counts.
        if self._peers.rank and (command.kind, command.source) != ("stop", "system"):
            answer.set_result(None)
            return answer
        try:
            command = self._loop.as_data(command)
        except (TypeError, ValueError) as refusal:
            answer.set_exception(refusal)
            return answer
        return super()._enqueue(command)

    def _post_own(self, request: Request) -> None:
        self._unshared.append(request)

    def share_callbacks(self) -> None:
        if self.ending != "failed" and self._peers.connected:
            own, self._unshared = self._unshared, []
            sent = self._peers.agree([request.command for request in own])
            self._own += own or map(Request, sent)

    def collect(self, timeout: float | None) -> None:
        peers, self.anyone_has_mail = self._peers, False
        nap = _HEARTBEAT_SECONDS if timeout is None else min(timeout, _HEARTBEAT_SECONDS)
        own: list[Item] = [*self._unshared, *self.mailbox.take(0 if peers.rank else nap)]
        self._unshared = []
        try:
            if not peers.sum([len(own)])[0]:
                return
            mail = peers.gather([i.command if isinstance(i, Request) else None for i in own])
        except BaseException:
            self._queue += own  # they are answered once the run has failed
            raise
        for rank, commands in enumerate(mail):
            for index, command in enumerate(commands):
                item = own[index] if rank == peers.rank else None
                if command is None:
                    self._queue.append(_SharedHold(peers, item if isinstance(item, Hold) else None))
                else:
                    self._queue.append(item or Request(command))

    def _collect_after_hold(self) -> None:
        pass  # the ranks share their mail only in collect

    def _delay(self) -> float:
        return self._peers.agree(super()._delay()) if self.record.speed_limit else 0

    def _refusal(self, kind: str) -> str | None:
        if self.ending and not self._peers.connected:
            return f"The run has {self.ending}. {ENDED}"
        return super()._refusal(kind)
