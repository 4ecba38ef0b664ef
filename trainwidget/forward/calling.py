"""How a batch is handed to a model when the user gives no ``forward``."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from ..torchutil import compat

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_PASSED_ON = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
_CURE = "Give Trainer a forward=lambda model, batch: ... that returns the loss."


class Caller:
    def __init__(self, model: nn.Module) -> None:
        layers = list(_layers_of(model))
        parameters = _parameters_of(layers[-1])
        self._names = {each.name for each in parameters}
        self._any_name = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._required = sum(
            each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
            for each in parameters
        )
        # Such a model predicts each label from the position before it.
        self._causal = any(type(x).__name__.endswith(("CausalLM", "LMHeadModel")) for x in layers)

    def output(self, model: Callable[..., Any], inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            if inputs.keys() <= self._names or (self._any_name and self._required != 1):
                return model(**inputs)
        elif isinstance(inputs, tuple | list) and self._required > 1:
            return model(*inputs)
        return model(inputs)

    def forward(self, model: Callable[..., Any], batch: Any) -> dict[str, Any]:
        if isinstance(batch, tuple | list) and len(batch) > 1:
            *inputs, target = batch
            output = self.output(model, inputs[0]) if len(inputs) == 1 else model(*inputs)
            return {"output": logits_of(output), "target": target}
        if isinstance(batch, Mapping):
            return self._from_mapping(model, dict(batch))
        raise TypeError(f"A batch is one {type(batch).__name__}, with no target beside it. {_CURE}")

    def _from_mapping(self, model: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
        key = next((key for key in TARGET_KEYS if key in inputs), None)
        target = inputs.pop(key) if key else None
        if key and (taken := self._names & {key, "labels"}):
            inputs[key if key in taken else "labels"] = target
        if len(inputs) == 1 and not inputs.keys() <= self._names:
            returned = model(*inputs.values())
        else:
            returned = self.output(model, inputs)
        output = logits_of(returned)
        own = returned.get("loss") if isinstance(returned, Mapping) else None
        if own is None:
            if key is None:
                raise ValueError(
                    f"A batch has the keys {list(inputs)}, and none of {list(TARGET_KEYS)}. {_CURE}"
                )
            return {"output": output, "target": target}
        if target is None or output is returned:
            return {"loss": own}
        if self._causal:
            output, target = output[:, :-1], target[:, 1:]
        if output.ndim == 3 and output.shape[:2] == target.shape:
            output = output.transpose(1, 2)  # classes second, as torch's losses have them
        return {"loss": own, "output": output, "target": target}


def _parameters_of(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript
        return []


def _layers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The model and what it wraps. A wrapper, such as peft's or DataParallel, names no argument."""
    while True:
        yield (model := compat.uncompiled(model))
        kinds = {each.kind for each in _parameters_of(model)}
        inner = [each for each in model.children() if next(each.parameters(), None) is not None]
        if not (kinds and kinds <= _PASSED_ON and len(inner) == 1):
            return
        model = inner[0]


def logits_of(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else output
