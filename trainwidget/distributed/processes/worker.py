"""One process of a job: ``python -m trainwidget.distributed.processes.worker``."""

import io
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from ...core.failure import record_failure, text_of
from ...core.host import Host
from ...core.record import Record
from ...core.run import Run, record_of
from ...features.launch import launch
from ...loop.plugin import Plugin
from ...loop.ranks import peers
from ...torchutil.randomness import take_seed
from ...trainer.access import Access
from ...trainer.loop import TrainerLoop
from ..ranks.loop import loop_for
from .payload import JobPayload, Scratch, receive, send, share_code_with_loaders
from .worker_group import kill_loader_workers

_POLL_SECONDS = 0.05


class _OutputStream(io.TextIOBase):
    def __init__(self, record: Record) -> None:
        self._record = record

    def write(self, text: str) -> int:
        self._record.output.write(text)
        return len(text)


class _WorkerHost(Host):
    def __init__(self, attended: bool) -> None:
        self.attended = attended

    def adopt(self, run: Run, *, show: bool, owned: bool = True) -> None:
        self._output: Any = _OutputStream(record_of(run))

    def has_controls(self, *, if_shown: bool = False) -> bool:
        return True

    @contextmanager
    def training(self) -> Iterator[None]:
        with redirect_stdout(self._output), redirect_stderr(self._output):
            yield


class _WeightSender(Plugin):
    """Leaves the weights for the starter, before it can see a pause or the end."""

    def __init__(self, loop: TrainerLoop, scratch: Scratch) -> None:
        self._loop, self._scratch = loop, scratch
        self._sent: object = None

    def on_pause(self) -> None:
        record = self._loop.record
        if (now := (record.progress, len(record.events), record.history)) != self._sent:
            self._sent = now
            self._send()

    def teardown(self) -> None:
        self._send(
            callbacks=self._loop.hooks.state_dict(), random=self._loop.randomness.state_dict()
        )

    def _send(self, **more: Any) -> None:
        try:
            weights = self._loop.state.weights.state_dict()
            send({"weights": weights, **more}, self._scratch.weights)
        except (OSError, RuntimeError) as error:
            if self._scratch.path.exists():  # it goes with the starter
                self._loop.record.warn(
                    f"The weights could not be sent back through {self._scratch.path}, so your "
                    f"model may hold earlier ones: {error}. Make room there, or set TMPDIR."
                )


class _Worker:
    def __init__(self, scratch: Scratch, rank: int, ranks: int, starter: int) -> None:
        self._scratch, self._rank, self._ranks = scratch, rank, ranks
        self._starter = psutil.Process(starter)
        self._outlives = False

    def work(self) -> int:
        try:
            record = self._await_end(self._start())
        except BaseException as error:
            record_failure(record := Record(), error)
        if record.error is not None:
            self._send_error(record)
        if self._is_orphan():
            shutil.rmtree(self._scratch.path, ignore_errors=True)
        return int(record.error is not None)

    def _start(self) -> Run:
        payload = self._unpack()
        self._outlives = payload.outlives
        if self._ranks > 1:
            store = (self._scratch.path / f"meeting-{os.environ['TRAINWIDGET_LAUNCH']}").as_uri()
            peers.join(init_method=store, rank=self._rank, world_size=self._ranks)
        payload.apply_settings(self._ranks)
        if self._rank and payload.fit.seed is None:  # or every rank would draw the same dropout
            take_seed(take_seed(None) + self._rank)
        if (notify := payload.fit.notify) is not None:  # the starter calls it, unless it has died
            payload.fit = replace(payload.fit, notify=lambda x: self._is_orphan() and notify(x))
        host = _WorkerHost(payload.attended)
        loop = loop_for(payload.config, payload.fit, payload.callbacks, host)
        run = Run(loop.record, loop.control, host, Access(loop, loop.hold))
        sender = [] if self._rank else [_WeightSender(loop, self._scratch)]
        has = loop.capabilities()
        has = replace(has, plugins=[*has.plugins, *sender])
        launch(loop, has, payload.fit, lambda: run, will_wait=False)
        answers = [loop.control.submit(each) for each in (() if self._rank else payload.first)]
        loop.start()
        for answer in answers:
            answer.result()  # the starter raises a refusal
        if not self._rank:
            send(str(loop.record.folder), self._scratch.ready)
        return run

    def _unpack(self) -> JobPayload:
        def place(storage: Any, location: str) -> Any:
            own = self._ranks > 1 and location.startswith("cuda")
            return storage.cuda(self._rank) if own else None

        payload: JobPayload = receive(self._scratch.payload, place)
        vars(payload.config.optimizer).update(payload.optimizer_extras)
        if self._ranks > 1 and payload.config.home.type == "cuda":
            own = torch.device("cuda", self._rank)
            torch.cuda.set_device(own)
            payload.config = replace(payload.config, device=own)
        return payload

    def _await_end(self, run: Run) -> Record:
        record, scratch = record_of(run), self._scratch
        while not record.ended:
            if self._is_orphan():
                if not self._outlives:
                    self._exit_now()
                self._resume_if_interrupted(run, record)
            if not self._rank and scratch.hold_asked.exists():
                self._grant_hold(run)
            with record.changed:
                record.changed.wait_for(lambda: record.ended, _POLL_SECONDS)
        record.await_notification()
        return record

    def _resume_if_interrupted(self, run: Run, record: Record) -> None:
        """Undo the pause from the interrupt that Jupyter sends before it ends a kernel."""
        last = record.events[-1] if record.events and record.state == "paused" else {}
        if not self._rank and (last.get("kind"), last.get("source")) == ("pause", "interrupt"):
            run.resume()

    def _grant_hold(self, run: Run) -> None:
        with run.hold(), suppress(FileNotFoundError):
            self._scratch.hold_asked.replace(self._scratch.hold_granted)
            while self._scratch.hold_granted.exists() and not self._is_orphan():
                time.sleep(_POLL_SECONDS / 10)
            self._scratch.hold_granted.unlink()

    def _is_orphan(self) -> bool:
        try:
            return not self._starter.is_running() or self._starter.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _exit_now(self) -> None:
        """Exit without finishing the step, since nobody could ever see the result."""
        kill_loader_workers(os.getpid())
        shutil.rmtree(self._scratch.path, ignore_errors=True)
        os._exit(0)

    def _send_error(self, record: Record) -> None:
        error, pickled = record.error, b""
        assert error is not None
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        with suppress(OSError, RuntimeError):
            summary = f"{type(error).__name__}: {text_of(error)}"
            send((pickled, summary, record.error_text), self._scratch.error(self._rank))


if __name__ in ("__main__", "__mp_main__"):  # the second is a spawned loader worker
    share_code_with_loaders()

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # multiprocessing may clear the inherited mask
    folder, *numbers = sys.argv[1:]
    sys.exit(_Worker(Scratch(Path(folder)), *map(int, numbers)).work())
