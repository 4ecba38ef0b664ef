import base64
import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.facts import Scene
from ._context import ViewContext, ViewError
from ._view import BuiltInView, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INCHES = (4.2, 3.2)
LARGE_INCHES = (2.6, 2.3)  # it is stretched to its card, so less paper makes larger type
DPI = 150


class Plot(BuiltInView):
    """``draw(axes, model)`` draws on a fresh matplotlib ``Axes``, with the model in eval mode.

    It runs on the training thread, so it should draw on ``axes`` and leave pyplot alone.
    """

    needs_data = False

    def __init__(self, draw: Callable[["Axes", Any], object], *, title: str | None = None) -> None:
        try:
            inspect.signature(draw).bind("axes", "model")
        except TypeError:
            raise TypeError(
                f"{draw!r} cannot draw a view. Give a function of (axes, model)."
            ) from None
        name = getattr(draw, "__name__", "")
        usual = name.replace("_", " ").strip() if name.isidentifier() else "plot"
        self._function, self.title = draw, usual if title is None else str(title)

    def prepare(self) -> None:
        import matplotlib.backends.backend_agg
        import matplotlib.figure  # noqa: F401

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        from matplotlib.figure import Figure

        inches = LARGE_INCHES if context.record.display.large else INCHES
        figure = Figure(inches, DPI, layout="constrained")
        with _gradients_kept(context.model):
            self._function(figure.add_subplot(), context.model)
        return scene_of(figure)


class Custom(BuiltInView):
    """A view of the user's own class."""

    def __init__(self, view: View) -> None:
        self._view, self.title, self.data = view, str(view.title), getattr(view, "data", None)

    def draw(self, context: ViewContext) -> Scene:
        with _gradients_kept(context.model):
            return scene_of(self._view.draw(context))


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """A view may turn gradients on and call backward, as a saliency map does."""
    gradients = [(each, each.grad) for each in model.parameters()]
    try:
        model.zero_grad()
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


def scene_of(drawn: Any) -> Scene:
    if isinstance(drawn, Scene | str):
        return Scene("note", {"text": drawn}) if isinstance(drawn, str) else drawn
    if not hasattr(drawn, "savefig"):
        raise ViewError(f"draw returned {drawn!r}. Return a matplotlib Figure or a text.")
    drawn.savefig(file := io.BytesIO(), format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
    return Scene("image", {"png": base64.b64encode(file.getvalue()).decode()})
