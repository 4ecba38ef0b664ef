"""A run's error: recording it without the step's tensors, and cleaning up in spite of it."""

import re
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from .present.masking import masked
from .record import Record

_OURS = Path(__file__).parent.parent
_PLACE = re.compile(r'^( *(?:\| *)?)File "(.+)"(?=, line \d)', re.MULTILINE)

# A host that runs code from made-up files adds a function that gives their names, or None.
file_namers: set[Callable[[str], str | None]] = set()


def record_failure(record: Record, error: BaseException, *, keep_frames: bool = False) -> None:
    """``keep_frames`` is for an error that goes up the user's own stack, to be debugged there."""
    record.error, record.error_text = error, masked(users_traceback(error))
    if not keep_frames:
        _release_frames(error, set())


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    _keep_users_frames(report)
    return with_users_names("".join(report.format()))


def with_users_names(text: str) -> str:
    """A traceback whose files go by the names that the user knows, such as "Cell In[3]"."""

    def renamed(place: re.Match[str]) -> str:
        name = next(filter(None, (name_of(place[2]) for name_of in file_namers)), None)
        return place[1] + name if name else place[0]

    return _PLACE.sub(renamed, text)


def _keep_users_frames(report: traceback.TracebackException | None) -> None:
    if report is not None:
        report.stack[:] = [frame for frame in report.stack if is_shown(frame.filename)]
        _keep_users_frames(report.__cause__ or report.__context__)


def is_shown(name: str) -> bool:
    """Whether a traceback shows that file's frames: all but ours and torch's."""
    file = Path(name)
    in_torch = any(
        parent.name == "torch" and parent.parent.name.endswith("-packages")
        for parent in file.parents
    )
    return not (in_torch or file.is_relative_to(_OURS) or file.name == "contextlib.py")


def _release_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, AttributeError):
            error.obj = None  # it may be a tensor
        _release_frames(error.__cause__, seen)
        _release_frames(error.__context__, seen)


def text_of(error: BaseException) -> str:
    """``str(error)``, which runs the user's code and so may fail."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def run_each(
    actions: Iterable[Callable[[], object]],
    fail: Callable[[BaseException], None],
    within: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Call every action, each inside a ``within`` block, and hand any error to ``fail``.

    An action is called even if an earlier one has failed, or its own block could not be entered.
    """

    def enter(block: ExitStack) -> None:
        block.enter_context(within())

    for action in actions:
        block = ExitStack()
        for part in (partial(enter, block), action, block.close):
            try:
                part()
            except BaseException as error:
                fail(error)
