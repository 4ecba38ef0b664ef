"""Opening a run that is kept in a folder."""

from collections.abc import Iterable

from . import hosts
from .core.run import Run
from .export._exporter import Exporter, exporters_of
from .storage import Reader
from .storage.files import Folder


def open_run(folder: Folder, *, show: bool = True, export: Iterable[Exporter] = ()) -> Run:
    """The run that is kept in ``folder``, without its model.

    If it is still training, in any process, it is live and can be steered from here.
    ``export`` sends it to trackers before this returns, and a live run goes on being sent.
    """
    exporters = exporters_of(export)
    reader, host = Reader(folder), hosts.make_host()
    reader.record.attachable = True
    run = Run(reader.record, reader, host, None)
    for each in exporters:
        each.send(run)
    host.adopt(run, show=show, owned=False)
    return run
