"""What a view is, and the views that run the user's own drawing code."""

import base64
import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torch import nn

from ..core.facts import Scene
from ._context import ViewContext, ViewError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INCHES = (4.2, 3.2)
LARGE_INCHES = (2.6, 2.3)  # it is stretched to its card, so less paper makes larger type
DPI = 150


@runtime_checkable
class View(Protocol):
    """Something to show beside the curves. It needs no base class, and may have a ``data``."""

    title: str

    def draw(self, context: ViewContext) -> "Figure | str | Scene":
        """A matplotlib figure or a text. The model is in eval mode, and is put back afterwards."""


class BuiltInView:
    """The base of our views. A run works on a copy of each, so one can serve many runs."""

    title = ""
    data: Any = None
    needs_data = True
    prefers_training_data = False
    portions = 1  # of the views' time
    needs_a_step = False  # it measures across a step, so it is told before and after one

    def __init__(self, data: Any, title: str, classes: Iterable[object] | None = None) -> None:
        if isinstance(classes, str):
            raise TypeError(f"classes={classes!r} is one string. Give a name for each class.")
        self.data, self.title = data, str(title)
        self._classes = () if classes is None else tuple(map(str, classes))

    def prepare(self) -> None:
        """Slow work that is done once, before the run's clock starts."""

    def before_step(self, context: ViewContext) -> None:
        """The run calls this before the optimizer's step."""

    def after_step(self, context: ViewContext) -> None:
        """The run calls this after the optimizer's step."""

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        raise NotImplementedError

    def _class_names(self, context: ViewContext, count: int) -> list[str]:
        names = self._classes or context.schema.classes
        if names and len(names) != count:
            raise ViewError(
                f"classes has {len(names)} names, but the model tells {count} classes apart. "
                "Give one name for each, in the order of their numbers."
            )
        return list(names or map(str, range(count)))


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
        super().__init__(None, usual if title is None else title)
        self._function = draw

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
        return _scene_of(figure)


class Custom(BuiltInView):
    """A view of the user's own class."""

    def __init__(self, view: View) -> None:
        super().__init__(getattr(view, "data", None), view.title)
        self._view = view

    def draw(self, context: ViewContext) -> Scene:
        with _gradients_kept(context.model):
            return _scene_of(self._view.draw(context))


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """Set the gradients aside for the block, since a view may call backward for a saliency map."""
    gradients = [(each, each.grad) for each in model.parameters()]
    try:
        model.zero_grad()
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _scene_of(drawn: Any) -> Scene:
    if isinstance(drawn, Scene):
        return drawn
    if isinstance(drawn, str):
        return Scene("note", {"text": drawn})
    if not hasattr(drawn, "savefig"):
        raise ViewError(f"draw returned {drawn!r}. Return a matplotlib Figure or a text.")
    drawn.savefig(file := io.BytesIO(), format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
    return Scene("image", {"png": base64.b64encode(file.getvalue()).decode()})
