"""Reading a run's latest checkpoint, and its best weights."""

from typing import Any

from . import checkpoints, files, frozen
from .files import Folder, FolderError


def read_checkpoint(folder: Folder, name: str = files.LATEST) -> dict[str, Any]:
    """With its frozen weights, wherever in the folder they are."""
    file = files.path_of(folder) / name
    if not file.exists():
        raise FolderError(
            f"{file} is missing, so there is nothing to resume from. tw.open_run(folder) still "
            'shows the run. To start again, pass if_exists="new".'
        )
    content = checkpoints.read(file)
    keys = {"model", "state", "log", "job", "progress"} if name == files.LATEST else {"model"}
    if missing := keys - content.keys():
        raise files.damaged(file, f"it has no {min(missing)!r}")
    return frozen.resolved(file.parent, content)
