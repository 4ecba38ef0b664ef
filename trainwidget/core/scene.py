"""What a view shows, as JSON-ready data. ``ui/js/views-types.d.ts`` has the shape of each kind."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["note", "error", "boundary", "matrix", "panels", "layers", "image"]


@dataclass(frozen=True)
class Scene:
    kind: Kind
    content: Mapping[str, Any]
    caption: str = ""  # what it shows, in words
    # What seldom changes. It is sent again only when it is another object.
    backdrop: Mapping[str, Any] | None = field(default=None, repr=False)
    title: str = ""
    step: int | None = None
