"""The chart of Find rate: the loss against the rate."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ..core.facts import Sweep
from ..core.present.charts import Chart, sweep_range
from ..core.present.text import rate_text
from .panel import INK, MUTED, label_axes


def draw_sweep(axes: Axes, sweep: Sweep) -> None:
    axes.plot(sweep.rates, sweep.losses, color=INK, linewidth=1.5)
    axes.set_xscale("log")
    if (limits := sweep_range(sweep)) and limits[0] < limits[1]:
        margin = (limits[1] - limits[0]) * 0.08
        axes.set_ylim(limits[0] - margin, limits[1] + margin)
    verdict = "no rate lowered the loss"
    if sweep.lr is not None:
        verdict = f"{rate_text(sweep.lr)} is offered"
        axes.axvline(sweep.lr, color=MUTED, linewidth=0.8, linestyle="dotted")
    title = f"loss by rate, at step {sweep.step:,}: {verdict}"
    label_axes(axes, Chart(title, (), {}, percent=False, strip=False), 6)
    axes.set_xlabel("learning rate", fontsize=9, color=MUTED)
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: rate_text(rate)))
