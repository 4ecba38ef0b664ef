"""A run's folder: what keeps it on disk, and the transport between processes.

One ``Writer`` at a time holds the folder's lock, and any number of ``Reader``s follow it and leave
commands as files. docs/saving.md has the format, and the rules of checkpoints and resuming.
"""

from .checkpoints import read_checkpoint
from .files import FolderError, holds_run
from .locks import check_folder, claim
from .reader import Reader
from .writer import Writer

__all__ = [
    "FolderError",
    "Reader",
    "Writer",
    "check_folder",
    "claim",
    "holds_run",
    "read_checkpoint",
]
