"""The names in a run's folder, the format's version, and writing a file whole or not at all."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..core.commands import FolderError as FolderError

VERSION = 4
STAMP = {"format": "trainwidget", "version": VERSION}

STATUS = "status.json"
LOG = "log.jsonl"
LATEST = "latest.pt"
BEST = "best.pt"
DIVERGED = "diverged.pt"
VIEWS = "views.json"
SYSTEM = "system.json"
SAMPLES = "samples"
COMMANDS = "commands"
WATCHING = "watching"  # among the commands, left by a reader whose page is visible
LOCK = "writer.lock"
SIGNATURE = "writer.id"
PARTIAL = ".partial"
_RENAME_SECONDS, _DURABLE_RENAME_SECONDS = 0.5, 60.0  # for which a blocked rename is retried

Folder = str | os.PathLike[str]


def path_of(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(f'folder={folder!r} is not a path. Give one, such as "runs/first".')
    return Path(os.path.abspath(os.path.expanduser(folder)))


def holds_run(folder: Folder) -> bool:
    return any((path_of(folder) / name).exists() for name in (STATUS, LATEST))


def damaged(file: Path, cause: object) -> FolderError:
    return FolderError(
        f"{file} is damaged ({cause}). Restore it from a copy, or start again in another folder."
    )


def check_stamp(file: Path, content: Any) -> None:
    if not isinstance(content, dict) or content.get("format") != STAMP["format"]:
        raise FolderError(f"{file} was not written by trainwidget. Give the folder of a run.")
    if not isinstance(version := content.get("version"), int):
        raise damaged(file, "it has no version")
    if version > VERSION:
        raise FolderError(
            f"{file} has format version {version}, and this trainwidget reads up to {VERSION}. "
            "Upgrade trainwidget."
        )


def as_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    if fields := getattr(value, "__dataclass_fields__", None):
        return {name: getattr(value, name) for name in fields if name != "attachment"}
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if hasattr(value, "keys") else str(value)


def write(file: Path, data: bytes) -> None:
    with replacing(file) as stream:
        stream.write(data)


@contextmanager
def replacing(file: Path, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """Write a file atomically. A ``durable`` one also outlasts a power cut."""
    partial = file.with_name(file.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        # On Windows a reader blocks this for as long as it has the file open.
        deadline = time.monotonic() + (_DURABLE_RENAME_SECONDS if durable else _RENAME_SECONDS)
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return os.replace(partial, file)
            time.sleep(0.02)
        os.replace(partial, file)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
