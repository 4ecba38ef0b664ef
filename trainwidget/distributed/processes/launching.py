"""Starting a run in processes of its own."""

import atexit
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ... import storage
from ...core import live
from ...core.commands import Link
from ...core.host import Host
from ...core.notifier import Notifier
from ...core.record import Record
from ...core.run import ModelAccess, Run
from ...features.launch import prepare
from ...storage import weights
from ...torchutil import owners
from ...torchutil.devices import is_one_of_several
from ...trainer.access import Access
from ...trainer.callback import Callback
from ...trainer.fit_config import FitConfig
from ...trainer.loop import TrainerLoop
from ...trainer.state import TrainState
from ...trainer.trainer_config import TrainerConfig
from .remote import Remote


class _RemoteAccess(Access):
    def __init__(self, local: TrainerLoop, remote: Remote) -> None:
        super().__init__(local, remote.hold_model)
        self._remote = remote

    def save_weights(self, file: Path, best: bool) -> None:
        """Read them from the folder, since the best weights never come to this process."""
        remote = self._remote
        weights.write(
            file, weights.in_folder(Path(remote.folder), remote.record, remote, best=best)
        )


def launch_processes(
    config: TrainerConfig,
    fit: FitConfig,
    callbacks: list[Callback],
    make_run: Callable[[Record, Link, Host, ModelAccess], Run],
    host: Host,
    *,
    will_wait: bool,
) -> Run:
    _check_count(fit.processes or 1, config.home)
    if fit.folder is not None:
        storage.check_folder(fit.folder, fit.if_exists)
    local = TrainerLoop(TrainState(replace(config, device=None), fit), callbacks, host)
    no_folder = replace(fit, folder=None, if_exists="error")  # that is for the processes to take
    prepare(local, local.capabilities(), no_folder, will_wait=will_wait and fit.folder is None)
    remote = Remote(config, local, callbacks)
    remote.launch([])
    remote.record.display, remote.record.attachable = local.record.display, remote.outlives
    remote.record.compared = local.record.compared
    run = make_run(remote.record, remote, host, _RemoteAccess(local, remote))
    remote.keep(run)
    owners.claim(remote)
    live.track(run, stop_at_exit=not remote.outlives)
    if fit.notify is not None:
        Notifier(remote.record, fit.notify)
    if remote.outlives:
        atexit.register(_say_if_left_running, weakref.ref(remote))
    with local.randomness.untouched():
        host.adopt(run, show=bool(fit.show))
    return run


def _check_count(processes: int, device: torch.device) -> None:
    if is_one_of_several():
        raise ValueError(
            "processes= cannot be used under torchrun, which has started them. Drop it."
        )
    if device.type == "cuda" and processes > (found := torch.cuda.device_count()):
        raise ValueError(
            f"processes={processes} needs a GPU for each, and there are {found}. Give at most that."
        )


def _say_if_left_running(reference: weakref.ref[Remote]) -> None:
    if (remote := reference()) is not None and not remote.record.ended:
        print(remote.whereabouts(), file=sys.stderr)
