"""Live views of a model, for ``views=[...]``. They leave the training's numbers unchanged.

- The numbers stay the same, bit for bit. After each drawing the random generators, modes, buffers,
  gradients and the modules' attributes are put back. Weights that your function writes to are not.
- Together they take at most a tenth of the time. ``Boundary`` has four times the share of each
  other view, and a slow one is drawn less often. A single drawing is never cut short, so a very
  short run can exceed the share.
- They are current after a pause, a step, a rewind and the end. Those drawings are outside the
  share, and the command returns once they are done. After ``restore_best`` they show the best
  weights.
- Out of sight they cost next to nothing. While a run trains, views are drawn only for a dashboard
  that is on screen. That may be in another process, with ``processes=`` or ``tw.open_run``; a
  reader needs write access to the folder to ask for them.
- The last picture of each is kept in the run's folder and under the chart of a saved notebook. It
  is drawn at each pause and at the end, even if nobody watches. A script without a folder draws
  none.
- They look at up to 2,000 samples or 64 MB, read once and kept on the CPU. Arrays, datasets and
  ordinary DataLoaders are sampled evenly, and other iterables from their start. They are read again
  when one of your own knobs is turned.
- A training dataset of your own is never read by a view, since it may keep a random state. The view
  keeps the first batches that training draws from it.

Views are not in ``run.plot()``. They were tested on the CPU. ``python -m benchmarks.lessons views``
measures their share of the time and the boundary's frame rate.
"""

from ._boundary import Boundary
from ._confusion import Confusion
from ._curves import Fit, Forecast
from ._layers import Layers
from ._view import Plot, View
from ._worst import Worst

__all__ = ["Boundary", "Confusion", "Fit", "Forecast", "Layers", "Plot", "View", "Worst"]
