import json

import numpy as np

from harness.made_up import run_of
from trainwidget.ui import Dashboard
from trainwidget.ui.dashboard import LiveChart


class Page:
    """Stands where the browser would: it presses a dashboard's widgets and takes its frames."""

    def __init__(self, record):
        self.record = record
        run, self.link = run_of(record)
        self.dashboard = Dashboard(run)
        (self.chart,) = [w for w in self.dashboard.widgets() if isinstance(w, LiveChart)]
        self.frames, self.buffers, self.curves = [], [], {}
        self.chart._send = self._receive

    def _receive(self, message, buffers=None):
        if message["method"] != "custom":  # the update of a trait
            return
        frame = json.loads(json.dumps(message["content"], allow_nan=False))
        points = np.frombuffer(b"".join(buffers or []), "<f8")
        if "window" in frame:
            self.curves = {}
        for curve in frame.get("curves", []):
            key, count, added = (curve["name"], curve["age"]), curve["count"], curve.get("added")
            own, points = np.split(points, [2 * count + (added["before"] if added else count)])
            rows = np.column_stack([own[:count], own[-count:] if added else own[count:-count]])
            self.curves[key] = np.vstack([self.curves[key], rows]) if added else rows
        self.buffers.append(b"".join(buffers or []))
        self.frames.append(frame)

    def say(self, **message):
        self.chart._handle_custom_msg({"view": "a", **message}, [])

    def poll(self, **wishes):
        """Ask in the way that is answered at once, with no thread."""
        self.say(type="ask", poll=True, credit=1, **wishes)
        return self.frames[-1]

    def shown(self, widget=None):
        widget = widget or self.dashboard.widget
        if not {"tw-hidden", "tw-fallback"} & set(widget._dom_classes):
            yield widget
            for child in getattr(widget, "children", ()):
                yield from self.shown(child)

    def buttons(self):
        return {w.description: w for w in self.shown() if hasattr(w, "click")}

    def field(self, label):
        """The inputs after a label."""
        rows = (w.children for w in self.shown() if "tw-field" in w._dom_classes)
        return next(row[1:] for row in rows if getattr(row[0], "value", None) == label)

    def texts(self):
        return [w.value for w in self.shown() if type(w).__name__ == "HTML"]
