"""What Lightning's Trainer counts, sums and remembers between two batches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.swa_utils import SWALR

from ...loop.inspection import has_state
from ...loop.objects import Objects
from ...torchutil.tensors import InMemory, copied
from ..frameworks.driver import FrameworkState
from ..frameworks.fields import Fields, by_class, is_from, read, write

_LOOPS = ("fit_loop", "fit_loop.epoch_loop", "fit_loop.epoch_loop.val_loop")
_OF_A_RESTART = (
    "_restarting",
    "_restart_stage",
    "_loaded_from_state_dict",
    "_resuming_from_checkpoint",
)
OF_THE_TRAINER = (
    *(f"{loop}.{name}" for loop in _LOOPS for name in _OF_A_RESTART),
    "should_stop",
    "accumulate_grad_batches",
    "val_check_batch",
    "fit_loop.max_batches",
    "fit_loop.max_epochs",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_loop._skip_next_val",
    "fit_loop.epoch_loop.automatic_optimization._skip_backward",
    "fit_loop.epoch_loop.val_loop._has_run",
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector._current_fx",
    "_logger_connector._first_loop_iter",
)
OF_THE_FETCHER = (
    "fetched",
    "done",
    "batches",
    "_combined_loader._iterator._idx",
    "_combined_loader._iterator._consumed",
)
OF_A_RESULT = (
    "value",
    "cumulated_batch_size",
    "has_reset",
    "_update_count",
    "_forward_cache",
    "_computed",
)
# Their own state methods are made for a fit that has yet to begin, and leave some of these out.
_OF_A_CALLBACK: dict[type, tuple[str, ...]] = {
    ModelCheckpoint: (
        "best_k_models",
        "best_model_path",
        "best_model_score",
        "current_score",
        "kth_best_model_path",
        "kth_value",
        "last_model_path",
        "_last_checkpoint_saved",
        "_last_global_step_saved",
        "_defer_save_until_validation",
    ),
    StochasticWeightAveraging: (
        "n_averaged",
        "_accumulate_grad_batches",
        "_initialized",
        "_latest_update_epoch",
        "_max_epochs",
    ),
    WeightAveraging: ("_latest_update_step", "_latest_update_epoch"),
    LearningRateMonitor: ("lrs",),
}
_SWAPPED = (
    "This is not exact: a callback had put a {} in the place of the scheduler, and only the "
    "process that made it has that. Make every scheduler in configure_optimizers."
)


class LightningState(FrameworkState):
    """The loops' counters, the logged metrics and the states of Lightning's own callbacks."""

    def __init__(self, trainer: Trainer, doubt: Callable[[str], None]) -> None:
        self._trainer, self._doubt, self._objects = trainer, doubt, Objects(trainer.optimizers)
        self._fields = Fields(trainer, OF_THE_TRAINER)
        self._optimizers, self.configs = trainer.optimizers, list(trainer.lr_scheduler_configs)
        self.callbacks: dict[str, Any] = by_class(vars(trainer)["callbacks"])
        self.builtin: dict[str, Any] = {}  # what saves each of Lightning's own callbacks
        for name, each in self.callbacks.items():
            paths = [
                x for kind, own in _OF_A_CALLBACK.items() if isinstance(each, kind) for x in own
            ]
            if paths:
                self.builtin[name] = Fields(each, paths)
            elif isinstance(each, EarlyStopping | BaseFinetuning):
                self.builtin[name] = each
        self._averages = {
            name: each._average_model
            for name, each in self.callbacks.items()
            if isinstance(each, WeightAveraging | StochasticWeightAveraging)
        }
        self._awaited: dict[str, Any] = {}  # results from a file, which have yet to be logged here

    def roots(self) -> dict[str, Any]:
        """The objects to search, like a plain loop's variables: schedulers and the user's own."""
        roots: dict[str, Any] = {
            f"scheduler {index + 1}" if index else "scheduler": config.scheduler
            for index, config in enumerate(self.configs)
        }
        roots |= {f"{name}.average": model for name, model in self._averages.items()}
        others = {name: x for name, x in self.callbacks.items() if name not in self.builtin}
        others["datamodule"] = vars(self._trainer).get("datamodule")
        for name, each in others.items():
            has_any = has_state(each) or not is_from(each, "lightning")
            if has_any and not (is_from(each) or isinstance(each, ProgressBar | Timer)):
                roots[name] = each
        return roots

    def begin_again(self) -> None:
        """A further fit has made new optimizers and averages. The run goes on with the first."""
        self._trainer.strategy.optimizers = self._optimizers
        for name, model in self._averages.items():
            self.callbacks[name]._average_model = model

    def state_dict(self) -> dict[str, Any]:
        fit_loop = self._trainer.fit_loop
        fetcher, results = fit_loop._data_fetcher, fit_loop.epoch_loop._results
        return {
            "loops": fit_loop.state_dict() | {"state_dict": {}},  # the data has its own place
            "fields": self._fields.state_dict(),
            "fetcher": read(fetcher, OF_THE_FETCHER),
            "live": InMemory((fetcher, dict(results))),
            "results": self._awaited | {key: _sums_of(each) for key, each in results.items()},
            "callbacks": {name: each.state_dict() for name, each in self.builtin.items()},
            "schedulers": list(map(self._scheduler_state, self._trainer.lr_scheduler_configs)),
            "momenta": self._momenta(),
        }

    def load_counters(self, state: dict[str, Any]) -> None:
        self._trainer.fit_loop.load_state_dict(copied(state["loops"]))
        self._fields.load_state_dict(state["fields"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fetcher, results = state["live"].value if state["live"] else (None, {})
        self.load_counters(state)
        self._load_fetcher(fetcher, state["fetcher"])
        self._load_results(results, state["results"])
        for name in self.builtin.keys() & state["callbacks"].keys():
            self.builtin[name].load_state_dict(copied(state["callbacks"][name]))
        self._load_schedulers(state["schedulers"])
        layers = dict(self._trainer.lightning_module.named_modules())
        for each in self._swa():
            each.momenta = {layers[name]: value for name, value in state["momenta"].items()}

    # The data.

    def _load_fetcher(self, fetcher: Any, fields: dict[str, Any]) -> None:
        if not fields:  # the fit had ended
            return
        trainer: Any = self._trainer
        fit_loop = trainer.fit_loop
        if fetcher is not None:  # Lightning makes another when it reloads the loaders
            fit_loop._data_fetcher, fit_loop._combined_loader = fetcher, fetcher.combined_loader
        elif trainer.reload_dataloaders_every_n_epochs and fit_loop._last_train_dl_reload_epoch:
            epoch, current = fit_loop._last_train_dl_reload_epoch, fit_loop.epoch_progress.current
            processed, current.processed = current.processed, int(epoch)
            fit_loop._combined_loader = None
            fit_loop.setup_data()
            current.processed = processed
        fetcher = fit_loop._data_fetcher
        if fetcher.iterator is None:  # the end of a fit has let it go
            iter(fetcher)
        write(fetcher, fields)

    # What was logged.

    def _load_results(self, held: Mapping[str, Any], sums: dict[str, Any]) -> None:
        results = self._trainer.fit_loop.epoch_loop._results
        live = {key: held.get(key, results.get(key)) for key in sums}
        self._trainer.lightning_module._metric_attributes = None  # a cache, by id()
        results.clear()
        results.update({key: each for key, each in live.items() if each is not None})
        for key, each in results.items():
            write(each, sums[key])
        self._awaited = {key: each for key, each in sums.items() if key not in results}
        if self._awaited:
            vars(results)["update_metrics"] = partial(self._update_result, results)

    def _update_result(self, results: Any, key: str, value: Any, batch_size: int) -> None:
        """Only ``self.log`` can make a result. It is given its sums before its first value."""
        if key in self._awaited:
            write(results[key], self._awaited.pop(key))
            results[key].to(value.device)
        if not self._awaited:
            self.close()
        type(results).update_metrics(results, key, value, batch_size)

    def close(self) -> None:
        vars(self._trainer.fit_loop.epoch_loop._results).pop("update_metrics", None)

    # Schedulers that a callback has swapped.

    def _scheduler_state(self, config: LRSchedulerConfig) -> int | dict[str, Any]:
        """One from ``configure_optimizers`` is saved among the roots, so its index is enough."""
        for index, each in enumerate(self.configs):
            if each.scheduler is config.scheduler:
                return index
        state = self._objects.state_of(config.scheduler, "scheduler")
        return {"config": InMemory(config), "type": type(config.scheduler).__name__, "state": state}

    def _load_schedulers(self, saved: list[Any]) -> None:
        configs = []
        for each in saved:
            if isinstance(each, int):
                configs += self.configs[each : each + 1]
                continue
            config = each["config"].value if each["config"] else self._remade(each["type"])
            if config:
                self._objects.load_into(config.scheduler, each["state"], "scheduler")
                configs.append(config)
        self._trainer.lr_scheduler_configs[:] = configs
        for each in self._swa():
            each._swa_scheduler = configs[0].scheduler if each._initialized and configs else None

    def _remade(self, kind: str) -> LRSchedulerConfig | None:
        """A file cannot hold a scheduler, and only that of weight averaging can be made again."""
        if kind != SWALR.__name__ or not (swa := self._swa()):
            self._doubt(_SWAPPED.format(kind))
            return None
        optimizer, own = self._optimizers[0], swa[0]
        groups = [dict(each) for each in optimizer.param_groups]
        scheduler = SWALR(optimizer, own._swa_lrs, own._annealing_epochs, own._annealing_strategy)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.update(before)  # making a scheduler takes a step
        return LRSchedulerConfig(scheduler)

    def _swa(self) -> list[Any]:
        return [x for x in self.callbacks.values() if isinstance(x, StochasticWeightAveraging)]

    def _momenta(self) -> dict[str, Any]:
        """What the averaging has taken from the BatchNorm layers for its last epoch."""
        taken = {layer: x for each in self._swa() for layer, x in each.momenta.items()}
        layers = self._trainer.lightning_module.named_modules() if taken else ()
        return {name: taken[layer] for name, layer in layers if layer in taken}


def _sums_of(result: Any) -> dict[str, Any]:
    """The state of a logged value. A torchmetrics object's sums are saved with the model."""
    return read(result, OF_A_RESULT if result.is_tensor else OF_A_RESULT[2:])
