"""The outputs of a shown run: its widget, and a picture that is saved with the notebook."""

import base64
import struct
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from . import shell

WIDGET = "application/vnd.jupyter.widget-view+json"
WITHOUT_WIDGETS = "trainwidget dashboard (live only while its kernel runs)"
PNG_HEADER_BYTES = 33
# JupyterLab writes "model not found" in the place of a widget whose kernel is gone. This output
# hides itself, and the next one while that holds only such words and a picture follows it.
_QUIET = """<style class="tw-quiet">
.jp-OutputArea-child:has(.tw-quiet),
.jp-OutputArea-child:has(.tw-quiet) + :not(:has(.jp-OutputArea-output *)):has(+ * img) {
  display: none;
}
</style>"""


def show_widget(widget: Any) -> None:
    view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    shell().display_pub.publish({"text/html": _QUIET, "text/plain": ""})
    shell().display_pub.publish({WIDGET: view, "text/plain": WITHOUT_WIDGETS})


class PictureOutput:
    """A PNG that can be replaced from any thread, in every cell that shows it."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._publisher = shell().display_pub  # %%capture swaps it for the length of a cell
        self._data: dict[str, str] = {"text/plain": ""}
        self._widgets: list[Any] = []
        self._shown = False

    def mirror(self, widget: Any) -> Callable[[], None]:
        """Keep its ``picture`` the same, until the returned function is called."""
        widget.picture = self._data
        self._widgets.append(widget)
        return lambda: self._widgets.remove(widget)

    def show(self) -> None:
        self._shown = True
        self._publish(shell().display_pub, update=False)

    def update(self, png: bytes, text: str, table: str) -> None:
        encoded = base64.b64encode(_tagged(png, self.id)).decode()
        # In VS Code only the plain text reaches the page, as the image's alt text.
        self._data = {"image/png": encoded, "text/plain": f"[trainwidget chart {self.id}] {text}"}
        if table:  # an output shows only one of its forms
            image = f'<img alt="trainwidget chart {self.id}" src="data:image/png;base64,{encoded}">'
            self._data = {"text/html": table + image, "text/plain": text}
        if self._shown:
            self._publish(self._publisher, update=True)
        for widget in self._widgets[:]:
            widget.picture = self._data

    def _publish(self, publisher: Any, *, update: bool) -> None:
        metadata = {"image/png": {"alt": f"trainwidget chart {self.id}"}}
        publisher.publish(self._data, metadata, transient={"display_id": self.id}, update=update)


def _tagged(png: bytes, tag: str) -> bytes:
    """Add a private chunk that makes ``tag`` appear, letter for letter, in the PNG's base64.

    A live dashboard hides its picture, and JupyterLab gives an image no mark but its data URL.
    """
    body = b"\0" + base64.b64decode(tag)  # the zero moves the tag to a multiple of three bytes
    named = b"twId" + body
    chunk = struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    return png[:PNG_HEADER_BYTES] + chunk + png[PNG_HEADER_BYTES:]
