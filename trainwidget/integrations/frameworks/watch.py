"""What the Lightning and Hugging Face callbacks share."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import nn

from ...core.control import threads, turns
from ...core.journal import is_out_of_time
from ...core.run import Run
from ...features.options import RunOptions, with_run_options
from ...hosts.base import deaf_to_interrupts
from ...loop.best import Mode
from ...torchutil import owners
from ...torchutil.devices import default_device, take_thread
from ..assembly import assemble
from ..driver import CallbackState, LoopInfo, handed_over
from ..handle import FrameworkRun
from ..loop import Stopped, WatchedLoop
from .bookmarks import bookmark_of
from .driver import FrameworkDriver
from .fields import overridden

_SPLIT = "train|training|val|valid|validation|eval"
_SPLIT_IN_NAME = re.compile(rf"^({_SPLIT})[_/](?=.)|(?<=.)[_/]({_SPLIT})$")


@lru_cache(maxsize=1024)
def series_of(split: str, name: str) -> str:
    """Both "val_loss" and "loss/val" become "valid/loss", whichever ``split`` has logged them."""
    if (found := _SPLIT_IN_NAME.search(name)) and "_" not in split:
        split = "train" if (found[1] or found[2]).startswith("train") else "valid"
    return f"{split}/{_SPLIT_IN_NAME.sub('', name, count=1)}"


def split_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and the framework's."""
    ours = {"state", *(each.name for each in fields(RunOptions))} & given.keys()
    return {name: given[name] for name in ours}, {n: given[n] for n in given.keys() - ours}


class FrameworkWatch:
    @with_run_options
    def __init__(self, *, state: Any = (), **options: Any) -> None:
        self._options = RunOptions(**options)
        self._listed = handed_over(state)
        self._run: Run | None = None
        self._loop: WatchedLoop | None = None  # while it trains
        self._last: WatchedLoop | None = None
        self._patches = ExitStack()
        self._driver: FrameworkDriver
        self._refused = False
        # In the background: what the thread asks its starter to do, and the answer.
        self._startup_futures: tuple[Future[Any], Future[Any]] | None = None

    @property
    def run(self) -> Run | None:
        """The latest run. There is one as soon as training has begun."""
        return self._run

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, ``wrapper`` is called in that method's place, and given it first."""
        wrapped = partial(wrapper, getattr(owner, name))
        self._patches.enter_context(overridden(owner, **{name: wrapped}))

    def _open(
        self,
        driver: FrameworkDriver,
        optimizer: object,
        model: nn.Module,
        info: LoopInfo,
        monitor: tuple[str, Mode] | None,
    ) -> WatchedLoop:
        """``monitor`` is the framework's own, which decides what is best unless we were told."""
        options = self._options
        info = replace(info, is_framework=True, state=[*self._listed, *info.state])
        if monitor and options.monitor == "valid/loss":
            options = replace(options, monitor=monitor[0], monitor_mode=monitor[1])
        if bookmark := info.bookmark:  # we do not count the steps that a scaler skips
            info = replace(info, begun=replace(info.begun, step=bookmark["step"]))
        if self._last and (folder := self._last.record.folder):  # it is our own
            if info.begun.step:
                options = replace(options, folder=folder, if_exists="resume")
            elif options.if_exists == "error":
                options = replace(options, if_exists="new")
        parts = FrameworkRun, lambda _: driver, optimizer, model, options, info
        if (
            self._startup_futures and not self._startup_futures[0].done()
        ):  # a notebook shows it in the starter's cell
            self._startup_futures[0].set_result(partial(assemble, *parts, blocks=False))
        self._run, loop = (
            self._startup_futures[1].result()
            if self._startup_futures
            else assemble(*parts, blocks=True)
        )
        self._loop = self._last = driver.loop = loop
        driver.end_state = None
        self._refused = False
        if self._startup_futures:
            self._patches.enter_context(loop.host.training())
            take_thread(loop.device)
            loop.state.restart = self._restart
        return loop

    def _start(self, train: Callable[[], object], model: nn.Module | None) -> Run:
        """Call ``train`` on a thread of its own, and return once it has a run."""
        asked, answer = self._startup_futures = Future[Any](), Future[Any]()
        default = torch.get_default_device()

        def work() -> None:
            error: BaseException = RuntimeError("The trainer has ended without training.")
            try:
                take_thread(torch.device("cpu"))
                with default_device(default), deaf_to_interrupts(), suppress(Stopped):
                    train()
                self._loop = self._loop or self._awaiting()
                self._close(keep_frames=False)
            except BaseException as raised:
                self._loop = self._loop or self._awaiting()
                self._close(error := raised, keep_frames=False)
            if not asked.done():
                asked.set_exception(error)

        self._restart = work if model is not None else None
        if model is not None:
            owners.stop_runs_on(model)
        try:
            with turns.waiting():
                threads.start(
                    work, lambda: bool(self._last and self._last.control.mailbox.is_over())
                )
                answer.set_result(asked.result()())
        except BaseException:
            answer.set_exception(Stopped())
            raise
        run, loop = answer.result()
        if self._options.paused:
            with loop.control.hold():  # granted once the run stands where it begins
                pass
        return run  # type: ignore[no-any-return]

    def _awaiting(self) -> WatchedLoop | None:
        """The run for which the framework has been called again, to go back after its end."""
        last = self._last
        return last if last and last.state.is_restarted and last.seeker.target else None

    def _new_driver(self) -> FrameworkDriver:
        loop = self._awaiting()
        return cast(FrameworkDriver, loop.state.driver) if loop else FrameworkDriver(self._options)

    def _is_in_trial(self) -> bool:
        return self._loop is not None and self._loop.record.in_trial

    def _is_out_of_time(self) -> bool:
        if self._loop is None or self._loop.control.ending != "stopped":
            return False
        return is_out_of_time(self._loop.record.events)

    def _before_step(self, *, is_first_of_epoch: bool) -> bool:
        """False if the training is to end."""
        assert self._loop is not None
        self._loop.seeker.arrive("head")
        if self._driver.end_state is not None:
            self._driver.load_end_state()
        return self._loop.boundaries.reach("head" if is_first_of_epoch else "step")

    def _bookmark(self) -> CallbackState:
        """Empty while there is nothing to go on with, so that the checkpoint has no trace of us."""
        loop = self._last
        return bookmark_of(loop) if loop and (loop.record.events or loop.record.folder) else {}

    def _log(self, values: Mapping[str, Any]) -> None:
        """What cannot be charted is no reason to end a training that would go on without us."""
        assert self._loop is not None
        for series, value in values.items():
            try:
                self._loop.log_value(series, value)
            except TypeError:
                continue  # a text or a table
            except ValueError as refusal:
                if not self._refused:
                    self._refused = True
                    self._loop.record.warn(f"A metric is not charted. {refusal}")

    def _close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        loop, self._loop = self._loop, None
        if loop is None:
            self._patches.close()
        else:
            loop.attached.enter_context(self._patches.pop_all())
            loop.close(error, keep_frames=keep_frames)
