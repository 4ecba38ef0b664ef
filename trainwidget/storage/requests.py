"""Commands as files, and their answers. A file holds data, and is checked as a call would be."""

import json
import stat
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..core import checks
from ..core.commands import ARGUMENTS, Command, CommandError, command
from ..core.facts import Sweep
from ..core.failure import text_of
from ..core.present.report import Report
from . import files, status

SUFFIX = ".json"
_MOST_BYTES = 2**23  # the largest image that can be logged fits
SOURCES = ("code", "control", "interrupt", "system")
_PHASE_FIELDS = {"name", "epochs", "steps", "lr", "scheduler", "warmup", "trainable", "until"}
_REFUSALS = {kind.__name__: kind for kind in (CommandError, ValueError, TypeError)}

# Commands that no file may carry. "save" would let whoever steers choose where the job writes.
LOCAL_ONLY = {"save": "This run is in a folder already. Copy the folder to have it elsewhere."}


def check_sendable(sent: Command) -> None:
    """Refuse a command that cannot go through a folder."""
    if sent.kind in LOCAL_ONLY:
        raise CommandError(LOCAL_ONLY[sent.kind])
    if sent.kind == "add_phase" and (others := sent.args["phase"].keys() - _PHASE_FIELDS):
        named = sent.args["phase"]["code"] if others == {"code"} else sorted(others)
        raise CommandError(
            f"Only data reaches a run through its folder, and not this phase's {named}. Name the "
            'scheduler and the trainable parts, as in scheduler="cosine", trainable=["head"].'
        )


def write(file: Path, sent: Command, writer: str) -> None:
    content = {"writer": writer, "kind": sent.kind, "args": sent.args, "source": sent.source}
    files.write(file, files.as_json(content))


def read(file: Path, writer: str) -> Command:
    facts = file.lstat()
    if not stat.S_ISREG(facts.st_mode) or facts.st_size > _MOST_BYTES:
        raise ValueError(f"{file.name} is not a small plain file.")
    data = json.loads(file.read_bytes())
    if not isinstance(data, dict) or data.keys() != {"writer", "kind", "args", "source"}:
        raise ValueError(f"{file.name} is not a command. It needs writer, kind, args and source.")
    if data["writer"] != writer:
        raise CommandError("The command was meant for an earlier job in this folder.")
    kind, args = data["kind"], data["args"]
    checks.choice("kind", kind, ARGUMENTS)
    checks.choice("source", data["source"], SOURCES)
    if not isinstance(args, dict) or not args.keys() <= ARGUMENTS[kind].keys():
        raise TypeError(f"{kind} takes {list(ARGUMENTS[kind])}, but was given {args!r}.")
    received = command(kind, data["source"], **args)
    check_sendable(received)
    return received


def answer_of(done: Future[Any]) -> dict[str, Any]:
    if (refusal := done.exception()) is not None:
        kinds = (name for name, kind in _REFUSALS.items() if isinstance(refusal, kind))
        return {"refusal": next(kinds, "CommandError"), "text": text_of(refusal)}
    if isinstance(done.result(), Report):
        return {"report": done.result()}
    return {"sweep" if isinstance(done.result(), Sweep) else "result": done.result()}


def resolve(future: Future[Any], answer: dict[str, Any]) -> None:
    if "refusal" in answer:
        future.set_exception(_REFUSALS.get(answer["refusal"], CommandError)(answer["text"]))
    elif "report" in answer:
        future.set_result(status.report_of(answer["report"]))
    else:
        sweep = answer.get("sweep")
        future.set_result(status.sweep_of(sweep) if sweep else answer.get("result"))
