"""A framework's checkpoints on disk, which follow the run from branch to branch by being renamed.

Nothing is copied or deleted. One of abandoned steps gets a name like ``_last.ckpt.abandoned-1f3a``,
which neither a resume nor an upload to the Hub takes.
"""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


class SavedFiles:
    """Its state maps each checkpoint's path to a version, since a path may be written again."""

    def __init__(self) -> None:
        self._present: dict[str, str] = {}
        self.is_writer = True  # on several ranks, only one of them renames
        self.has_renamed = False  # a load has set a checkpoint aside

    def add(self, path: str) -> None:
        """The framework has written that checkpoint."""
        if self.is_writer:
            self._present = self.state_dict() | {path: _new_version()}

    def set_aside(self, path: str) -> bool:
        """Rename that checkpoint, if this run has written it."""
        if version := self._present.pop(path, None):
            with suppress(OSError):  # the framework or the user has removed it
                os.rename(path, _abandoned(path, version))
                return True
        return False

    def state_dict(self) -> dict[str, str]:
        return {path: version for path, version in self._present.items() if os.path.lexists(path)}

    def load_state_dict(self, state: Mapping[str, str] | None) -> None:
        """Give just those checkpoints their names. A folder of format 3 lists none."""
        wanted = dict(state or {}) if self.is_writer else {}
        for path, version in list(self._present.items()):
            if wanted.get(path) != version:
                self.has_renamed |= self.set_aside(path)
        for path, version in wanted.items():
            with suppress(OSError):
                if os.path.lexists(kept := _abandoned(path, version)):
                    if os.path.lexists(path):  # a trial wrote it, and its process was killed
                        os.rename(path, _abandoned(path, _new_version()))
                    os.rename(kept, path)
        self._present = wanted


def _new_version() -> str:
    return uuid.uuid4().hex[:8]


def _abandoned(path: str, version: str) -> Path:
    return Path(path).with_name(f"_{Path(path).name}.abandoned-{version}")
