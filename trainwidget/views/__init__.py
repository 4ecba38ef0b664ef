"""Live views of a model, for ``views=[...]``. They leave the training's numbers unchanged."""

from ._boundary import Boundary
from ._confusion import Confusion
from ._curves import Fit, Forecast
from ._layers import Layers
from ._plot import Plot
from ._view import View
from ._worst import Worst

__all__ = ["Boundary", "Confusion", "Fit", "Forecast", "Layers", "Plot", "View", "Worst"]
