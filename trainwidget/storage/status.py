"""The small parts of a record, which are written whole each time: status.json and system.json."""

import builtins
import json
import platform
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import checks
from ..core.commands import ARGUMENTS, Command, command
from ..core.display import Display
from ..core.facts import (
    ENDED,
    Best,
    Gauge,
    KnobStatus,
    Memory,
    Notice,
    PhaseStatus,
    Progress,
    Sweep,
    Times,
)
from ..core.failure import text_of
from ..core.present.masking import masked
from ..core.present.report import Cure, Finding, Report
from ..core.record import Record, SystemRow
from . import files
from .log import Mark

Decode = Callable[[Any], Any]
MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"  # a writer's id ends with it
_CLOCKS_DIFFER = 120.0  # seconds, at most, between two machines


def _optional(decode: Decode) -> Decode:
    return lambda data: None if data is None else decode(data)


def _each(decode: Decode) -> Decode:
    return lambda items: tuple(map(decode, items))


def _dataclass(kind: Any, **inner: Decode) -> Decode:
    """A decoder for the dataclass ``kind``, with decoders for some of its fields."""

    def decode(data: dict[str, Any]) -> Any:
        known = data.keys() & kind.__dataclass_fields__.keys()
        return kind(**{n: inner[n](data[n]) if n in inner else data[n] for n in known})

    return decode


def _state(state: str) -> str:
    checks.choice("state", state, ("running", "paused", *ENDED))
    return state


def _error(data: dict[str, str]) -> Exception:
    """Make the error again, if its type is built in. Importing another would run its code."""
    kind = getattr(builtins, data["type"], None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):  # a few need more than a text
            return kind(data["text"])
    return RuntimeError(f"{data['type']}: {data['text']}")


report_of = _dataclass(
    Report, findings=_each(_dataclass(Finding, cure=_optional(_dataclass(Cure)))), checked=tuple
)
sweep_of = _dataclass(Sweep, rates=tuple, losses=tuple)


def _offer(data: dict[str, Any]) -> Command:
    """The command that a notice offers, less the arguments that a rescue had in format 2."""
    args = {name: data["args"][name] for name in ARGUMENTS[data["kind"]] if name in data["args"]}
    return command(data["kind"], "control", **args)


# The record's attributes, each with what turns its JSON back. The state is read first and set
# last, so that nothing else is older than it.
FIELDS: dict[str, Decode] = {
    "state": _state,
    "name": str,
    "config": lambda config: masked(dict(config)),  # earlier releases stored secrets
    "error": _optional(_error),
    "error_text": str,
    "activity": str,
    "notice": _optional(_dataclass(Notice, offer=_optional(_offer))),
    "progress": _dataclass(Progress, step=int, epoch=int),
    "plan": _each(_dataclass(PhaseStatus)),
    "endless": bool,
    "has_epochs": bool,
    "logs_itself": bool,
    "lr": float,
    "lr_ahead": _each(tuple),
    "speed": float,
    "speed_limit": _optional(float),
    "knobs": _each(_dataclass(KnobStatus, options=tuple)),
    "display": _dataclass(Display),
    "times": _dataclass(Times),
    "memory": _dataclass(Memory, nodes=_dataclass(Gauge), bytes=_dataclass(Gauge)),
    "monitor": str,
    "best": _optional(_dataclass(Best)),
    "sweep": _optional(sweep_of),
    "report": _optional(report_of),
    "earliest": _optional(int),
    "way_back": str,
    "inexact": str,
    "untracked": _each(str),
    "snapshots": _each(int),
    "undo_to": _optional(dict),
    "irreversible": str,
    "retraining": _optional(_each(int)),
    "commands": dict,
}


@dataclass(frozen=True)
class Status:
    writer: str
    beat: int  # counts the writer's heartbeats
    time: float
    open: bool  # its writer has not closed the folder
    mark: Mark
    output: tuple[str, int]
    fields: dict[str, Any]  # as JSON

    @property
    def silence(self) -> float:
        """For how many seconds its writer has surely not been heard."""
        doubt = 0.0 if self.writer.endswith(MACHINE) else _CLOCKS_DIFFER
        return max(time.time() - self.time - doubt, 0.0)

    def changes_since(self, folder: Path, before: "Status | None") -> dict[str, Any]:
        """The decoded fields that differ. The screen tells by identity that the rest do not."""
        old = before.fields if before else {}
        try:
            return {
                name: decode(self.fields[name])
                for name, decode in FIELDS.items()
                if name in self.fields and (name not in old or old[name] != self.fields[name])
            }
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise files.damaged(folder / files.STATUS, repr(error)) from None


def fields_of(record: Record) -> dict[str, Any]:
    fields = {name: getattr(record, name) for name in FIELDS}
    if (error := fields["error"]) is not None:
        fields["error"] = {"type": type(error).__name__, "text": masked(text_of(error))}
    fields["error_text"] = masked(fields["error_text"])  # it may quote a URL with its credentials
    return fields | {"output": record.output.since(0)}


def write(
    folder: Path, fields: dict[str, Any], writer: str, beat: int, mark: Mark, is_open: bool
) -> None:
    head = {"writer": writer, "beat": beat, "time": time.time(), "open": is_open, "log": mark}
    files.write(folder / files.STATUS, files.as_json(files.STAMP | head | {"run": fields}))


def read(folder: Path) -> Status:
    file = folder / files.STATUS
    try:
        data = json.loads(file.read_bytes())
        files.check_stamp(file, data)
        text, written = data["run"]["output"]
        _state(data["run"]["state"])
        return Status(
            writer=str(data["writer"]),
            beat=int(data["beat"]),
            time=float(data["time"]),
            open=bool(data["open"]),
            mark=Mark(int(data["log"]["length"]), int(data["log"]["crc"])),
            output=(str(text), int(written)),
            fields=data["run"],
        )
    except (FileNotFoundError, NotADirectoryError):
        raise files.FolderError(
            f"{folder} holds no run: it has no {files.STATUS}. Give the folder= of a run."
        ) from None
    except (ValueError, TypeError, LookupError) as error:
        raise files.damaged(file, repr(error)) from None


def progress_in(folder: Path) -> Progress:
    progress: Progress = read(folder).changes_since(folder, None)["progress"]
    return progress


def write_system(folder: Path, rows: tuple[SystemRow, ...]) -> None:
    files.write(folder / files.SYSTEM, files.as_json(files.STAMP | {"rows": rows}))


def read_system(folder: Path) -> tuple[SystemRow, ...]:
    """The rows of ``run.system``. A missing or damaged file has none, and refuses no run."""
    try:
        rows = json.loads((folder / files.SYSTEM).read_bytes())["rows"]
        numbers = ({name: float(value) for name, value in row.items()} for row in rows)
        return tuple(row for row in numbers if row["time"] > 0 and row["seconds"] > 0)
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return ()
