"""The phases of a run, fitted to its model and data, and lengthened as the user asks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ...core.facts import PhaseStatus
from ...data.sources import Source
from ...loop.steering import check_groups
from ...torchutil.compat import plain_name
from ...torchutil.optimizers import layers_of
from ..trainer_config import TrainerConfig
from .phase import Phase, described_phase
from .schedulers import ready_scheduler


@dataclass
class PhaseState:
    """A phase in the plan. Once it is over, its length is what it came to."""

    phase: Phase
    source: Source
    trainable: frozenset[str] | None
    size: int  # trainable parameters that the optimizer holds
    described: dict[str, Any]
    epochs: int | None
    steps: int | None
    start: int | None = None
    lr: float | None = None  # as it began
    may_grow: bool = False  # an on_begin that is yet to run may add parameter groups


class Plan:
    """The list of phases. Each is checked as it is added."""

    def __init__(
        self, config: TrainerConfig, phases: Sequence[Phase], source_of: Callable[[Phase], Source]
    ) -> None:
        self._config, self._source_of = config, source_of
        named = config.model.named_parameters()
        self._parameters = {plain_name(name): each for name, each in named}
        self._at_start = {name for name, each in self._parameters.items() if each.requires_grad}
        self.entries: list[PhaseState] = []
        self.known: dict[str, PhaseState] = {}  # also those that a rewind has taken out of the plan
        self._views: list[PhaseStatus] = []
        self._lazy: list[nn.Parameter] = []  # they are counted once they have a shape
        self._viewed: tuple[object, int, int] = None, 0, 0  # the entries, batch size and phase
        for phase in phases:
            if len(phases) > 1:
                refuse_ready_scheduler(phase)
            # Of all the earlier phases, only these can matter.
            namesake = [self.known[phase.name]] if phase.name in self.known else []
            self.append(self.fit(phase, after=[*namesake, *self.entries[-1:]]))

    def recount(self) -> None:
        """Count the trainable parameters again. An earlier run may have had some frozen."""
        self._at_start = {name for name, each in self._parameters.items() if each.requires_grad}
        self._count_all()

    def _count_all(self) -> None:
        self._views, self._lazy = [], [p for p in self._parameters.values() if is_lazy(p)]
        for entry in [*self.entries, *self.known.values()]:
            self._count(entry)

    def settle(self, entry: PhaseState) -> None:
        """Count the phase's parameters for good, now that its ``on_begin`` has run."""
        for each in (entry, self.known.get(entry.phase.name, entry)):
            each.may_grow = False
            self._count(each)

    def _count(self, entry: PhaseState) -> None:
        trained = self._at_start if entry.trainable is None else entry.trainable
        counted = set(trained).difference(() if entry.may_grow else self._missing(trained))
        sized = (each for name in counted if not is_lazy(each := self._parameters[name]))
        entry.size = sum(each.numel() for each in sized)

    def _missing(self, names: Iterable[str]) -> list[str]:
        held = self._config.held()
        return sorted(name for name in names if id(self._parameters[name]) not in held)

    def append(self, entry: PhaseState) -> None:
        self.known[entry.phase.name] = replace(entry)
        self.entries.append(entry)

    def fit(self, phase: Phase, *, after: Sequence[PhaseState] | None = None) -> PhaseState:
        """Check the phase against the model, the optimizer, the data and the earlier phases."""
        earlier = self.entries if after is None else after
        try:
            return self._fit(phase, earlier)
        except ValueError as error:
            raise ValueError(f'Phase "{phase.name}": {error}') from None

    def _fit(self, phase: Phase, earlier: Sequence[PhaseState]) -> PhaseState:
        if any(entry.phase.name == phase.name for entry in earlier):
            raise ValueError("the name is repeated. Give each phase a name of its own.")
        names = None if phase.trainable is None else [self._name_of(x) for x in phase.trainable]
        trainable = None if names is None else frozenset(self._parameters_under(names))
        trained = self._at_start if trainable is None else trainable
        named = phase if names is None else replace(phase, trainable=names)
        described = named._describe()  # noqa: SLF001
        source = self._source_of(phase)
        entry = PhaseState(phase, source, trainable, 0, described, phase.epochs, phase.steps)
        entry.may_grow = any(each.phase.on_begin or each.may_grow for each in [*earlier, entry])
        self._count(entry)
        if not entry.may_grow:
            self._check_optimizer(phase, trained)
        self._check_length(entry)
        return entry

    def _name_of(self, part: Any) -> str:
        if isinstance(part, str):
            return part
        model = self._config.model
        named = model.named_modules() if isinstance(part, nn.Module) else model.named_parameters()
        for name, each in named:
            if each is part:
                return plain_name(name + ".").removesuffix(".")
        if isinstance(part, nn.Sequential | nn.ModuleList):
            raise ValueError("trainable holds a slice of the model. Unpack it: [*model[2:]].")
        raise ValueError(
            f"trainable holds a {type(part).__name__} that is not in the model. If the model "
            "was made again, make the phases again too."
        )

    def _parameters_under(self, names: list[str]) -> set[str]:
        model, found = self._config.model, set()
        modules = {plain_name(name + ".")[:-1] for name, _ in model.named_modules()}
        aliases = [(plain_name(n), p) for n, p in model.named_parameters(remove_duplicate=False)]
        for name in names:
            under = {id(p) for n, p in aliases if not name or f"{n}.".startswith(f"{name}.")}
            if not under and name not in modules:
                raise ValueError(f"trainable names {name!r}, which the model does not have.")
            found |= under
        return {
            name
            for name, each in self._parameters.items()
            if id(each) in found and (each.is_floating_point() or each.is_complex())
        }

    def _check_optimizer(self, phase: Phase, trained: frozenset[str] | set[str]) -> None:
        groups = self._config.optimizer.param_groups
        if isinstance(phase.lr, list):
            check_groups(phase.lr, len(groups))
        missing = self._missing(trained)
        if phase.trainable is not None and missing:
            raise ValueError(
                f"trainable includes {missing[0]}, which the optimizer does not hold. Build the "
                "optimizer on model.parameters(): frozen ones do not move."
            )
        if len(missing) == len(trained):
            raise ValueError("no parameter is trainable. Name some with trainable=[...].")

    def _check_length(self, entry: PhaseState) -> None:
        phase, per_epoch = entry.phase, self.steps_per_epoch(entry)
        if entry.epochs and entry.steps and per_epoch:
            if entry.epochs * per_epoch != entry.steps:
                raise ValueError(
                    f"epochs={entry.epochs} of {per_epoch} steps make {entry.epochs * per_epoch} "
                    f"steps, but steps={entry.steps}. Give only one of them."
                )
            entry.steps = None
        steps = self.length(entry)[1]
        if steps is None and (isinstance(phase.scheduler, str) or isinstance(phase.warmup, float)):
            what = f"scheduler={phase.scheduler!r}"
            what = f"warmup={phase.warmup}" if isinstance(phase.warmup, float) else what
            cure = "The data has no length, so give steps." if entry.epochs else "Give it a length."
            raise ValueError(f"{what} needs to know how long the phase is. {cure}")
        if steps and phase.warmup and phase.warmup > steps:
            raise ValueError(f"warmup={phase.warmup} is longer than its {steps} steps. Shorten it.")
        ready = ready_scheduler(phase.scheduler)
        if ready is not None and ready.optimizer not in layers_of(self._config.optimizer):
            raise ValueError(
                "scheduler belongs to another optimizer. Build it on the trainer's (first) one."
            )

    def steps_per_epoch(self, entry: PhaseState) -> int | None:
        batches = entry.source.length
        return batches and math.ceil(batches / self._config.accumulate)

    def length(self, entry: PhaseState) -> tuple[int | None, int | None]:
        """The phase's length in epochs and in steps, as far as it is known."""
        per_epoch = self.steps_per_epoch(entry)
        epochs, steps = entry.epochs, entry.steps
        if per_epoch and steps is None and epochs is not None:
            steps = epochs * per_epoch
        elif per_epoch and epochs is None and steps is not None:
            epochs = math.ceil(steps / per_epoch)
        return epochs, steps

    def views(self, current: int, is_open: bool, batch_size: int) -> list[PhaseStatus]:
        """The phases for the record. Only those near the current one are usually made anew."""
        if not all(map(is_lazy, self._lazy)):
            self._count_all()
        entries, size, first = self._viewed
        self._viewed, views = (self.entries, batch_size, current), self._views
        if entries is not self.entries or size != batch_size:
            views.clear()
        groups = self._config.optimizer.param_groups
        first = max(min(first, current, len(views)), 0)
        rate = views[first - 1].lr if first else max(float(g["lr"]) for g in groups)
        for index in range(first, len(self.entries)):
            entry = self.entries[index]
            asked: Any = entry.phase.lr
            if entry.lr is not None:
                rate = entry.lr
            elif asked is not None:
                rate = max(asked) if isinstance(asked, list) else asked
            over = index < current or (index == current and not is_open)
            view = PhaseStatus(
                entry.phase.name, *self.length(entry), rate, entry.size, entry.start, over
            )
            if index > current and len(views) == len(self.entries) and view == views[index]:
                break
            views[index : index + 1] = [view]
        return list(views)

    def entry_for(self, description: dict[str, Any], after: Sequence[PhaseState]) -> PhaseState:
        """The phase that a journal or a snapshot describes."""
        known = self.known.get(description["name"])
        if known and known.described == description and known.phase not in [a.phase for a in after]:
            return replace(known)
        return self.fit(described_phase(description), after=after)

    def state_dict(self) -> dict[str, Any]:
        fields = ("described", "epochs", "steps", "start", "lr")
        return {"legs": [{name: getattr(entry, name) for name in fields} for entry in self.entries]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        entries: list[PhaseState] = []
        for saved in state["legs"]:
            entries.append(replace(self.entry_for(saved["described"], entries), **saved))
        self.entries = entries


def refuse_ready_scheduler(phase: Phase) -> None:
    if ready_scheduler(phase.scheduler) is not None:
        raise ValueError(
            f'Phase "{phase.name}": a ready scheduler serves a single phase, since building it set '
            "the rates. Use scheduler=tw.Schedule(lambda optimizer, total: ...)."
        )
