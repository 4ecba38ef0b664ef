"""An error in the user's code, kept without the tensors of the step that raised it."""

import traceback
from pathlib import Path

from .record import Record

_OURS = Path(__file__).parent.parent


def record_failure(record: Record, error: BaseException, *, keep_frames: bool = False) -> None:
    """``keep_frames`` is for an error that goes up the user's own stack, to be debugged there."""
    record.error, record.error_text = error, users_traceback(error)
    if not keep_frames:
        _release_frames(error, set())


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    _keep_users_frames(report)
    return "".join(report.format())


def _keep_users_frames(report: traceback.TracebackException | None) -> None:
    if report is not None:
        report.stack[:] = [frame for frame in report.stack if _is_users(Path(frame.filename))]
        _keep_users_frames(report.__cause__ or report.__context__)


def _is_users(file: Path) -> bool:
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
