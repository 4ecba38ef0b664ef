"""For commands that take a while on the loop's thread, such as ``find_lr`` and ``diagnose``."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..loop.loop import Loop


@contextmanager
def activity(loop: Loop, text: str) -> Iterator[None]:
    """Show the text in the run's status during the block, which does not count as training time."""
    loop.record.activity = text
    loop.record.announce()
    loop.timing.clock.stop()
    try:
        yield
    finally:
        loop.timing.clock.start()
        loop.record.activity = ""


def is_stopping(loop: Loop) -> bool:
    """True if a stop has been sent since the command began."""
    loop.control.collect(0)
    return loop.control.stop_is_queued()
