"""The starter's side of a run in other processes: its commands, its weights and its end."""

import shutil
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ... import storage
from ...core.commands import SUPERSEDED, Command, CommandError, Link, command
from ...core.control.pacing import is_harmless_after_end
from ...core.facts import ENDED, Notice, State
from ...core.failure import text_of, users_traceback, with_users_names
from ...core.record import Record
from ...core.run import Run
from ...torchutil import compat, owners
from ...trainer.callback import Callback
from ...trainer.loop import TrainerLoop
from ...trainer.trainer_config import TrainerConfig
from ..ranks.loop import phase_as_data
from .payload import JobPayload, Scratch, receive, send_payload
from .worker_group import WorkerGroup

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 30
_LOST_RANK_SECONDS = 3
# The commands that start new processes for a run that has ended.
_RELAUNCHING = ("add_epochs", "add_steps", "add_phase", "undo", "rewind", "rescue", "switch")
_GONE = "The run's process has ended. add_epochs() makes it go on."
_OVERWRITTEN = (
    "The model was changed here, but it trains in another process, whose weights have now replaced "
    "the change. To train on from changed weights, start a new run."
)


class _GatedRecord(Record):
    """A pause or an end shows only once the weights are in the model."""

    def __init__(self, remote: "Remote") -> None:
        super().__init__()
        self._remote = remote

    def set_state(self, state: State) -> None:
        super().set_state(self._remote.before_showing(state))

    def announce(self) -> None:
        self._remote.before_showing(self.state)
        super().announce()


class Remote:
    """The ``Link`` to the processes, and the owner of the model on this side.

    ``local`` is a loop that never runs. Its model gets the weights at each pause, hold and end.
    """

    def __init__(
        self, config: TrainerConfig, local: TrainerLoop, callbacks: list[Callback]
    ) -> None:
        self._config, self._local, self._callbacks = config, local, callbacks
        self.model, self._edits = config.model, self._count_edits()
        self._scratch = Scratch(Path(tempfile.mkdtemp(prefix="trainwidget-")))
        weakref.finalize(self, shutil.rmtree, self._scratch.path, ignore_errors=True)
        self.record = _GatedRecord(self)
        self.outlives = local.state.fit.folder is not None
        self._fit = replace(local.state.fit, processes=None)
        if not self.outlives:
            folder = self._scratch.path / "run"
            self._fit = replace(self._fit, folder=folder, name=local.record.name, notify=None)
        self._model_in_use = threading.RLock()
        self._holding = threading.RLock()
        self._holder: int | None = None
        self._launching = threading.RLock()
        self._workers: WorkerGroup | None = None
        self._failure: tuple[BaseException, str] | None = None

    def launch(self, first: list[Command]) -> None:
        local, scratch = self._local, self._scratch
        attended = local.host.attended
        payload = JobPayload(
            self._config, self._fit, self._callbacks, attended, self.outlives, first
        )
        send_payload(payload, scratch.payload)
        local.state.rates.open()
        self._random_at_launch = torch.get_rng_state()
        workers = WorkerGroup(scratch, local.state.fit.processes or 1)
        try:
            self.folder = workers.await_folder()
        finally:
            scratch.payload.unlink()
        self._fit = replace(self._fit, folder=self.folder, if_exists="resume", paused=False)
        self._workers, self._failure, self._has_last_weights = workers, None, False
        self.process_ids = [process.pid for process in workers.processes]
        self._reader = storage.Reader(self.folder, record=self.record)
        threading.Thread(
            target=self._watch, args=[workers], name="trainwidget-workers", daemon=True
        ).start()

    def keep(self, run: Run) -> None:
        """Hold the handle for ``tw.runs()`` while the processes live, and say where they are."""
        self._run = run
        if self.outlives:
            self.record.folder = Path(self.folder)
            self.record.output.write(self.whereabouts() + "\n")

    def whereabouts(self) -> str:
        return (
            f"The run is in process {' and '.join(map(str, self.process_ids))}, and outlives this "
            f"one. To see or stop it from anywhere: tw.open_run({self.folder!r})"
        )

    def _watch(self, workers: WorkerGroup) -> None:
        """Fail the run if a process dies, since one that is killed cannot write that down."""
        while self._workers is workers and not workers.any_failed():
            time.sleep(_POLL_SECONDS)
        workers.end(grace=_LOST_RANK_SECONDS if self._workers is workers else _EXIT_SECONDS)
        if self._workers is workers:
            time.sleep(_POLL_SECONDS)  # for the reader to see the last status
            if self._workers is workers:
                self._reader.give_up(workers.failure()[1])

    # What comes back.

    def before_showing(self, state: State) -> State:
        """Fetch the weights for a pause or an end, and return the state to show."""
        if state in ENDED and self._workers is not None:
            self._collect_results(self._workers, failed=state == "failed")
        elif state == "paused":
            try:
                self._load_weights()
            except Exception as error:
                text = f"The model here has not got the run's weights: {text_of(error)}"
                self.record.notice = Notice("warning", text)
        if state not in ENDED:
            return state
        self._describe_end()
        return "failed" if self._failure else state

    def _collect_results(self, workers: WorkerGroup, *, failed: bool) -> None:
        try:
            workers.end(grace=_LOST_RANK_SECONDS if failed else _EXIT_SECONDS)
            if failed:
                self._failure = workers.failure()
            self._load_weights()
            if not self._has_last_weights:
                self._load_checkpoint()
        except Exception as error:
            self._failure = self._failure or (error, users_traceback(error))
        finally:
            self._workers = None

    def _describe_end(self) -> None:
        record = self.record
        if self._failure:
            error, text = self._failure
            record.error, record.error_text = error, with_users_names(text)
        refusals = {kind: self._refusal_after_end(kind) for kind in _RELAUNCHING}
        record.commands = {**dict.fromkeys(record.commands, _GONE), **refusals}

    def _refusal_after_end(self, kind: str) -> str | None:
        if self._local.superseded:
            return SUPERSEDED
        if self._failure:
            return 'The run has failed. With a folder, start it again with if_exists="resume".'
        if kind == "undo" and self.record.undo_to is None:
            return "There is nothing to undo: no intervention has changed the training."
        if kind == "switch" and not self.record.branches:
            return "The run has no other branch."
        return None if kind in _RELAUNCHING else _GONE

    def _load_weights(self) -> None:
        taken, local = self._scratch.weights.with_suffix(".taken"), self._local
        if not self._scratch.weights.exists():
            return
        with self._model_in_use:
            try:
                self._scratch.weights.replace(taken)
            except FileNotFoundError:
                return
            sent = receive(taken, "cpu")
            taken.unlink()
            edited = self._count_edits() != self._edits
            local.state.weights.load_state_dict(sent["weights"])
            self._edits = self._count_edits()
            if "callbacks" in sent:
                self._has_last_weights = True
                local.hooks.load_state_dict(sent["callbacks"])
                # The next cell draws what it would after a thread, unless one has drawn since.
                if torch.equal(torch.get_rng_state(), self._random_at_launch):
                    local.randomness.load_state_dict(sent["random"])
            if edited:
                warnings.warn(_OVERWRITTEN, RuntimeWarning, stacklevel=1)

    def _count_edits(self) -> int:
        return compat.edit_count(self._config.model.parameters())

    def _load_checkpoint(self) -> None:
        with self._model_in_use, suppress(storage.FolderError, FileNotFoundError):
            checkpoint = storage.read_checkpoint(self.folder)
            self._local.state.weights.load_state_dict(checkpoint["state"]["weights"])
            self._local.state.rates.put_back()

    # The link, and the model's owner.

    @property
    def link(self) -> Link:
        return self

    def supersede(self) -> None:
        self._local.superseded = True
        self.record.announce()

    def hold_model(self) -> AbstractContextManager[None]:
        return (owners.owner_of(self.model) or self).link.hold()

    def submit(self, sent: Command) -> Future[Any]:
        answer: Future[Any] = Future()
        try:
            if sent.attachment is not None:
                described = self._local.state.plan.fit(sent.attachment, after=()).described
                sent = phase_as_data(sent, described)
            if sent.kind == "save":
                raise CommandError(
                    "A run in its own process is saved from its start: give folder=."
                )
            if not self.record.ended or is_harmless_after_end(sent.kind, self.record):
                return self._reader.submit(sent)
            if reason := self._refusal_after_end(sent.kind):
                raise CommandError(reason)
        except (CommandError, TypeError, ValueError) as refusal:
            answer.set_exception(refusal)
            return answer
        threading.Thread(target=self._relaunch, args=[sent, answer], daemon=True).start()
        return answer

    def _relaunch(self, sent: Command, answer: Future[Any]) -> None:
        """Resume the folder in new processes, which end the run as before and apply ``sent``."""
        try:
            with self._launching:
                if not self.record.ended:
                    self._reader.submit(sent).result()
                else:
                    stop = [command("stop", "system")] if self.record.state == "stopped" else []
                    self.launch([*stop, sent])
        except BaseException as error:
            answer.set_exception(error)
        else:
            answer.set_result(None)

    def can_block(self) -> bool:
        return threading.get_ident() != self._holder

    @contextmanager
    def hold(self) -> Iterator[None]:
        if not self.can_block():
            yield
            return
        scratch = self._scratch
        with self._holding:
            try:
                if self._workers is not None:
                    scratch.hold_asked.touch()
                    while self._workers is not None and not scratch.hold_granted.exists():
                        time.sleep(_POLL_SECONDS / 20)
                with self._model_in_use:
                    if self._workers is not None:
                        self._load_weights()
                    self._holder = threading.get_ident()
                    yield
            finally:
                self._holder = None
                scratch.hold_asked.unlink(missing_ok=True)
                scratch.hold_granted.unlink(missing_ok=True)
