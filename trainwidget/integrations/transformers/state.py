"""What Hugging Face's Trainer counts and remembers between two steps."""

import dis
import inspect
from collections import deque
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ...loop.inspection import has_users_class, is_users
from ...loop.objects import Objects
from ...loop.state import parts_of
from ...torchutil.tensors import copied
from ..frameworks.driver import FrameworkState
from ..frameworks.fields import Fields, by_class, is_from, read, write
from .reentry import Reentry

_OF_THE_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
    "stateful_callbacks",
)
_NO_STATE = ("model", "model_wrapped", "train_dataset", "eval_dataset", "_tr_loss")


class TransformersState(FrameworkState):
    """Its ``TrainerState``, its loop's place, its numbers, and what its callbacks export."""

    def __init__(self, trainer: Trainer, loader: Any, arguments: dict[str, Any]) -> None:
        self.reentry = Reentry(trainer, loader, arguments)
        self._trainer, self.scheduler = trainer, trainer.lr_scheduler
        numbers = [name for name, each in vars(trainer).items() if type(each) in (int, float)]
        numbers.remove("_train_batch_size")  # a smaller one that was found to fit stays
        self.fields = Fields(trainer, [*numbers, *(f"state.{name}" for name in _OF_THE_STATE)])
        self._objects = Objects(parts_of(trainer.model) if trainer.model is not None else ())
        self._assigned = _assigned_by_the_user(type(trainer)) - set(numbers)
        self._objects.adopt(read(trainer, self._assigned))
        self.callbacks = by_class(trainer.callback_handler.callbacks)
        self._exporting = {
            n: x for n, x in self.callbacks.items() if isinstance(x, ExportableState)
        }

    def roots(self) -> dict[str, Any]:
        """The scheduler, the user's callbacks, and what a subclass of Trainer holds."""
        trainer = self._trainer
        others = {name: x for name, x in self.callbacks.items() if name not in self._exporting}
        others["data_collator"] = trainer.data_collator
        roots = {name: x for name, x in others.items() if not is_from(x, "transformers")}
        for name, each in vars(trainer).items() if type(trainer) is not Trainer else ():
            can_change = isinstance(each, list | dict | set | deque | Tensor | nn.Module)
            is_kept = name in _NO_STATE or name in self._assigned
            is_own = has_users_class(each) and not is_from(each, "transformers")
            if not is_kept and (can_change or is_own):
                roots[f"trainer.{name}"] = each
        return {"scheduler": self.scheduler} | roots

    def listed(self) -> list[str]:
        """Names to add to ``state=``: where a TRL trainer gathers what it will log."""
        is_trls = any(each.__module__.startswith("trl.") for each in type(self._trainer).__mro__)
        return ["trainer._metrics"] if is_trls and hasattr(self._trainer, "_metrics") else []

    def begin_again(self) -> None:
        """A further call of ``train`` has made a new scheduler. The run goes on with the first."""
        self._trainer.lr_scheduler = self._trainer.callback_handler.lr_scheduler = self.scheduler
        self.reentry.begin_again()

    def state_dict(self) -> dict[str, Any]:
        at = self.reentry
        return {
            "epoch": at.epoch,
            "update_step": at.update_step,
            "loss": at.loss if at.carried_loss is None else at.carried_loss,
            "fields": self.fields.state_dict(),
            "assigned": self._objects.save(read(self._trainer, self._assigned)),
            "callbacks": {n: x.state().get("attributes", {}) for n, x in self._exporting.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reentry.move(state["epoch"], state["update_step"], copied(state["loss"]))
        self.fields.load_state_dict(state["fields"])
        if (saved := state.get("assigned")) is not None:
            own = vars(self._trainer)
            for name in (self._assigned & own.keys()) - saved.keys():
                del own[name]
            own.update(self._objects.restore(saved, own))
        for name in self._exporting.keys() & state["callbacks"].keys():
            write(self._exporting[name], state["callbacks"][name])
        for each in self.callbacks.values():
            # The notebook's bar cannot go below the step that it began at, so it begins anew.
            if bar := getattr(each, "training_tracker", None):
                bar.last_value = None
                bar.update(self._trainer.state.global_step)


def _assigned_by_the_user(kind: type) -> frozenset[str]:
    """The attributes that the user's subclass sets while it trains, as with ``self.t += 1``."""
    own = [each for each in kind.__mro__ if is_users(each.__module__)]
    names = frozenset[str]().union(*(_assigned_in(each, but="__init__") for each in own))
    return names - _assigned_by_the_trainer() if names else names


@cache
def _assigned_by_the_trainer() -> set[str]:
    return _assigned_in(Trainer)


def _assigned_in(kind: type, but: str = "") -> set[str]:
    methods = (x for name, x in vars(kind).items() if inspect.isfunction(x) and name != but)
    instructions = (x for each in methods for x in dis.get_instructions(inspect.unwrap(each)))
    return {each.argval for each in instructions if each.opname == "STORE_ATTR"}
