"""Steering a loop that somebody else wrote: the user's own, Lightning's or Hugging Face's."""

from .plain.handle import WatchedRun
from .plain.watch import watch

__all__ = ["WatchedRun", "watch"]
