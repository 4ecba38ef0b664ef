"""Starting a run in processes of its own."""

import atexit
import sys
import weakref
from dataclasses import replace

import torch

from ... import storage
from ...core import live
from ...core.commands import Link
from ...core.display import display_of
from ...core.host import Host
from ...core.run import Run
from ...engine.access import Access
from ...engine.assembly import MakeRun, checked_script, name_of, refuse_to_hang
from ...engine.callback import Callback
from ...engine.fit_config import FitConfig
from ...engine.loop import Loop
from ...engine.trainer_config import TrainerConfig
from ...plugins.knobs.batch_size import Knobs, wire_knobs
from ...torchutil import owners
from ..ranks.peers import is_one_of_several
from .remote import Remote


class _RemoteAccess(Access):
    """The model here is a copy, brought up to date at each pause and hold, and at the end."""

    def __init__(self, local: Loop, remote: Remote) -> None:
        self._loop, self._remote = local, remote

    @property
    def link(self) -> Link:
        return self._remote

    def supersede(self) -> None:
        self._loop.superseded = True
        self._remote.record.announce()


def launch_processes(
    config: TrainerConfig,
    fit: FitConfig,
    callbacks: list[Callback],
    make_run: MakeRun,
    host: Host,
    *,
    will_wait: bool,
) -> Run:
    _check_count(fit.processes or 1, config.home)
    name = name_of(fit) if fit.folder is None else fit.name
    fit = replace(fit, name=name, replay=fit.replay and list(fit.replay))
    local = Loop(replace(config, device=None), fit, callbacks, host)
    local.control.scheduled += (script := checked_script(local))
    Knobs(local, wire_knobs(local, script))
    owners.stop_runs_on(config.model)
    if fit.folder is not None:
        storage.check_folder(fit.folder, fit.if_exists)
    local.mount()
    local.publish()
    if will_wait:
        refuse_to_hang(local)

    remote = Remote(config, local, callbacks)
    remote.launch([])
    record, access = remote.record, _RemoteAccess(local, remote)
    record.display, record.attachable = display_of(fit.show), remote.outlives
    run = make_run(record, remote, host, access)
    remote.keep(run)
    owners.claim(access)
    live.track(run, stop_at_exit=not remote.outlives)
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
