"""A run's folder: what keeps it on disk, and the transport between processes."""

from .claims import Claim, check_folder, claim
from .files import FolderError, holds_run
from .latest import read_checkpoint
from .reader import Reader
from .writer import Writer

__all__ = [
    "Claim",
    "FolderError",
    "Reader",
    "Writer",
    "check_folder",
    "claim",
    "holds_run",
    "read_checkpoint",
]
