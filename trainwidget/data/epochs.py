"""Calling ``set_epoch`` on the data, without which a sampler repeats one order."""

from typing import Any

_HOLDS = ("sampler", "batch_sampler", "dataset")


class EpochSetter:
    """Finds the loaders, samplers and datasets in ``data`` that have ``set_epoch``."""

    def __init__(self, data: Any) -> None:
        found, pending = {}, [data]
        while pending:
            if (each := pending.pop()) is not None and id(each) not in found:
                found[id(each)] = each
                held = getattr(each, "__dict__", {})
                pending += [held.get(name) for name in _HOLDS]
                if isinstance(several := held.get("datasets"), list | tuple):
                    pending += several
        # From the inside out, so that a wrapper which sets its own contents has the last word.
        self.listeners = [x for x in reversed(found.values()) if hasattr(type(x), "set_epoch")]
        self._last_pass: object = None

    def set_epoch(self, epoch: int, pass_: object) -> None:
        """Call ``set_epoch`` once a pass, and again if another, such as a sweep's, came between."""
        if self.listeners and self._last_pass is not pass_:
            self._last_pass = pass_
            for each in self.listeners:
                each.set_epoch(epoch)

    def epochs(self) -> list[int | None]:
        """The epoch that each listener is at, whoever has set it."""
        found = (getattr(x, "epoch", getattr(x, "iteration", None)) for x in self.listeners)
        return [each if isinstance(each, int) else None for each in found]

    def restore(self, epochs: list[int | None]) -> None:
        for each, now, then in zip(self.listeners, self.epochs(), epochs, strict=False):
            if then not in (None, now):
                each.set_epoch(then)
