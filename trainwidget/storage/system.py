"""The file with the figures of ``run.system``."""

import json
from pathlib import Path

from ..core.record import SystemRow
from . import files


def write(folder: Path, rows: tuple[SystemRow, ...]) -> None:
    with files.replacing(folder / files.SYSTEM) as stream:
        stream.write(files.as_json(files.STAMP | {"rows": rows}))


def read(folder: Path) -> tuple[SystemRow, ...]:
    """Empty if the file is missing or damaged: no run is refused for these figures."""
    try:
        rows = json.loads((folder / files.SYSTEM).read_bytes())["rows"]
        numbers = ({name: float(value) for name, value in row.items()} for row in rows)
        return tuple(row for row in numbers if row["time"] > 0 and row["seconds"] > 0)
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return ()
