"""What a view is."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ..core.facts import Scene
from ._context import ViewContext

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@runtime_checkable
class View(Protocol):
    """Something to show beside the curves. It needs no base class, and may have a ``data``."""

    title: str

    def draw(self, context: ViewContext) -> "Figure | str | Scene":
        """A matplotlib figure or a text. The model is in eval mode, and is put back afterwards."""


class BuiltInView:
    """How ours are scheduled. A run works on a copy, so one serves many runs."""

    title = ""
    data: Any = None
    needs_data = True
    prefers_training_data = False
    portions = 1  # of the views' time
    needs_a_step = False  # it measures across a step, so it is told before and after one

    def prepare(self) -> None:
        """Slow work that is done once, before the run's clock starts."""

    def before_step(self, context: ViewContext) -> None:
        """The run calls this before the optimizer's step."""

    def after_step(self, context: ViewContext) -> None:
        """The run calls this after the optimizer's step."""

    def draw(self, context: ViewContext) -> Scene:
        raise NotImplementedError
