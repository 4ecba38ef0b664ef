import base64
import inspect
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..core.scene import Scene
from ._context import View, ViewContext

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INCHES = (4.2, 3.2)
DPI = 150


class Plot(View):
    """``draw(axes, model)`` draws on a fresh matplotlib ``Axes``, with the model in eval mode.

    It runs on the training thread, so it should draw on ``axes`` and leave pyplot alone.
    """

    _needs_data = False

    def __init__(self, draw: Callable[["Axes", Any], object], *, title: str | None = None) -> None:
        try:
            inspect.signature(draw).bind("axes", "model")
        except TypeError:
            raise TypeError(
                f"{draw!r} cannot draw a view. Give a function of (axes, model)."
            ) from None
        name = getattr(draw, "__name__", "")
        usual = name.replace("_", " ").strip() if name.isidentifier() else "plot"
        self._function, self._title = draw, usual if title is None else str(title)

    def _prepare(self) -> None:
        import matplotlib.backends.backend_agg
        import matplotlib.figure  # noqa: F401

    def _draw(self, context: ViewContext) -> Scene:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        figure, file = Figure(INCHES, DPI, layout="constrained"), io.BytesIO()
        canvas: Any = FigureCanvasAgg(figure)
        # The function may turn gradients on and call backward, as a saliency map does.
        gradients = [(each, each.grad) for each in context.model.parameters()]
        try:
            for parameter, _ in gradients:
                parameter.grad = None
            self._function(figure.add_subplot(), context.model)
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
        canvas.print_png(file, pil_kwargs={"compress_level": 1})
        return Scene("image", {"png": base64.b64encode(file.getvalue()).decode()})
