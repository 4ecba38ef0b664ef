"""The ways to train under which the contract must hold, and the device that it runs on.

A process has one of each, from TRAINWIDGET_TEST_SETTING and TRAINWIDGET_TEST_DEVICE.
``tests/devices/test_settings.py`` and ``make test-gpu`` go through them.
"""

import math
import os
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partialmethod
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from harness import accelerator
from tests.support import network

DEVICE = os.environ.get("TRAINWIDGET_TEST_DEVICE", "cpu")
if DEVICE == accelerator.NAME:
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(accelerator.install())
graphs = []  # those that torch.compile has made


def counting_backend(graph, inputs):
    graphs.append(graph)
    return graph.forward


class Near(float):
    __hash__ = float.__hash__

    def __eq__(self, other):
        return math.isclose(self, other, rel_tol=1e-4)

    def __ne__(self, other):
        return not self == other


@dataclass
class Setting:
    precision: str | None = None
    adam: dict = field(default_factory=dict)

    def network(self):
        return network()

    def scaler(self):
        return torch.amp.GradScaler(DEVICE) if self.precision == "fp16" else None

    def autocast(self):
        half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.precision)
        return torch.autocast(DEVICE, half) if half else nullcontext()

    def applied(self):
        return nullcontext()

    def same(self, one, other):
        return one.equal(other)

    def comparable(self, figures):
        return figures


class Noisy(Setting):
    """No two runs are the same, so they are held to four digits."""

    def applied(self):
        return accelerator.with_noise()

    def same(self, one, other):
        return torch.allclose(one, other, rtol=1e-4, atol=1e-4)

    def comparable(self, figures):
        return tree_map_only(float, Near, figures)


class Scaled(Setting):
    @contextmanager
    def applied(self):
        """Its scale grows every few steps, from so low that no sound step is skipped."""
        own = partialmethod(torch.amp.GradScaler.__init__, init_scale=64.0, growth_interval=5)
        with mock.patch.object(torch.amp.GradScaler, "__init__", own), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # after a skipped first step
            yield


class WithGraphBreak(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        torch._dynamo.graph_break()
        return self[4](self[3](self[2](x)))


@dataclass
class Compiled(Setting):
    fullgraph: bool = False

    def network(self):
        layers = network() if self.fullgraph else WithGraphBreak(*network())
        return torch.compile(layers, backend=counting_backend, fullgraph=self.fullgraph)

    @contextmanager
    def applied(self):
        """Each value of the dropout knob is another graph. The limit holds for each thread."""
        with mock.patch.object(torch._dynamo.config._config["recompile_limit"], "default", 256):
            yield


class Recomputing(nn.Sequential):
    def forward(self, x):
        def rest(x):
            return self[4](self[3](self[2](x)))

        x = self[1](self[0](x))
        return checkpoint(rest, x, use_reentrant=self.is_reentrant) if x.requires_grad else rest(x)


@dataclass
class Checkpointed(Setting):
    is_reentrant: bool = False

    def network(self):
        (layers := Recomputing(*network())).is_reentrant = self.is_reentrant
        return layers


class ChannelsLast(Setting):
    def network(self):
        rest = network()[1:]
        first = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 16, 2), nn.Flatten()
        return nn.Sequential(*first, *rest).to(memory_format=torch.channels_last)


@dataclass
class Quantized(Setting):
    bits: int = 4

    def network(self):
        """A frozen layer of bitsandbytes under PEFT's LoRA, between layers that train."""
        import bitsandbytes as bnb
        import peft

        if DEVICE == accelerator.NAME:
            accelerator.run_whole(torch.ops.bitsandbytes.quantize_4bit.default)
            accelerator.run_whole(torch.ops.bitsandbytes.dequantize_4bit.default)
            accelerator.run_whole(torch.ops.bitsandbytes.quantize_blockwise.default)
            accelerator.run_whole(torch.ops.bitsandbytes.dequantize_blockwise.default)
        *first, _ = network()
        if self.bits == 4:
            middle = bnb.nn.Linear4bit(16, 64, quant_type="nf4", compute_dtype=torch.float32)
            middle.support_avx512bf16_for_cpu = False  # as on a GPU, it keeps one layout
        else:
            middle = bnb.nn.Linear8bitLt(16, 64, has_fp16_weights=False, threshold=6.0)
        adapted = nn.Sequential(middle).to(DEVICE)  # which quantizes it
        setattr(adapted, f"is_loaded_in_{self.bits}bit", True)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), adapted)
        return nn.Sequential(*first, adapted, nn.Linear(64, 3))

    def applied(self):
        """As in a large model, snapshots share the frozen weights."""
        return mock.patch("trainwidget.torchutil.frozen.LEAST_BYTES", 0)


SETTINGS = {
    "plain": Setting(),
    # With its usual eps, Adam would make whole steps of the noise in a gradient that should be 0.
    "noise": Noisy(adam={"eps": 1e-3}),
    "fp16": Scaled("fp16"),
    "bf16": Setting("bf16"),
    "compile": Compiled(),
    "fullgraph": Compiled(fullgraph=True),
    "checkpointing": Checkpointed(),
    "reentrant": Checkpointed(is_reentrant=True),
    "fused": Setting(adam={"fused": True}),
    "channels_last": ChannelsLast(adam={"fused": True}),
    "4-bit": Quantized(bits=4),
    "8-bit": Quantized(bits=8),
}
SETTING = SETTINGS[os.environ.get("TRAINWIDGET_TEST_SETTING", "plain")]


class StandIn(CPUAccelerator):
    def setup_device(self, device):
        pass


def lightning_options(scaler):
    """What puts Lightning's Trainer on the device, at the precision."""
    options = {"accelerator": DEVICE, "devices": 1}
    if DEVICE == accelerator.NAME:
        options = {"strategy": SingleDeviceStrategy(torch.device(DEVICE, 0), StandIn())}
    if SETTING.precision:
        name = "16-mixed" if scaler else "bf16-mixed"
        options["plugins"] = [MixedPrecision(name, DEVICE, scaler)]
    return options
