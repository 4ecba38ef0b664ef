"""The dashboard. It reads a run's record and sends it commands, and knows nothing of loops.

The rate's controls follow a schedule twice a second. The slider stays still while the pointer is on
it, and the box while it has the focus. A double click on a button counts once, except on Step, ÷2
and ×2, which are made to be pressed in a row.

Thinning. A curve of more than 1,200 points is cut into 600 buckets, and each keeps its lowest
point, its highest and a non-finite one. A zoom thins only the steps in view, so at 1,200 points or
fewer all are back.

Smoothing. The smooth value at the n-th point is the mean of the last √n points or so, at most 128.
It never changes once drawn, and lags by half that window. Non-finite values are left out, and so is
a single value that outweighs all the others in the window; the raw curve still shows it. While
Smooth is on, the training value above a chart is the smoothed one.

Range. The step axis grows in a few jumps, up to the end of the plan. A spike that would flatten the
rest is cut off and flagged ▲. Zoom in on it to see all of it. Log scale applies to every chart but
accuracy.

By time, the axis grows in jumps to the end, since the end of the plan can only be guessed.

Frames. A visible dashboard gets 4 to 12 a second, or up to 20 under a speed limit, each with only
what is new. One that is scrolled away or in a hidden tab gets none, nor does a run that is still.

Until 15 s after its run ends, a visible dashboard asks the kernel for a sign of life every 2.5 s.
After 5 s of silence it says that the kernel is not answering, and after a restart or a shutdown
that the kernel is gone. A debugger's breakpoint in any cell stops the run too, and shows as that
silence.

On Colab the dashboard asks for each frame, ten times a second, because Colab is reported to deliver
only answers. It stops 3 s after the run ends, and asks again when the pointer comes to it. That
path is tested in JupyterLab, not on Colab itself.
"""

from .dashboard import Dashboard

__all__ = ["Dashboard"]
