"""The mail that a loop has collected and not yet served, and what may overtake the rest."""

from collections import deque

from ..commands import CHANGES, CommandError
from .mailbox import Hold, Item, Request


def is_light(item: Item) -> bool:
    """It can be answered in the middle of long work, such as validation."""
    return isinstance(item, Hold) or item.command.kind in ("pause", "resume")


class Backlog(deque[Item]):
    def has(self, *kinds: str) -> bool:
        return any(isinstance(item, Request) and item.command.kind in kinds for item in self)

    def take_light_item(self) -> Item | None:
        for item in self:
            if is_light(item):
                self.remove(item)
                return item
            assert isinstance(item, Request)
            if item.command.source != "control" or item.command.kind not in CHANGES:
                break  # someone is blocked on it, or its order matters
        return None

    def refuse_changes_before_stop(self) -> None:
        """They waited for work that is now abandoned, and no replay could meet that state."""
        for item in [each for each in self if isinstance(each, Request)]:
            if item.command.kind == "stop":
                return
            if item.command.kind in CHANGES:
                self.remove(item)
                item.answer.set_exception(CommandError("The run was stopped first."))
