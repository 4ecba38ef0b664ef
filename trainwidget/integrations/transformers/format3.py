"""Hugging Face's state in a folder of format 3."""

from typing import Any

from ..frameworks.format3 import Upgrader, load_own, node_at, value_of, values_at


class Format3(Upgrader):
    """Returns a state for ``TransformersState``, and loads the scheduler itself."""

    def __call__(self, scopes: dict[str, Any]) -> dict[str, Any]:
        state, start = self._state, self._start
        frames = [each for key, each in scopes.items() if key[0].isdigit()]
        found = {name: node for each in frames for name, node in each.items()}
        trainer, callbacks = found.get("self"), dict(start["callbacks"])
        load_own(state.scheduler, node_at(trainer, "lr_scheduler"))
        for name, each, node in self._callbacks(node_at(trainer, "callback_handler.callbacks")):
            if name in callbacks:
                callbacks[name] = value_of(node, callbacks[name])
            else:
                self._load_attributes(each, node)
        return {
            "epoch": found.get("epoch", start["epoch"]),
            "update_step": found.get("update_step", start["update_step"]),
            "loss": value_of(found.get("tr_loss", node_at(trainer, "_tr_loss"))),
            "fields": values_at(trainer, state.fields.paths, start["fields"]),
            "callbacks": callbacks,
        }
