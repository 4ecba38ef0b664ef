"""What surrounds a run: a script or a notebook. The real ones are in ``hosts``."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

Handle = Any  # a Run, which holds its host


class Host:
    """One per run. This base shows nothing and has nobody in front of it."""

    # Someone is there who could resume a paused run.
    attended = False
    # The run's last picture is saved, even if nobody is there.
    keeps_picture = False

    def adopt(self, run: Handle, *, show: bool, owned: bool = True) -> None:
        """Called once, on the thread that starts the run, before training begins.

        A run that is not ``owned`` is only looked at from here, so the host never stops it.
        """

    def display(self, run: Handle) -> None:
        """The run is the value of a cell, or was passed to ``display``."""
        print(run.summary())

    def has_controls(self, *, if_shown: bool = False) -> bool:
        """Whether a control can reach the run while ``wait`` blocks, or could once it is shown."""
        return False

    def shows_pauses(self) -> bool:
        """Whether someone would see that the run has paused by itself."""
        return self.attended

    def waiting(self) -> AbstractContextManager[Callable[[], float]]:
        """Surrounds ``wait``. The function is called over and over; it says how long to sleep."""
        return nullcontext(lambda: 0.1)

    def steering(self) -> AbstractContextManager[None]:
        """Surrounds a command from the user's code, which may set an ended run going again."""
        return nullcontext()

    def training(self) -> AbstractContextManager[None]:
        """Surrounds each life of the training thread, on that thread."""
        return nullcontext()

    def plot(self, runs: Sequence[Handle], **options: Any) -> Any:
        raise NotImplementedError

    def page(self, run: Handle) -> str:
        raise NotImplementedError


def write_page(path: str | os.PathLike[str], html: str) -> None:
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(html.encode(errors="replace"))
