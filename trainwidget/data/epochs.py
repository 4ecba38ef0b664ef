"""Telling data its epoch. A sampler with ``set_epoch`` repeats one order until it is told."""

from typing import Any

_HOLDS = ("sampler", "batch_sampler", "dataset")


class EpochTeller:
    def __init__(self, data: Any) -> None:
        found, pending = {}, [data]
        while pending:
            if (each := pending.pop()) is not None and id(each) not in found:
                found[id(each)] = each
                held = getattr(each, "__dict__", {})
                pending += [held.get(name) for name in _HOLDS]
                if isinstance(several := held.get("datasets"), list | tuple):
                    pending += several
        # From the inside out, so that a wrapper which tells its own contents has the last word.
        self.listeners = [x for x in reversed(found.values()) if hasattr(type(x), "set_epoch")]
        self._told_by: object = None

    def tell(self, epoch: int, pass_: object) -> None:
        """Once for each pass, and again if another, such as a rate sweep's, came in between."""
        if self.listeners and self._told_by is not pass_:
            self._told_by = pass_
            for each in self.listeners:
                each.set_epoch(epoch)

    def epochs(self) -> list[int | None]:
        """What each was last told, by whoever does that."""
        told = (getattr(x, "epoch", getattr(x, "iteration", None)) for x in self.listeners)
        return [each if isinstance(each, int) else None for each in told]

    def tell_each(self, epochs: list[int | None]) -> None:
        for each, now, then in zip(self.listeners, self.epochs(), epochs, strict=False):
            if then not in (None, now):
                each.set_epoch(then)
