"""What surrounds a run: a script or a notebook. The package's top layer supplies the real ones."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .run import Run


class Host:
    """One per run. This base shows nothing and has nobody in front of it."""

    # Someone is there who could resume a paused run.
    attended = False

    def adopt(self, run: "Run", *, show: bool, owned: bool = True) -> None:
        """Called once, on the thread that starts the run, before training begins.

        A run that is not ``owned`` is only looked at from here, so the host never stops it.
        """

    def display(self, run: "Run") -> None:
        """The run is the value of a cell, or was passed to ``display``."""
        print(run.summary())

    def has_controls(self, *, if_shown: bool = False) -> bool:
        """Whether a control can reach the run while ``wait`` blocks, or could once it is shown."""
        return False

    def waiting(self) -> AbstractContextManager[Callable[[], float]]:
        """Surrounds ``wait``. The function is called over and over; it says how long to sleep."""
        return nullcontext(lambda: 0.1)

    def training(self) -> AbstractContextManager[None]:
        """Surrounds each life of the training thread, on that thread."""
        return nullcontext()

    def plot(self, runs: Sequence["Run"], **options: Any) -> Any:
        raise NotImplementedError


class Hosts:
    """Where the top layer says how to make a host, so that lower layers need not import it."""

    make: Callable[[], Host] = Host
