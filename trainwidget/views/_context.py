"""What a view is, and what it is given to look at."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.scene import Scene
from ..data import sample_set
from ..data.sample_set import SampleSet, cloned
from ..data.sources import Source, source_of
from ..engine.metrics.evaluation import looking
from ..engine.state import TrainState
from ..forward.calling import logits_of
from ..forward.objective import Outcome
from ..torchutil.compat import plain_name
from ..torchutil.tensors import to_device


class ViewError(ValueError):
    """A view does not fit the model or the data. Its message is all that the user needs."""


class NoData(Exception):
    """The training data can only be overheard, and no batch has come yet."""


class View:
    """Something to show beside the curves. A run works on a copy, so one serves many runs."""

    _of_function: Callable[[Any], "View"]  # set by the views package, which may use matplotlib
    _title = ""
    _data: Any = None
    _prefers_training_data = False
    _portions = 1  # of the views' time
    _needs_data = True
    _needs_a_step = False  # it measures across a step, so it is told before and after one

    def _prepare(self) -> None:
        """Slow work that is done once, before the run's clock starts."""

    def _before_step(self, context: "ViewContext") -> None:
        pass

    def _after_step(self, context: "ViewContext") -> None:
        pass

    def _draw(self, context: "ViewContext") -> Scene:
        raise NotImplementedError


class ViewContext:
    def __init__(self, loop: TrainState, views: list[View]) -> None:
        self.loop, self.meaning = loop, loop.config.meaning
        # A compiled model would be compiled again for each of the views' shapes.
        self.model: nn.Module = getattr(loop.config.model, "_orig_mod", loop.config.model)
        self._own = {id(v._data): self._source_of(v._data) for v in views if v._data is not None}
        self._knobs: object = None
        self._read: dict[Source, SampleSet] = {}
        self._overheard: dict[Source, SampleSet] = {}

    def _source_of(self, data: Any) -> Source:
        config, in_order = self.loop.config, replace(self.loop.batching, shuffle=False)
        return source_of("A view's data", data, in_order, torch.device("cpu"), config.dtype)

    def _choose(self, view: View) -> tuple[str, Source, bool]:
        """The view's data, and whether it may be read."""
        loop, valid = self.loop, self.loop.valid
        trained = loop.fit.train if loop.current.phase.data is None else loop.current.phase.data
        can_read_trained = sample_set.can_read(loop.current.source, trained, trained_on=True)
        if view._data is not None and view._data is not trained:
            return "", self._own[id(view._data)], True
        wants_valid = view._data is None and not view._prefers_training_data
        also_trained = loop.fit.valid is trained
        if (
            valid
            and wants_valid
            and sample_set.can_read(valid, loop.fit.valid, trained_on=also_trained)
        ):
            return "validation", valid, True
        return "training", loop.current.source, can_read_trained

    def listen_for(self, view: View) -> None:
        """Keep the next training batches, if they are the only way to the view's data."""
        name, source, readable = self._choose(view)
        if readable or not view._needs_data:
            return
        samples = self._overheard.setdefault(
            source, SampleSet(name, getattr(source, "count", None))
        )
        loop = self.loop

        def overhear(batch: Any) -> None:
            whole = source.length is not None and len(samples.batches) >= source.length
            if samples.full or whole or loop.current.source is not source:
                loop.stepper.overhear = None
            else:
                samples.add(batch)

        if not samples.batches:
            loop.stepper.overhear = overhear

    def samples(self, view: View) -> SampleSet:
        if (knobs := self.loop.knobs.user_values()) != self._knobs:  # they may shape the data
            self._knobs, self._read = knobs, {}
        name, source, readable = self._choose(view)
        if readable and source not in self._read:
            self._read[source] = sample_set.read(name, source)
        self.listen_for(view)
        samples = (self._read if readable else self._overheard)[source]
        if not samples.batches:
            raise NoData
        return samples

    def trains(self, parameter: Tensor) -> bool:
        """As the latest phase has it. Once the run has ended, ``requires_grad`` is put back."""
        names = self.loop.current.trainable
        if names is None or not self.loop.closing:
            return parameter.requires_grad
        named = self.model.named_parameters()
        return any(each is parameter and plain_name(name) in names for name, each in named)

    def outcome(self, batch: Any) -> Outcome:
        config = self.loop.config
        return self.loop.objective(
            self.model, cloned(batch), config.valid_forward or config.forward
        )

    def output(self, inputs: Tensor) -> Any:
        objective = self.loop.objective
        with objective.autocast():
            given = to_device(inputs.clone(), objective.device)
            return logits_of(objective.caller.output(self.model, given))

    @contextmanager
    def looking(self) -> Iterator[None]:
        loop = self.loop
        sources = [loop.train, loop.valid, loop.current.source, *self._own.values()]
        generators = [each for source in sources if source for each in source.generators]
        loss = loop.config.loss
        modules = [*self.model.modules(), *(loss.modules() if isinstance(loss, nn.Module) else ())]
        with _kept_as_they_are(modules), looking(loop.config, generators):
            yield


@contextmanager
def _kept_as_they_are(modules: list[nn.Module]) -> Iterator[None]:
    """A forward pass may leave something behind in eval mode too, such as a recurrent state."""
    plain = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    places = [place for module in plain for place in (vars(module), module._buffers)]
    entries = [dict(place) for place in places]
    buffers = [(b, b.clone()) for m in modules for b in m._buffers.values() if b is not None]
    try:
        yield
    finally:
        for place, saved in zip(places, entries, strict=True):
            place.update(saved)
            for added in place.keys() - saved.keys():
                del place[added]
        for buffer, copy in buffers:
            dense = buffer.layout == torch.strided
            if dense and buffer.shape == copy.shape and not torch.equal(buffer, copy):
                buffer.detach().copy_(copy)
