"""Every run ends, with its first error, whatever fails while it cleans up."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial


def text_of(error: BaseException) -> str:
    """``str(error)``, which runs the user's code."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def each_regardless(
    stages: Iterable[Callable[[], object]],
    fail: Callable[[BaseException], None],
    within: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Each stage runs, whatever became of those before it and of its ``within`` block."""

    def enter(block: ExitStack) -> None:
        block.enter_context(within())

    for stage in stages:
        block = ExitStack()
        for part in (partial(enter, block), stage, block.close):
            try:
                part()
            except BaseException as error:
                fail(error)
