"""``tw.watch``: the user's own loop, in a ``with`` block or in the background."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import Any

from torch import nn

from ...core import checks
from ...core.control import threads
from ...core.display import Display
from ...plugins.options import Folder, IfExists, Knobs, Replay, RunOptions, Snapshots
from ...torchutil.devices import take_thread
from ..assembly import assemble
from ..handle import WatchedRun
from ..loop import LoopInfo, Stopped, WatchedLoop
from ..rates import Optimizers, named_optimizers
from ..state import checked_objects


def watch(
    optimizer: Optimizers,
    *,
    model: nn.Module | None = None,
    state: Iterable[Any] = (),
    steps: int | None = None,
    knobs: Knobs = (),
    paused: bool = False,
    show: bool | Display = True,
    name: str | None = None,
    folder: Folder | None = None,
    if_exists: IfExists = "error",
    replay: Replay | None = None,
    rescue: bool | int = False,
    snapshots: Snapshots = Snapshots(),
    views: Iterable[Any] = (),
    config: Any = None,
    export: Iterable[Any] = (),
) -> "Watch":
    """Give your own training loop the dashboard and the commands of a ``Run``::

        with tw.watch(optimizer, model=model) as run:
            for x, y in loader:
                ...
                optimizer.step()
                run.log(loss=loss)

    ``tw.watch(...).start(loop)`` calls ``loop(run)`` in the background instead. A list or dict of
    optimizers gives each a rate control. ``steps`` is the planned length, for the progress bar.

    With ``model`` the run has snapshots, ``undo``, ``rescue`` and ``views``. ``state`` lists
    further objects to restore, such as a scheduler and a scaler. A loop on ``run.epochs`` and
    ``run.batches`` rewinds exactly. In any other, the weights roll back and the loop goes on.
    """
    named_optimizers(optimizer)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}. Give a module, or several in an nn.ModuleList."
        )
    length = None if steps is None else checks.whole("steps", steps)
    options = RunOptions.among(locals())
    info = LoopInfo(steps=length, state=checked_objects(checks.several(state)), has_phases=True)
    return Watch(optimizer, model, info, options)


class Watch:
    """What ``watch`` returns. Nothing happens until it is entered or started."""

    def __init__(
        self, optimizer: Optimizers, model: nn.Module | None, info: LoopInfo, options: RunOptions
    ) -> None:
        self._optimizer, self._model, self._info, self._options = (
            optimizer,
            model,
            info,
            options,
        )

    def __enter__(self) -> WatchedRun:
        run, self._loop = self._assemble(blocks=True)
        try:
            self._loop.open()
        except BaseException as error:
            self._loop.close(error)
            raise
        return run

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        stopped = isinstance(error, Stopped) and error.args == (self._loop,)
        self._loop.close(None if stopped else error)
        return stopped

    def start(self, loop: Callable[[WatchedRun], object]) -> WatchedRun:
        """Call ``loop(run)`` on a thread of its own, and return the run at once."""
        if not callable(loop):
            raise TypeError(f"start was given {loop!r}. Give a function that takes the run.")
        run, watched = self._assemble(blocks=False)
        threads.start(partial(_train, loop, run, watched), watched.control.mailbox.is_over)
        if self._options.paused:
            with watched.control.hold():  # granted once the run stands where it begins
                pass
        return run

    def _assemble(self, *, blocks: bool) -> tuple[WatchedRun, WatchedLoop]:
        info, options = self._info, self._options
        return assemble(WatchedRun, self._optimizer, self._model, options, info, blocks=blocks)

    def __repr__(self) -> str:
        return "<Watch: use it in `with ... as run:`, or call its start(loop)>"


def _train(function: Callable[[WatchedRun], object], run: WatchedRun, loop: WatchedLoop) -> None:
    with ExitStack() as hosted:
        try:
            hosted.enter_context(loop.host.training())
            take_thread(loop.device)
            loop.open()
            with suppress(Stopped):
                if loop.control.ending is None:
                    function(run)
        except BaseException as error:
            loop.close(error, keep_frames=False)
        else:
            loop.close(keep_frames=False)
