"""``tw.watch``: the user's own loop, in a ``with`` block or in the background."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import nn

from ...core import checks
from ...core.control import threads
from ...features.options import RunOptions, with_run_options
from ...torchutil.devices import callers_autocast, default_device, take_thread
from ...torchutil.optimizers import Optimizers
from ..assembly import assemble, named_optimizers
from ..driver import LoopInfo, handed_over
from ..loop import Stopped, WatchedLoop
from ..ranks import refuse_sharding
from .handle import WatchedRun
from .iterators import Iterators


@with_run_options
def watch(
    optimizer: Optimizers,
    *,
    model: nn.Module | None = None,
    state: Iterable[Any] = (),
    steps: int | None = None,
    **options: Any,
) -> "Watch":
    """Give your own training loop the dashboard and the commands of a ``Run``::

        with tw.watch(optimizer, model=model) as run:
            for x, y in run.batches(loader):
                ...
                optimizer.step()
                run.log(loss=loss)

    ``tw.watch(...).start(loop)`` calls ``loop(run)`` in the background instead. A list or dict of
    optimizers gives each a rate control. ``steps`` is the planned length, for the progress bar.

    With ``model`` the run has undo, rescue, views, the best weights and checkpoints. A loop on
    ``run.steps`` or ``run.batches`` rewinds exactly; in any other, the weights roll back and the
    loop goes on. The other options are those of ``Trainer.fit``.

    The loop's own counters, and the objects with a ``state_dict`` that it uses, go back by
    themselves. Whatever else it changes is named in ``run.untracked``, and goes back if it is in
    ``state``: tensors, arrays, data frames, containers and plain objects, nested and of any size.
    Each is put back in place, as a whole. A string there names a variable, which is then also
    assigned again, as a recurrent state or a prefetched batch must be.
    """
    refuse_sharding(model if isinstance(model, nn.Module) else None)
    named_optimizers(optimizer)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}. Give a module, or several in an nn.ModuleList."
        )
    length = None if steps is None else checks.whole("steps", steps)
    info = LoopInfo(steps=length, state=handed_over(state))
    return Watch(optimizer, model, info, RunOptions(**options))


class Watch:
    """What ``watch`` returns. Nothing happens until it is entered or started."""

    def __init__(
        self, optimizer: Optimizers, model: nn.Module | None, info: LoopInfo, options: RunOptions
    ) -> None:
        self._optimizer, self._model = optimizer, model
        self._info, self._options = info, options

    def __enter__(self) -> WatchedRun:
        run, self._loop = self._assemble(self._info, blocks=True)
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
        run, watched = self._assemble(self._info, blocks=False)
        watched.function = loop
        settings = callers_autocast(watched.device), torch.get_default_device()
        watched.state.restart = partial(_train, loop, run, watched, *settings)
        threads.start(watched.state.restart, watched.control.mailbox.is_over)
        if self._options.paused:
            with watched.control.hold():  # granted once the run stands where it begins
                pass
        return run

    def _assemble(self, info: LoopInfo, *, blocks: bool) -> tuple[WatchedRun, WatchedLoop]:
        parts = self._optimizer, self._model, self._options, info
        return assemble(WatchedRun, Iterators, *parts, blocks=blocks)

    def __repr__(self) -> str:
        return "<Watch: use it in `with ... as run:`, or call its start(loop)>"


def _train(
    function: Callable[[WatchedRun], object],
    run: WatchedRun,
    loop: WatchedLoop,
    half: torch.dtype | None,
    default: torch.device,
) -> None:
    """Call the user's loop on our thread, with the autocast and default device of the starter."""
    with ExitStack() as hosted:
        try:
            hosted.enter_context(loop.host.training())
            take_thread(loop.device)
            hosted.enter_context(default_device(default))
            if half:  # a cache would keep the first step's weights
                hosted.enter_context(torch.autocast(loop.device.type, half, cache_enabled=False))
            loop.open()
            with suppress(Stopped):
                if loop.control.ending is None:
                    function(run)
        except BaseException as error:
            loop.close(error, keep_frames=False)
        else:
            loop.close(keep_frames=False)
