"""Opening a run that is kept in a folder."""

from . import hosts
from .core.run import Run
from .storage import Reader
from .storage.files import Folder


def open_run(folder: Folder, *, show: bool = True) -> Run:
    """The run that is kept in ``folder``, without its model.

    If it is still training, in any process, it is live and can be steered from here.
    """
    reader, host = Reader(folder), hosts.make_host()
    reader.record.attachable = True
    run = Run(reader.record, reader, host, None)
    host.adopt(run, show=show, owned=False)
    return run
