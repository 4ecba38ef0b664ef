"""A job's processes, seen from the one that started them."""

import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ...loop.ranks.peers import RankLostError
from .payload import Scratch, receive

_POLL_SECONDS = 0.02
_LOG_TAIL = 2000


class WorkerGroup:
    def __init__(self, scratch: Scratch, size: int) -> None:
        self._scratch = scratch
        self._killed: set[int] = set()
        self.processes: list[subprocess.Popen[bytes]] = []
        import_path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        env = {**os.environ, "PYTHONPATH": import_path, "TRAINWIDGET_LAUNCH": uuid.uuid4().hex}
        scratch.ready.unlink(missing_ok=True)
        for rank in range(size):
            scratch.error(rank).unlink(missing_ok=True)
            arguments = map(str, (scratch.path, rank, size, os.getpid()))
            with scratch.log(rank).open("wb") as log, _interrupts_blocked():
                # In a session of its own, it survives a restart of the kernel.
                process = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.worker", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=env,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            self.processes.append(process)

    def await_folder(self) -> str:
        """The run's folder, once the run has begun. If it cannot begin, its error is raised."""
        try:
            while not self._scratch.ready.exists():
                if self.any_failed() and not self._scratch.ready.exists():
                    self.end(grace=1)
                    raise self.failure()[0]
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self.end(grace=0)
            raise
        return str(receive(self._scratch.ready))

    def any_failed(self) -> bool:
        return any(process.poll() for process in self.processes)

    def end(self, *, grace: float) -> None:
        """Wait that long for the processes to exit, then kill what is left of them."""
        deadline = time.monotonic() + grace
        for rank, process in enumerate(self.processes):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            if process.poll() is None:
                self._killed.add(rank)
                kill_loader_workers(process.pid)
                process.kill()
                process.wait()

    def failure(self) -> tuple[BaseException, str]:
        """The first cause and its traceback. The other ranks only say that they lost one."""
        failures = [found for rank in range(len(self.processes)) if (found := self._failure(rank))]
        failures.sort(key=lambda found: isinstance(found[0], RankLostError))
        cause = "The training process ended unexpectedly."
        return failures[0] if failures else (RuntimeError(cause), cause)

    def _failure(self, rank: int) -> tuple[BaseException, str] | None:
        if self._scratch.error(rank).exists():
            pickled, summary, text = receive(self._scratch.error(rank))
            try:
                return pickle.loads(pickled), text
            except Exception:
                return RuntimeError(summary), text
        code = self.processes[rank].returncode
        if not code or rank in self._killed:
            return None
        who = f"Rank {rank}" if len(self.processes) > 1 else "The training process"
        how = f"exited with code {code}"
        if code < 0:
            name = signal.Signals(-code).name
            how = f"was killed by {name}{', as when memory runs out' if name == 'SIGKILL' else ''}"
        log = self._scratch.log(rank).read_text(errors="replace")[-_LOG_TAIL:]
        return RuntimeError(f"{who} {how}."), f"{log}\n{who} {how}.".strip()


def kill_loader_workers(process: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """New processes inherit this signal mask. VS Code interrupts all of a kernel's children."""
    if sys.platform == "win32":  # there, a new process group ignores them already
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
