"""The trained model of a one-call run, from its folder alone."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import storage
from ..core.control import turns
from ..forward.calling import logits_of
from ..storage import FolderError, files
from ..torchutil.compat import plain_name
from ..torchutil.modes import evaluating
from ..torchutil.tensors import dtype_of
from ..torchutil.weights import Weights
from . import models, stored
from .classifier import ClassifierCoding, Classifying
from .continuing import remember
from .forecaster import ForecasterCoding, Forecasting
from .regressor import Regressing, RegressorCoding
from .scaling import Scale

_VALUES_A_BATCH, _LEAST_BATCH = 2**18, 32


class Loaded:
    """A trained model that takes and answers data as its run did."""

    model: nn.Module

    def __init__(self, coding: Any, model: nn.Module) -> None:
        self._coding, self.model = coding, model

    def __repr__(self) -> str:
        count = sum(each.numel() for each in self.model.parameters())
        return f"<{type(self).__name__} with {count:,} parameters>"

    def _output(self, inputs: Tensor) -> Tensor:
        device = next(self.model.parameters()).device
        rows = _VALUES_A_BATCH // inputs[0].numel() if inputs.is_floating_point() else 0
        inputs = inputs.to(dtype_of(self.model)) if inputs.is_floating_point() else inputs
        with evaluating(self.model), torch.no_grad():
            batches = torch.split(inputs, max(rows, _LEAST_BATCH))
            output = torch.cat([logits_of(self.model(each.to(device))).cpu() for each in batches])
        return output.float() if output.dtype == torch.bfloat16 else output


class Classifier(Loaded, Classifying):
    """What ``train_classifier`` trained: ``predict``, ``predict_proba`` and ``classes``."""


class Regressor(Loaded, Regressing):
    """What ``train_regressor`` trained: ``predict``."""


class Forecaster(Loaded, Forecasting):
    """What ``train_forecaster`` trained: ``forecast`` and ``predict``."""

    hold = staticmethod(nullcontext)  # nothing trains it


_LOADED = {ClassifierCoding: Classifier, RegressorCoding: Regressor, ForecasterCoding: Forecaster}


def loaded(folder: files.Folder, model: nn.Module | None) -> Loaded:
    models.check_model(model)
    path = files.path_of(folder)
    if not (path / files.LATEST).exists():
        raise FolderError(
            f"{path / files.LATEST} is missing, so there is no model to load. Give the folder that "
            "a run was kept in, by folder= or run.save(folder)."
        )
    checkpoint = storage.read_checkpoint(path)
    description = stored.read(checkpoint, path)
    coding = description.coding
    if model is None:
        with turns.holding(), torch.random.fork_rng(devices=[]):
            model = _small_model(coding).eval()
        if models.layers_of(model) != description.layers:
            raise FolderError(
                f"The run in {path} trained a model of your own, and no code is read from a "
                "folder. Build that model again and give it: tw.load(folder, model=MyModel())."
            )
    best = description.restore_best and checkpoint["state"]["scores"]["weights"]
    weights = best or checkpoint["model"]  # those that the run would end with at this checkpoint
    _check_fit(model, weights, path)
    Weights(model).load_model(weights)
    remember(model, coding.names())
    return _LOADED[type(coding)](coding, model)


def _check_fit(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    """Raise if the shapes differ. Unlike a failed ``load_state_dict``, this changes no weight."""

    def form(state: Mapping[str, Any], name: str) -> str:
        return str(tuple(getattr(state[name], "shape", ()))) if name in state else "missing"

    ours = {plain_name(name): value for name, value in model.state_dict().items()}
    for name in [*ours, *weights]:
        if name in weights and name in ours and nn.parameter.is_lazy(ours[name]):
            continue
        if (here := form(ours, name)) != (there := form(weights, name)):
            raise FolderError(
                f"The run in {path} trained another model: {name} is {there} there and {here} "
                "here. Give one that is built in the same way."
            )


def _small_model(coding: ClassifierCoding | RegressorCoding | ForecasterCoding) -> nn.Module:
    """The one that ``model=None`` builds for such data. Its scales come with its weights."""
    if isinstance(coding, ForecasterCoding):
        scale, window, horizon = coding.scale, coding.windowing.window, coding.windowing.horizon
        model = models.SmallForecaster(scale, scale.spread.clone(), window, horizon, coding.targets)
        return model.to(coding.dtype)
    shape = coding.inputs.shape
    scale = Scale.unit(shape[0], *[1] * (len(shape) - 1))
    if isinstance(coding, ClassifierCoding):
        network = models.small_network(shape, len(coding.labels.classes), scale)
    else:
        outputs = math.prod(coding.shape)
        network = models.small_network(shape, outputs, scale, Scale.unit(outputs))
    return network.to(coding.inputs.dtype) if coding.inputs.dtype.is_floating_point else network
