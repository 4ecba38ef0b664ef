"""Lightning's state in a folder of format 3."""

from typing import Any

from torch.optim.swa_utils import SWALR

from ...loop.format3 import attributes_in
from ...loop.objects import Objects
from ..frameworks.format3 import Upgrader, items_of, load_own, node_at, value_of, values_at
from .state import OF_A_RESULT, OF_THE_FETCHER, OF_THE_TRAINER, LightningState


class Format3(Upgrader):
    """Returns a state for ``LightningState``, and loads the schedulers and averages itself."""

    def __init__(self, state: LightningState) -> None:
        super().__init__(state)
        for each in self._start["loops"]["epoch_progress"].values():
            each |= {"ready": 1, "started": 1}  # the old start was at the first batch

    def __call__(self, scopes: dict[str, Any]) -> dict[str, Any]:
        state, start, trainer = self._state, self._start, scopes["given"].get("trainer")
        rates = items_of(scopes["given"].get("rates"))
        for config, node in zip(state.configs, rates, strict=False):
            load_own(config.scheduler, node)
        callbacks, schedulers = dict(start["callbacks"]), start["schedulers"]
        for name, each, node in self._callbacks(node_at(trainer, "callbacks")):
            if name in callbacks:
                paths = getattr(state.builtin[name], "paths", callbacks[name])
                callbacks[name] = values_at(node, paths, callbacks[name])
                load_own(getattr(each, "_average_model", None), node_at(node, "_average_model"))
            else:
                self._load_attributes(each, node)
            if type(swapped := attributes_in(node).get("_swa_scheduler")) is tuple:
                own = Objects().copy_of(swapped[3])
                schedulers = [{"config": None, "type": SWALR.__name__, "state": own}]
        fit_loop = node_at(trainer, "fit_loop")
        results = dict(items_of(node_at(fit_loop, "epoch_loop._results")))
        fetcher = values_at(node_at(fit_loop, "_data_fetcher"), OF_THE_FETCHER, start["fetcher"])
        return {
            **start,
            "loops": {
                key: value_of(node_at(fit_loop, key.removesuffix("state_dict")), each)
                for key, each in start["loops"].items()
            },
            "fields": values_at(trainer, OF_THE_TRAINER, start["fields"]),
            "fetcher": values_at(fit_loop, OF_THE_FETCHER, fetcher),
            "live": None,
            "results": {key: values_at(node, OF_A_RESULT, {}) for key, node in results.items()},
            "callbacks": callbacks,
            "schedulers": schedulers,
        }
