"""Makes a run's error read as any error of a cell does."""

import ast
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from . import shell

# IPython folds away a frame that has this among its locals. `%xmode --show` unfolds them.
HIDE = "__tracebackhide__"

IsShown = Callable[[str], bool]


def cell_of(file: str) -> str | None:
    """Such as "Cell In[3]", for the made-up file in which the kernel ran a cell."""
    name_of = getattr(shell().compile, "format_code_name", None)  # new in IPython 8.5
    name = name_of and name_of(file)
    return " ".join(name) if name else None


def note_remote_place(error: BaseException, text: str) -> None:
    """Add the traceback's ``text`` as a note to an error from another process, which has none."""
    if error.__traceback__ is None and text not in str(error):
        vars(error).setdefault("__notes__", []).append(f"\nIn the training process:\n{text}")


def fold_callers(is_shown: IsShown) -> None:
    """Fold the frames between here and the user's code, in the error that is on its way there."""
    frame = inspect.currentframe()
    while frame is not None and not is_shown(frame.f_code.co_filename):
        frame.f_locals[HIDE] = True
        frame = frame.f_back


def tidy(error: BaseException | None, is_shown: IsShown, seen: tuple[int, ...] = ()) -> None:
    """Fold the frames that are not the user's, in ``error`` and in its causes."""
    if error is None or id(error) in seen:
        return
    head = None
    for frame, instruction, line in reversed(list(_entries(error.__traceback__))):
        if not is_shown(frame.f_code.co_filename):
            frame.f_locals[HIDE] = True
        head = TracebackType(head, frame, instruction, line)
    BaseException.with_traceback(error, head)
    tidy(error.__cause__ or error.__context__, is_shown, (*seen, id(error)))


def _entries(entry: TracebackType | None) -> Iterator[tuple[FrameType, int, int]]:
    """A traceback's entries, with each emptied frame replaced by one that has no arguments.

    A failed run empties its frames to free their tensors, which IPython takes for a fault.
    """
    while entry is not None:
        frame, code, line = entry.tb_frame, entry.tb_frame.f_code, entry.tb_lineno
        names, *starred = inspect.getargs(code)
        if all(name is None or name in frame.f_locals for name in (*names, *starred)):
            yield frame, entry.tb_lasti, line
        else:
            empty = _frame_at(code, line, frame.f_globals)
            yield empty, empty.f_lasti, line
        entry = entry.tb_next


def _frame_at(code: CodeType, line: int, namespace: dict[str, Any]) -> FrameType:
    """A frame with the name and file of ``code`` that stands at that line."""
    call = ast.parse("here()", mode="eval")
    number = line - code.co_firstlineno + 1
    for node in ast.walk(call):
        vars(node).update(lineno=number, end_lineno=number, col_offset=-1, end_col_offset=-1)
    probe = compile(call, code.co_filename, "eval")
    probe = probe.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno)
    frame: FrameType = eval(probe, namespace, {"here": inspect.currentframe})
    return frame
