"""What the user says about a phase."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ...core import checks
from ...loop.best import Mode as Mode
from .schedulers import SchedulerLike, schedule_of


@dataclass(frozen=True)
class Plateau:
    """Ends a phase after ``patience`` validations in a row that gain no more than ``min_delta``.

    For ``monitor`` and ``Plateau``, the direction comes from the metric's ``higher_is_better`` or
    from a word in its name, such as "loss", "error", "accuracy" or "f1". Otherwise the call is
    refused, and asks for ``monitor_mode`` or ``mode``. NaN is never best.
    """

    metric: str = "valid/loss"
    patience: int = 3
    min_delta: float = 0.0
    _: KW_ONLY
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise TypeError(f'metric={self.metric!r} is not a name. Give one: "valid/loss".')
        object.__setattr__(self, "patience", checks.whole("patience", self.patience))
        object.__setattr__(self, "min_delta", checks.amount("min_delta", self.min_delta))
        checks.choice("mode", self.mode, (None, "min", "max"))


@dataclass(frozen=True, eq=False)
class Phase:
    """A named stretch of training. With no length and no ``until``, it is ended by hand.

    ``lr`` is one number or one for each parameter group. ``warmup`` is a number of steps or a
    fraction of the phase. ``trainable`` holds modules, parameters or their names. ``on_begin`` is
    called with a context as the phase is entered. ``data`` replaces the training data.

    Each phase starts with a new epoch. An epoch that is cut short, by ``steps``, a plateau or
    ``next_phase()``, counts as an epoch and is validated like one. ``stop()`` does not validate.

    Outside ``trainable``, parameters and buffers stay bit-identical: weight decay and momentum do
    not move them, and BatchNorm and other layers that learn buffers go into eval mode. Dropout
    stays on. Build the optimizer on ``model.parameters()``, so that it holds what a later phase
    thaws.

    A phase without ``trainable`` sets no layer to eval mode, as a plain loop would not. A module
    that you put in eval mode stays so. A model that is in eval mode as a whole, as
    ``from_pretrained`` leaves it, is trained in training mode and put back afterwards.
    """

    name: str
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    lr: float | Sequence[float] | None = None
    scheduler: SchedulerLike | None = None
    warmup: int | float | None = None
    trainable: Any = field(default=None, repr=False)
    until: Plateau | None = None
    on_begin: Callable[[Any], object] | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f'A phase has name={self.name!r}. Give it one, such as "warm-up".')
        try:
            for name, value in self._checked():
                object.__setattr__(self, name, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f'Phase "{self.name}": {error}') from None

    def _checked(self) -> Iterator[tuple[str, Any]]:
        for unit in ("epochs", "steps"):
            if (length := getattr(self, unit)) is not None:
                yield unit, checks.whole(unit, length)
        if self.lr is not None:
            yield "lr", checks.rate(self.lr)
        yield "scheduler", schedule_of(self.scheduler)
        if self.warmup is not None:
            fraction = isinstance(self.warmup, Real) and 0 < float(self.warmup) < 1
            yield "warmup", float(self.warmup) if fraction else _warmup_steps(self.warmup)
        if self.trainable is not None:
            yield "trainable", tuple(_flattened(self.trainable))
        if self.until is not None and not isinstance(self.until, Plateau):
            raise TypeError(f"until={self.until!r} is unknown. Give a tw.Plateau.")
        if self.on_begin is not None and not callable(self.on_begin):
            raise TypeError(f"on_begin={self.on_begin!r} cannot be called. Give a function.")

    def _describe(self) -> dict[str, Any]:
        """For the journal. ``code`` names the fields that are not data."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.until:
            given["until"] = asdict(self.until)
        code: list[str] = [name for name in ("on_begin", "data") if name in given]
        if not isinstance(self.scheduler, str | None):
            code.append("scheduler")
        if self.trainable is not None:
            given["trainable"] = list(self.trainable)
            if not all(isinstance(each, str) for each in self.trainable):
                code.append("trainable")
        plain = {name: value for name, value in given.items() if name not in code}
        return {**plain, "code": code} if code else plain


def described_phase(description: Mapping[str, Any]) -> Phase:
    fields = dict(description)
    if code := fields.pop("code", None):
        raise ValueError(
            f'Phase "{fields["name"]}" was added with {" and ".join(map(str, code))}, which a '
            "journal cannot hold. Give the phase itself: replay=[tw.at(step).add_phase(phase)], "
            "as run.as_code() writes it."
        )
    until = fields.pop("until", None)
    return Phase(**fields, until=until and Plateau(**until))


def _warmup_steps(warmup: object) -> int:
    try:
        return checks.whole("warmup", 0 if warmup == 0 else warmup, least=0)
    except (TypeError, ValueError):
        raise ValueError(
            f"warmup={warmup!r} cannot be used. Give a number of steps, or a fraction below 1."
        ) from None


def _flattened(trainable: Any) -> Iterator[nn.Module | Tensor | str]:
    if isinstance(trainable, nn.Module | Tensor | str):
        yield trainable
    elif isinstance(trainable, Iterable):
        for each in trainable:
            yield from _flattened(each)
    else:
        raise TypeError(f"trainable holds {trainable!r}. Give modules, parameters or their names.")
