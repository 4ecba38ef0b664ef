"""How a run is shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import checks

AXES = ("step", "epoch", "time")
CONTROLS = (
    "pause",
    "step",
    "next_phase",
    "undo",
    "reset",
    "cool_down",
    "stop",
    "lr",
    "knobs",
    "speed",
    "more",
    "try_out",
    "why",
)


@dataclass(frozen=True, kw_only=True)
class Display:
    """The dashboard's shape, for ``show=``.

    ``controls`` names the ones to show; None is the usual set. ``large`` is type for a projector.
    ``reference`` draws named levels on a chart: ``{"accuracy": {"chance": 0.1}}``.
    ``speed_limit`` is in steps a second. ``compare`` lays other runs under this one: it takes
    runs and folders, as ``tw.compare`` does. ``x`` is the horizontal axis: "step", "epoch", or
    "time", which leaves out pauses. ``charts`` puts chosen series on one chart, under a title:
    ``{"GAN": ["train/judge", "train/maker"]}``. ``smooth=False`` starts with the raw curves.
    """

    controls: Sequence[str] | None = None
    large: bool = False
    reference: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    speed_limit: float | None = None
    compare: Any = ()
    x: str = "step"
    smooth: bool = True
    charts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.controls is not None:
            names = (self.controls,) if isinstance(self.controls, str) else tuple(self.controls)
            for name in names:
                checks.choice("controls", name, CONTROLS)
            object.__setattr__(self, "controls", names)
        object.__setattr__(self, "speed_limit", checks.speed_limit(self.speed_limit))
        object.__setattr__(self, "reference", _levels(self.reference))
        object.__setattr__(self, "compare", checks.several(self.compare))
        object.__setattr__(self, "charts", _charts(self.charts))
        checks.choice("x", self.x, AXES)

    def __getstate__(self) -> dict[str, Any]:
        """Runs cannot go to another process, and only this one draws them."""
        return vars(self) | {"compare": ()}


def _levels(reference: object) -> dict[str, dict[str, float]]:
    if not isinstance(reference, Mapping) or not all(
        isinstance(levels, Mapping) for levels in reference.values()
    ):
        raise TypeError(
            f"reference={reference!r} does not name a chart and a level. "
            'Write reference={"accuracy": {"chance": 0.1}}.'
        )
    return {
        str(chart): {str(label): checks.finite(label, level) for label, level in levels.items()}
        for chart, levels in reference.items()
    }


def _charts(charts: object) -> dict[str, tuple[str, ...]]:
    if isinstance(charts, Mapping):
        chosen = {str(title): checks.several(names) for title, names in charts.items()}
        if all(names and all(isinstance(x, str) for x in names) for names in chosen.values()):
            return chosen
    raise TypeError(
        f"charts={charts!r} does not give each chart a title and the names of its series. "
        'Write charts={"GAN": ["train/judge", "train/maker"]}.'
    )


def display_of(show: object) -> Display:
    if isinstance(show, Display):
        return show
    if not isinstance(show, bool):
        raise TypeError(f"show={show!r} is unknown. Use True, False or tw.Display(...).")
    return Display()
