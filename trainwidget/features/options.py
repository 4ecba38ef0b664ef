"""The options that a run takes in every loop."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, TypeVar, cast

from ..core import checks
from ..core.display import Display, display_of
from ..core.every import Every, interval
from ..core.replay import ScheduledCommand
from ..loop.best import Mode
from .knobs.knob import Knob

Folder = str | os.PathLike[str]
IfExists = Literal["error", "resume", "new"]
Knobs = Iterable[Knob | str]
Replay = Iterable[ScheduledCommand | Mapping[str, Any]]
T = TypeVar("T", bound="RunOptions")
F = TypeVar("F", bound=Callable[..., Any])
RESCUES = 5


@dataclass(frozen=True, kw_only=True)
class Snapshots:
    """For undo: how often the state is copied within an epoch, and the memory for all copies.

    ``every`` is 200 steps, or 10 in a loop that rolls back, as far as time allows. Without
    ``megabytes`` they take a quarter of the free memory, and then of the free temporary disk.

    - They take up to a quarter of the free memory, container limits included. Older ones then go to
      a quarter of the free temporary disk, in files that even a kill leaves nothing of.
    - Frozen weights of over 32 MB are not copied until they thaw. If they change without gradients,
      as an averaged teacher does, they are copied from then on, and the snapshots before are
      dropped.
    - With ``folder=``, the start and the last 15 interventions are also kept there, so undo reaches
      back past a resume.
    - ``snapshots=tw.Snapshots(megabytes=n)`` sets the memory. Only a snapshot that undo needs and
      that exceeds it goes to disk. If not even the first fits, or ``n`` is 0, there are none.
    - Without room the run trains on, and says beforehand that a change could not be undone.
    """

    every: Every | None = None
    megabytes: float | None = None

    def __post_init__(self) -> None:
        if self.every is not None and interval("every", self.every).steps is None:
            raise ValueError("Snapshots: each epoch has one already. Give every=Every(steps=...).")
        if self.megabytes is not None:
            checks.amount("megabytes", self.megabytes)


@dataclass(frozen=True, kw_only=True)
class MemoryWatch:
    """Limits on the autograd graph, in nodes. None is no limit. A steady graph only warns.

    A model that stores a tensor with its graph, such as ``self.losses.append(loss)``, leaks that
    graph at every step. The watch counts the autograd nodes behind the loss and behind the
    attributes of the model's modules. It samples at most 128 steps apart, and at most 16 apart
    while the count grows.

    - ``warn_at=25_000``: Warns once at this many nodes, or earlier on steady growth, and names the
      attribute.
    - ``limit=50_000``: A graph that is still growing here pauses the run. After a resume, the limit
      is twice the count. A large but steady graph goes on.
    - ``on_limit="pause"``: ``"detach"`` detaches the held tensors and goes on.
    - ``warn=True``: ``False`` turns the warning off. ``None`` turns either limit off.
    """

    warn_at: int | None = 25_000
    limit: int | None = 50_000
    on_limit: Literal["pause", "detach"] = "pause"
    warn: bool = True

    def __post_init__(self) -> None:
        for name in ("warn_at", "limit"):
            if getattr(self, name) is not None:
                checks.whole(name, getattr(self, name))
        checks.choice("on_limit", self.on_limit, ("pause", "detach"))


@dataclass(frozen=True, eq=False, kw_only=True)
class RunOptions:
    """``Trainer.fit`` explains each. ``with_run_options`` gives them to any other function."""

    paused: bool = False
    show: bool | Display = True
    name: str | None = None
    folder: Folder | None = None
    if_exists: IfExists = "error"
    replay: Replay | None = None
    knobs: Knobs = ()
    rescue: bool | int = False
    views: Iterable[Any] = ()
    snapshots: Snapshots = Snapshots()
    memory: MemoryWatch = MemoryWatch()
    monitor: str = "valid/loss"
    monitor_mode: Mode | None = None
    restore_best: bool = False
    checkpoint_every: Every | None = None
    max_time: float | timedelta | None = None
    notify: Callable[[str], object] | None = None
    config: Any = None
    export: Iterable[Any] = ()

    def __post_init__(self) -> None:
        for name in ("knobs", "views", "export"):
            object.__setattr__(self, name, checks.several(getattr(self, name)))
        if not isinstance(self.replay, str | ScheduledCommand | None):  # it is read more than once
            object.__setattr__(self, "replay", list(self.replay))
        checks.choice("if_exists", self.if_exists, ("error", "resume", "new"))
        if self.folder is None and self.if_exists != "error":
            raise ValueError(f"if_exists={self.if_exists!r} needs a folder. Give folder=... too.")
        checks.instance("snapshots", self.snapshots, Snapshots)
        checks.instance("memory", self.memory, MemoryWatch)
        checks.instance("monitor", self.monitor, str)
        checks.choice("monitor_mode", self.monitor_mode, (None, "min", "max"))
        if self.checkpoint_every is not None:
            interval("checkpoint_every", self.checkpoint_every)
        display_of(self.show)
        self.rescues()
        self.max_seconds()
        if self.notify is not None:
            _check_notify(self.notify)

    @classmethod
    def among(cls: type[T], arguments: Mapping[str, Any]) -> T:
        """The options among the ``locals()`` of a function that lists them."""
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def rescues(self) -> int:
        if isinstance(self.rescue, bool):
            return RESCUES if self.rescue else 0
        return checks.whole("rescue", self.rescue, least=0)

    def max_seconds(self) -> float | None:
        given: object = self.max_time
        if given is None:
            return None
        seconds = given.total_seconds() if isinstance(given, timedelta) else given
        if isinstance(seconds, bool) or not isinstance(seconds, Real):
            raise TypeError(
                f"max_time={given!r} is not a length of time. Give seconds, or a timedelta such "
                "as timedelta(hours=11)."
            )
        return checks.amount("max_time", seconds, zero=False)


def _check_notify(notify: Any) -> None:
    """Refuse what cannot take a line of text, without quoting it: a URL may hold a secret."""
    cure = "Give a plain function that takes one line of text, such as print."
    if not callable(notify):
        raise TypeError(f"notify is a {type(notify).__name__}, which cannot be called. {cure}")
    if inspect.iscoroutinefunction(notify):
        raise TypeError(f"notify is async, and nothing would await it. {cure}")
    try:
        signature = inspect.signature(notify)
    except (TypeError, ValueError):  # some that are built in have none
        return
    try:
        signature.bind("")
    except TypeError as error:
        raise TypeError(f"notify cannot be called with a text: {error}. {cure}") from None


def with_run_options(function: F) -> F:
    """Give the function's ``**options`` the signature of ``RunOptions``, for Shift-Tab too."""
    own = inspect.signature(function)
    shared = inspect.signature(RunOptions).parameters.values()
    signature = own.replace(parameters=[*list(own.parameters.values())[:-1], *shared])

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return cast(F, call)
