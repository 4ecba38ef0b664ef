"""The settings of a process that decide a run's numbers, so that another process can take them."""

import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]

# Under torch.backends, the general before the particular.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.deterministic",
    "cudnn.benchmark",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)


def _flag(path: str) -> Setting:
    owner, _, name = f"backends.{path}".rpartition(".")
    read = partial(attrgetter(f"{owner}.{name}"), torch)
    return read, lambda value: setattr(attrgetter(owner)(torch), name, value)


def _attention(kind: str) -> Setting:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")


_SETTINGS: dict[str, Setting] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "start method": (
        partial(multiprocessing.get_start_method, allow_none=True),
        partial(multiprocessing.set_start_method, force=True),
    ),
    **{path: _flag(path) for path in _FLAGS},
    **{kind: _attention(kind) for kind in ("flash", "mem_efficient", "math", "cudnn")},
}


def _read(name: str) -> dict[str, Any]:
    # An older torch lacks some. A newer one hides a precision once it is set by its new name.
    with suppress(AttributeError, RuntimeError):
        return {name: _SETTINGS[name][0]()}
    return {}


def present() -> dict[str, Any]:
    return {name: value for each in _SETTINGS for name, value in _read(each).items()}


def adopt(settings: dict[str, Any]) -> None:
    """Set those that differ, and no others: torch objects to a mix of old and new names."""
    for name, value in settings.items():
        if _read(name) != {name: value}:
            _SETTINGS[name][1](value)
