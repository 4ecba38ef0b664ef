"""The views' part of a frame. The page draws them from their data."""

from typing import Any

from ..core.facts import Scene
from ..core.present.charts import COLORS
from ..core.record import Record

# A page renews its request well within this time, for as long as it is visible.
WATCH_SECONDS = 4.0
PALETTE = (*COLORS, "#56b4e9", "#c43c39", "#7a5fd0", "#8c6444")


class Scenes:
    """Remembers what one page has been sent."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._sent: dict[int, Scene] = {}

    def news(self) -> list[dict[str, Any]]:
        news = []
        for index, scene in enumerate(self._record.views):
            sent, self._sent[index] = self._sent.get(index), scene
            if sent is not scene:
                fields = {**vars(scene), "index": index}
                if sent is not None and sent.backdrop is scene.backdrop:
                    del fields["backdrop"]
                news.append(fields)
        return news
