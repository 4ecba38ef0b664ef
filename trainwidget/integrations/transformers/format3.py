"""Hugging Face's state in a folder of format 3."""

from typing import Any

from ...loop.inspection import is_users
from ...torchutil.tensors import copied
from ..frameworks.format3 import UsersAttributes, items_of, load_own, node_at, value_of, values_at
from .state import TransformersState


class Format3:
    """Makes the present state of the old scopes, and loads their scheduler."""

    def __init__(self, state: TransformersState) -> None:
        self._state, self._start, self._users = state, copied(state.state_dict()), UsersAttributes()

    def __call__(self, scopes: dict[str, Any]) -> dict[str, Any]:
        state, start = self._state, self._start
        frames = [each for key, each in scopes.items() if key[0].isdigit()]
        found = {name: node for each in frames for name, node in each.items()}
        trainer, callbacks = found.get("self"), dict(start["callbacks"])
        load_own(state.scheduler, node_at(trainer, "lr_scheduler"))
        nodes = items_of(node_at(trainer, "callback_handler.callbacks"))
        by_name = dict(zip(state.callbacks, nodes, strict=False))
        for name, each in state.callbacks.items():
            if name in callbacks:
                callbacks[name] = value_of(by_name.get(name, ("same",)), callbacks[name])
            elif is_users(type(each).__module__):
                self._users.load(each, by_name.get(name))
        return {
            "epoch": found.get("epoch", start["epoch"]),
            "update_step": found.get("update_step", start["update_step"]),
            "loss": value_of(found.get("tr_loss", node_at(trainer, "_tr_loss"))),
            "fields": values_at(trainer, state.fields.paths, start["fields"]),
            "callbacks": callbacks,
        }
