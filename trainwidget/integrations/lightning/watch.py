"""Lightning's Trainer as a watched loop. It goes back just before it fetches a batch.

Every private name of Lightning that we use is in this folder. Checked against 2.6.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import signature
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ...core import checks
from ...core.facts import Progress
from ...core.run import Run
from ...loop.cursor import DataCursor
from .. import refusals
from ..driver import LoopInfo
from ..frameworks.driver import FrameworkDriver, bookmark_of
from ..frameworks.fields import overridden
from ..frameworks.watch import FrameworkWatch, series_name, split_options
from ..loop import Stopped
from . import checkpoints, rich_bar
from .format3 import Format3
from .state import LightningState


def start(trainer: Trainer, module: LightningModule, *data: Any, **options: Any) -> Run:
    """Call ``trainer.fit`` in the background, and return the run once it has begun.

    The options are ``Watch``'s. The data and any others, such as ``ckpt_path``, go to ``fit``.
    """
    ours, theirs = split_options(options, vars(trainer)["callbacks"])
    watch = Watch(**ours)

    def train() -> None:
        vars(trainer)["callbacks"].insert(0, watch)
        try:
            trainer.fit(module, *data, **theirs)
        finally:
            vars(trainer)["callbacks"].remove(watch)
            theirs.pop("ckpt_path", None)  # a further call goes on from a snapshot

    return watch._start(train, module)


def fit(trainer: Trainer, module: LightningModule, *data: Any, **options: Any) -> Run:
    """``start(...).wait()``. The controls stay live while the cell waits."""
    return start(trainer, module, *data, **options).wait()


class _Loader:
    """Stands for a training loader. Each of its iterators is the cursor."""

    def __init__(self, given: Any, cursor: DataCursor) -> None:
        self._given, self._cursor = given, cursor

    def __iter__(self) -> Iterator[Any]:
        self._cursor.begin(self._given).begin_early()
        return self._cursor

    def __len__(self) -> int:
        return len(self._given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._given, name)


class Watch(FrameworkWatch, Callback):
    """Shows and steers each ``fit``. The options are those of ``tw.watch``; ``run`` is the run.

    - What the module passes to ``self.log`` is charted, as ``train/`` or ``valid/`` by its name, or
      else by the loop that logged it. If no training loss is logged by step, the one that
      ``training_step`` returns is used. In an epoch's row, a value logged by step is a plain mean.
    - Stop ends the fit before the next batch, whatever ``min_epochs`` says.
    - Rates and knobs that you set are kept in Lightning's checkpoints. A fit from one goes on with
      them and, given ``folder=`` and ``if_exists="resume"``, with the curves up to its step.
    """

    _state: LightningState

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._loaded: dict[str, Any] | None = None
        if stage == "fit":
            for name in ("FSDP", "DeepSpeed", "ModelParallel"):
                if any(name in each.__name__ for each in type(trainer.strategy).__mro__):
                    raise NotImplementedError(refusals.sharded(name))
            self._trainer, fit_loop = trainer, trainer.fit_loop
            if not self._is_restart():
                self._driver = FrameworkDriver(self._options)
            self._wrap(fit_loop, "_load_combined_loader_states", self._take_loaders)
            self._wrap(fit_loop, "advance", self._epoch)
            self._wrap(fit_loop.epoch_loop, "advance", self._batch)

    def _take_loaders(self, load: Callable[[], None]) -> None:
        """Lightning has just set up its training loaders. Have their batches pass through us."""
        load()
        combined = self._trainer.fit_loop._combined_loader
        assert combined is not None
        for index, each in enumerate(combined.flattened):
            given = getattr(each, "_given", each)
            combined.flattened[index] = _Loader(given, self._driver.cursor(index))

    def state_dict(self) -> dict[str, Any]:
        """The rates and knobs that were set by hand, which Lightning keeps in its checkpoints."""
        return bookmark_of(self._last) if self._last else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        driver = self._driver
        if self._is_restart():
            self._state.begin_again()
        else:
            driver.framework = self._state = LightningState(trainer, driver.doubt)
            driver.from_format3 = Format3(self._state)
            driver.mend_checkpoints = partial(checkpoints.mend, trainer)
        self._patches.callback(self._state.close)
        for each in checkpoints.on_disk(trainer):
            self._wrap(each, "_save_checkpoint", partial(checkpoints.write, driver))
            self._wrap(each, "_link_checkpoint", partial(checkpoints.write, driver))
            self._wrap(each, "_remove_checkpoint", partial(checkpoints.remove, driver))
        self._seen: dict[str, Tensor] = {}
        self._fresh("valid")  # the sanity check's
        self._stepwise: set[str] = set()  # the series that are logged by step
        self._logs_loss = False
        # Lightning counts a step for each optimizer.
        count, epochs = len(trainer.optimizers), trainer.max_epochs or -1
        begun = Progress(trainer.global_step // count, trainer.current_epoch)
        steps = trainer.estimated_stepping_batches
        steps = min(steps, math.ceil(trainer.max_steps / count)) if trainer.max_steps > 0 else steps
        info = LoopInfo(
            begun=begun,
            bookmark=self._loaded,
            epochs=epochs - begun.epoch if epochs > begun.epoch else None,
            steps=max(int(steps) - begun.step, 0) if 0 < steps < math.inf else None,
            data=trainer.train_dataloader,
            batch_loss=partial(_batch_loss, trainer, module),
            valid=trainer.val_dataloaders,
            state=checks.several(getattr(trainer.precision_plugin, "scaler", None)),
            roots=self._state.roots(),
            batches_a_step=trainer.accumulate_grad_batches,
            schedules_by_epoch=any(x.interval == "epoch" for x in trainer.lr_scheduler_configs),
        )
        judges: list[Any] = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
        own = [(_series("valid", x.monitor), x.mode) for x in judges if getattr(x, "monitor", None)]
        self._open(trainer.optimizers, module, info, own[0] if own else None).open()

    def _epoch(self, advance: Callable[[], None]) -> None:
        """Wraps the fit loop's ``advance``, which trains one epoch."""
        if self._loop and not self._loop.position.epoch_open:  # it has resumed in mid-epoch
            self._loop.tracker.begin_epoch()
        try:
            advance()
        except Stopped:
            self._trainer.should_stop |= self._is_out_of_time()  # as its own Timer leaves it
            raise StopIteration from None  # Lightning's own way out, which ends the fit in order

    def _batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        """Wraps the epoch loop's ``advance``, which fetches a batch and trains on it."""
        if loop := self._loop:
            trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
            # The module's own end of a batch comes after ours. Lightning has gathered its values
            # by now, and ``callback_metrics`` would gather them again.
            connector = trainer._logger_connector
            follows_batch = connector._first_loop_iter is not None
            self._log(self._fresh("train", connector._callback_metrics if follows_batch else None))
            is_first = not epoch_loop.batch_progress.current.ready
            if not self._before_step(is_first_of_epoch=is_first):
                raise Stopped(loop)
            if self._driver.has_moved:
                self._driver.has_moved = False
                self._fresh("train")  # they are old ones, put back
            fetcher = trainer.fit_loop._data_fetcher  # a rewind may have brought an earlier one
        advance(fetcher)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log_epoch()
            self._loop.tracker.begin_epoch()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if self._loop:
            self._loop.plugins.on_batch(batch)
            if (live := rich_bar.in_notebook(trainer)) and "refresh" not in vars(live):
                self._patches.callback(live.refresh)  # so that it ends at its last state
                self._wrap(live, "refresh", rich_bar.Throttle())

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        if self._loop:
            self._loop.drop_gradients()
            for rate in self._loop.rates:
                rate.after_closure()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if self._loop:
            values = self._fresh("train")
            self._logs_loss |= "train/loss" in values
            if not self._logs_loss and isinstance(outputs, dict) and "loss" in outputs:
                # Lightning has divided it among the accumulated batches.
                values["train/loss"] = outputs["loss"] * trainer.accumulate_grad_batches
            self._stepwise.update(values)
            self._log(values)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log(self._fresh("train"))

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._loop:
            self._loop.boundaries.reach("log")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log(self._fresh("valid"))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log_epoch()
        self._training_ended()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._training_ended()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._training_ended(exception)

    def _log_epoch(self) -> None:
        values = self._fresh("train")
        self._log({name: value for name, value in values.items() if name not in self._stepwise})

    def _fresh(self, split: str, metrics: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """What was logged since the last look.

        Lightning keeps the latest value under every name, whichever loop logged it. A new value
        is told by its memory, which cannot be an old one's while we hold on to that.
        """
        if metrics is None:
            metrics = self._trainer.callback_metrics
        fresh = {}
        for name, value in metrics.items():
            old = self._seen.get(name)
            if old is value or not isinstance(value, Tensor):
                continue
            self._seen[name] = value
            is_new = old is None or old.data_ptr() != value.data_ptr()
            if is_new and not _is_duplicate(name, metrics):
                fresh[_series(split, name)] = value
        return fresh


def _batch_loss(trainer: Trainer, module: LightningModule, batch: Any) -> Tensor:
    """What ``training_step`` returns, outside the loop. It logs nothing and calls no callback."""
    if not module.automatic_optimization:
        raise ValueError("its training_step also steps the optimizer")
    silent = dict.fromkeys(["log", "log_dict"], lambda *_, **__: None)
    arguments = trainer.strategy.batch_to_device(batch), 0
    wanted = len(signature(module.training_step).parameters)
    with (
        overridden(module, **silent),
        overridden(trainer, _loggers=[]),
        trainer.precision_plugin.train_step_context(),
    ):
        returned: Any = module.training_step(*arguments[:wanted])
    loss: Tensor = returned["loss"] if isinstance(returned, Mapping) else returned
    return loss


def _series(split: str, name: str) -> str:
    name, _, loader = name.partition("/dataloader_idx_")
    return series_name(f"valid_{loader}" if loader else split, name)


def _is_duplicate(name: str, metrics: dict[str, Tensor]) -> bool:
    """True for "x_step" or "x_epoch" beside an "x", which Lightning gives the same value."""
    base, _, ending = name.rpartition("_")
    return ending in ("step", "epoch") and base in metrics
