"""Opening a run that is kept in a folder."""

from collections.abc import Iterable
from typing import Any

from . import hosts
from .core.run import Run
from .export._exporter import Exporter, exporters_of
from .storage import Reader, read_checkpoint
from .storage.collection import OpenedRun
from .storage.files import Folder, path_of


def load_weights(file: Folder) -> dict[str, Any]:
    """The model's ``state_dict`` in a run's "best.pt" or "latest.pt", on the CPU.

    Large frozen weights are read from the files beside it. No code from the folder is run.
    """
    path = path_of(file)
    weights: dict[str, Any] = read_checkpoint(path.parent, path.name)["model"]
    return weights


def open_run(folder: Folder, *, show: bool = True, export: Iterable[Exporter] = ()) -> Run:
    """The run that is kept in ``folder``, without its model.

    If it is still training, in any process, it is live and can be steered from here. It goes on
    showing what the folder holds, also after a resume or a new run there.
    ``export`` sends it to trackers before this returns, and a live run goes on being sent.

    - Steering needs write access to ``commands/`` in the folder. Without it you get a view with no
      controls. Re-running the cell that opened a run does not stop the run.
    - ``predict``, ``evaluate``, ``hold`` and ``save`` are refused. So is ``add_phase`` with a
      function, data or modules in the phase: name the scheduler and the trainable parts.
    - An ended run takes no commands through its folder. Resume it instead.
    - ``run.error`` keeps its type if that is built into Python, and is a ``RuntimeError``
      otherwise.

    The job writes a heartbeat twice a second. After a silence, the run is shown as follows.

    - 5 s, and the job's lock is free: failed, since the job has died.
    - 5 s, and the lock is held: a warning that the job is stalled; failed after 60 s.
    - 5 s, and the reader may not try the lock: failed.

    Commands that are waiting then raise ``tw.CommandError``, and no later job applies them.
    """
    exporters = exporters_of(export)
    run = OpenedRun(folder, host := hosts.make_host())
    for each in exporters:  # a later run in the folder must not be added to this one's curves
        reader = Reader(folder)
        each.send(Run(reader.record, reader, host, None))
    host.adopt(run, show=show, owned=False)
    return run
