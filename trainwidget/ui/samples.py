"""The samples' part of a frame: each name's steps, and the one sample that the page shows."""

import base64
import time
from typing import Any

from ..core.history import HIDDEN
from ..core.record import Record
from ..core.samples.store import Sample

# However often they are logged: a picture is large, and one that flickers cannot be read.
GAP_SECONDS = 0.4


class Samples:
    """Remembers what one page has been sent. Without a pick, a name shows its latest step."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._picks: dict[str, Any] = {}
        self._seen: object = None
        self._due = 0.0
        self._sent: dict[str, tuple[list[int], Sample]] = {}

    def pick(self, steps: Any) -> None:
        steps = steps if isinstance(steps, dict) else {}
        if steps != self._picks:
            self._picks, self._seen, self._due = steps, None, 0.0

    def news(self) -> list[dict[str, Any]]:
        record, now = self._record, time.monotonic()
        if record.state == "running" and now < self._due:
            return []
        curves, kept = record.history, record.samples.kept
        seen = curves, kept, [len(curves.get(HIDDEN + name, ())) for name in kept]
        if seen == self._seen:
            return []
        self._seen, self._due, shown = seen, now + GAP_SECONDS, record.samples.on(curves)
        gone = [name for name in self._sent if name not in shown]
        self._sent = {name: sent for name, sent in self._sent.items() if name in shown}
        cards = [self._card(name, samples) for name, samples in shown.items()]
        return [{"name": name, "steps": []} for name in gone] + [card for card in cards if card]

    def _card(self, name: str, samples: list[Sample]) -> dict[str, Any] | None:
        pick, steps = self._picks.get(name), [each.step for each in samples]
        sample = samples[-1]
        if isinstance(pick, int):  # it may have been thinned out, or left on another branch
            sample = min(samples, key=lambda each: abs(each.step - pick))
        before = self._sent.get(name)
        if before == (steps, sample):
            return None
        card: dict[str, Any] = {"name": name, "steps": steps}
        if not before or before[1] != sample:
            if (data := sample.read()) is None:
                return None
            text = base64.b64encode(data) if sample.kind == "png" else data
            card["shown"] = {"step": sample.step, sample.kind: text.decode(errors="replace")}
        self._sent[name] = steps, sample
        return card
