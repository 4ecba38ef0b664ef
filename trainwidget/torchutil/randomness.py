"""The random generators that decide a run's future: torch's, NumPy's and Python's."""

import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    accelerator: Tensor | None
    numpy: Any
    python: Any
    loaders: list[Tensor]

    def state_dict(self) -> dict[str, Any]:
        """As tensors and numbers, which load with ``weights_only=True``."""
        name, keys, *rest = self.numpy
        version, words, gauss = self.python
        return {
            "cpu": self.cpu,
            "accelerator": self.accelerator,
            "numpy": [name, torch.from_numpy(keys.astype(np.int64)), *rest],
            "python": [version, torch.from_numpy(np.array(words, np.int64)), gauss],
            "loaders": self.loaders,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "RandomState":
        name, keys, *rest = state["numpy"]
        version, words, gauss = state["python"]
        numpy = (name, keys.numpy().astype(np.uint32), *rest)
        python = (version, tuple(words.tolist()), gauss)
        return cls(state["cpu"], state["accelerator"], numpy, python, state["loaders"])


class Randomness:
    """The global generators, the device's, and those that some loaders own."""

    def __init__(self, device: torch.device, loaders: Sequence[torch.Generator] = ()) -> None:
        self._device, self._loaders = device, loaders
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)

    def capture(self) -> RandomState:
        accelerator = self._accelerator and self._accelerator.get_rng_state(self._device)
        loaders = [generator.get_state() for generator in self._loaders]
        return RandomState(
            torch.get_rng_state(), accelerator, np.random.get_state(), random.getstate(), loaders
        )

    def restore(self, state: RandomState) -> None:
        torch.set_rng_state(state.cpu)
        if self._accelerator and state.accelerator is not None:
            self._accelerator.set_rng_state(state.accelerator, self._device)
        np.random.set_state(state.numpy)
        random.setstate(state.python)
        for generator, saved in zip(self._loaders, state.loaders, strict=False):
            generator.set_state(saved)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        before = self.capture()
        try:
            yield
        finally:
            self.restore(before)

    def state_dict(self) -> dict[str, Any]:
        return self.capture().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restore(RandomState.from_state_dict(state))


def take_seed(seed: int | None) -> int:
    """Seed the global generators if asked to, and return the seed of our own shuffling."""
    if seed is None:
        # It follows torch.manual_seed without drawing a number.
        drawn = torch.rand(4, generator=torch.default_generator.clone_state(), device="cpu")
        return zlib.crc32(drawn.numpy().tobytes())
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return seed
