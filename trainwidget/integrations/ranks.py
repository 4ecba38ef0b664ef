"""A watched loop on several ranks: when they stop to serve commands, and the mean of their values.

Only the run's iterators are reached by every rank alike, so only there do the ranks speak. A value
is kept until then, and so one that a single rank logs makes nobody wait.
"""

import math
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..loop.metrics import Entry, MetricLog, fetched
from ..loop.ranks.control import SharedControl
from ..loop.ranks.peers import Peers
from . import refusals

_SHARDING = {"FSDP": ("FullyShardedDataParallel", "FSDPModule"), "DeepSpeed": ("DeepSpeedEngine",)}


def refuse_sharding(model: nn.Module | None) -> None:
    """Raise for FSDP or DeepSpeed. It goes by class names, so that neither is imported."""
    kinds = {
        x.__name__
        for each in (model.modules() if model is not None else ())
        for x in type(each).__mro__
    }
    for name, classes in _SHARDING.items():
        if not kinds.isdisjoint(classes):
            raise NotImplementedError(refusals.sharded(name))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP. A call of the wrapper would wait for the other ranks."""
    wrapper = getattr(model, "_orig_mod", model)
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def peers_if_any() -> Peers | None:
    is_one_of_several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return Peers() if is_one_of_several else None


class SharedValues:
    """Keeps what each rank logs until the ranks next speak."""

    def __init__(self, peers: Peers, control: SharedControl, log: MetricLog) -> None:
        self._peers, self._control, self._log = peers, control, log
        self._entries: list[Entry] = []
        self._is_urgent = False

    def add(self, step: int, name: str, value: Any, count: float, at: int | None) -> None:
        value = self._log.checked(name, value)
        self._entries.append((step, name, value, count, at))
        # A validation may be the best, whose weights are kept. A NaN may sound the alarm.
        is_unusual = not isinstance(value, Tensor) and not math.isfinite(value)
        self._is_urgent |= is_unusual or not self._log.is_of_training(name)

    def any_has_work(self, *, has_work: bool) -> bool:
        """Whether any rank needs this boundary served. If so, the values are shared too.

        It is the one collective of an ordinary step.
        """
        has_mail = self._control.has_own_mail()
        anyone, mail = self._peers.sum([has_work or has_mail or self._is_urgent, has_mail])
        self._control.anyone_has_mail = bool(mail)
        if anyone:
            self.share()
        return bool(anyone)

    def share(self) -> None:
        """Give the log the mean over the ranks of each value, weighted by their counts."""
        if not self._peers.connected:
            return
        own, self._entries, self._is_urgent = fetched(self._entries), [], False
        alike: dict[tuple[int, str, int | None, int], list[tuple[float, float]]] = {}
        for entries in self._peers.gather(own):
            seen: dict[object, int] = {}  # a name can be logged several times in one step
            for step, name, value, count, at in entries:
                turn = seen[step, name] = seen.get((step, name), -1) + 1
                alike.setdefault((step, name, at, turn), []).append((float(value), count))
        for (step, name, at, _), values in sorted(alike.items(), key=lambda item: item[0][0]):
            count = sum(each for _, each in values)
            is_same = len({value for value, _ in values}) == 1  # weighing it could round it
            mean = values[0][0] if is_same else sum(x * n for x, n in values) / count
            self._log.add(name, mean, count / len(values), at, step=step)
        self._log.flush(whole=True)
