"""What the Lightning and Hugging Face callbacks share."""

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from ...core.control import threads, turns
from ...core.journal import is_out_of_time
from ...core.run import Run
from ...features.options import RunOptions, with_run_options
from ...hosts.base import interrupts_blocked
from ...loop.best import Mode
from ...torchutil import owners
from ...torchutil.devices import default_device, take_thread
from ..assembly import assemble
from ..driver import LoopInfo, handed_over
from ..handle import FrameworkRun
from ..loop import Stopped, WatchedLoop
from .driver import FrameworkDriver
from .fields import overridden

_Assembled = tuple[Run, WatchedLoop]
_SPLIT = "train|training|val|valid|validation|eval"
_SPLIT_IN_NAME = re.compile(rf"^({_SPLIT})[_/](?=.)|(?<=.)[_/]({_SPLIT})$")


@lru_cache(maxsize=1024)
def series_name(split: str, name: str) -> str:
    """The curve for a metric. "val_loss" and "loss/val" are "valid/loss" in any ``split``."""
    if (found := _SPLIT_IN_NAME.search(name)) and "_" not in split:
        split = "train" if (found[1] or found[2]).startswith("train") else "valid"
    return f"{split}/{_SPLIT_IN_NAME.sub('', name, count=1)}"


def split_options(
    given: Mapping[str, Any], callbacks: Iterable[object]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Part the options of ``start`` into those for a new ``Watch`` and those for the trainer."""
    if any(isinstance(each, FrameworkWatch) for each in callbacks):
        raise ValueError("The trainer has a Watch already. Remove it, and give its options here.")
    ours = {"state", *(each.name for each in fields(RunOptions))} & given.keys()
    return {name: given[name] for name in ours}, {n: given[n] for n in given.keys() - ours}


class FrameworkWatch:
    """A callback that opens a run when the framework begins to train, and closes it at the end."""

    _driver: FrameworkDriver

    @with_run_options
    def __init__(self, *, state: Any = (), **options: Any) -> None:
        self._options = RunOptions(**options)
        self._listed = handed_over(state)
        self._run: Run | None = None
        self._loop: WatchedLoop | None = None  # while it trains
        self._last: WatchedLoop | None = None  # the latest, after its end too
        self._patches = ExitStack()
        self._has_warned_of_metric = False
        # Only under ``start``: how to assemble the run, which the training thread sends to the
        # thread that started it, and the run and loop that it gets back.
        self._startup: tuple[Future[Any], Future[_Assembled]] | None = None

    @property
    def run(self) -> Run | None:
        """The latest run. There is one as soon as training has begun."""
        return self._run

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, ``wrapper`` is called in that method's place, and given it first."""
        wrapped = partial(wrapper, getattr(owner, name))
        self._patches.enter_context(overridden(owner, **{name: wrapped}))

    def _open(
        self, optimizer: object, model: nn.Module, info: LoopInfo, monitor: tuple[str, Mode] | None
    ) -> WatchedLoop:
        """``monitor`` is the framework's own, which decides what is best unless we were told."""
        options, driver = self._options, self._driver
        info = replace(info, is_framework=True, state=[*self._listed, *info.state])
        if monitor and options.monitor == "valid/loss":
            options = replace(options, monitor=monitor[0], monitor_mode=monitor[1])
        if bookmark := info.bookmark:  # we do not count the steps that a scaler skips
            info = replace(info, begun=replace(info.begun, step=bookmark["step"]))
        if self._last and (folder := self._last.record.folder):  # this callback has written it
            if info.begun.step:
                options = replace(options, folder=folder, if_exists="resume")
            elif options.if_exists == "error":
                options = replace(options, if_exists="new")
        parts = FrameworkRun, lambda _: driver, optimizer, model, options, info
        if self._startup:
            request, answer = self._startup
            if not request.done():  # so that a notebook shows the run in the starter's cell
                request.set_result(partial(assemble, *parts, blocks=False))
            self._run, loop = answer.result()
        else:
            self._run, loop = assemble(*parts, blocks=True)
        self._loop = self._last = driver.loop = loop
        driver.end_state, self._has_warned_of_metric = None, False
        if self._startup:
            self._patches.enter_context(loop.host.training())
            take_thread(loop.device)
            loop.state.restart = self._restart
        return loop

    def _start(self, train: Callable[[], object], model: nn.Module | None) -> Run:
        """Call ``train`` on a thread of its own, and return once it has a run.

        ``model`` is None if each call makes a new one. Such a run cannot go back after its end.
        """
        request, answer = self._startup = Future[Any](), Future[_Assembled]()
        default = torch.get_default_device()

        def work() -> None:
            error: BaseException = RuntimeError("The trainer has ended without training.")
            try:
                take_thread(torch.device("cpu"))
                with default_device(default), interrupts_blocked(), suppress(Stopped):
                    train()
                self._close()
            except BaseException as raised:
                self._close(error := raised)
            if not request.done():
                request.set_exception(error)

        def is_over() -> bool:
            return self._last is not None and self._last.control.mailbox.is_over()

        self._restart = None if model is None else work
        if model is not None:
            owners.stop_runs_on(model)
        try:
            with turns.waiting():
                threads.start(work, is_over)
                answer.set_result(request.result()())
        except BaseException:
            answer.set_exception(Stopped())
            raise
        run, loop = answer.result()
        if self._options.paused:
            with loop.control.hold():  # granted once the run stands where it begins
                pass
        return run

    def _is_restart(self) -> bool:
        """True if we have called the framework again, for the last run to go back after its end."""
        return bool(self._last and self._last.state.is_restarted and self._last.seeker.target)

    def _is_out_of_time(self) -> bool:
        if self._loop is None or self._loop.control.ending != "stopped":
            return False
        return is_out_of_time(self._loop.record.events)

    def _before_step(self, is_first_of_epoch: bool) -> bool:
        """Serve commands before the framework fetches a step's batches. False means: stop."""
        assert self._loop is not None
        self._loop.seeker.arrive("head")
        if self._driver.end_state is not None:
            self._driver.load_end_state()
        return self._loop.boundaries.reach("head" if is_first_of_epoch else "step")

    def _log(self, values: Mapping[str, Any]) -> None:
        """Chart the values. One that cannot be is skipped, as the training does not need it."""
        assert self._loop is not None
        for series, value in values.items():
            try:
                self._loop.log_value(series, value)
            except TypeError:
                continue  # a text or a table
            except ValueError as refusal:
                if not self._has_warned_of_metric:
                    self._has_warned_of_metric = True
                    self._loop.record.warn(f"A metric is not charted. {refusal}")

    def _training_ended(self, error: BaseException | None = None) -> None:
        """Close a run that blocks its caller. Under ``start``, its thread does that afterwards."""
        if not self._startup:
            self._close(error)

    def _close(self, error: BaseException | None = None) -> None:
        loop, self._loop = self._loop, None
        if self._is_restart():  # the framework may not have begun to train
            loop = self._last
        if loop is None:
            self._patches.close()
        else:
            loop.attached.enter_context(self._patches.pop_all())
            loop.close(error, keep_frames=not self._startup)
