"""``save_weights``: one file with every weight of a model, for use without trainwidget."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.commands import CommandError, Link, command
from ..core.control.waiting import until_applied
from ..core.record import Record
from ..torchutil.frozen import FrozenWeight
from ..torchutil.tensors import copied
from . import files
from .checkpoints import read_checkpoint


def write(file: Path, weights: Mapping[str, Any]) -> None:
    if files.holds_run(file.parent) and file.name in (files.LATEST, files.BEST, files.DIVERGED):
        raise ValueError(f"{file} is a checkpoint of the run in that folder. Give another name.")
    plain = copied({n: x.value if isinstance(x, FrozenWeight) else x for n, x in weights.items()})
    content = _as_safetensors(plain) if file.suffix == ".safetensors" else None
    file.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(file, durable=True) as stream:
        if content is None:
            torch.save(plain, stream)
        else:
            stream.write(content)


def _as_safetensors(weights: dict[str, Any]) -> bytes:
    """Serialise them. The format cannot share memory, so tied weights are copied apart."""
    from safetensors.torch import save

    apart, seen = {}, set()
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
            raise TypeError(f"safetensors holds only dense tensors, and {name} is none. Use .pt.")
        apart[name] = (value.clone() if id(value) in seen else value).contiguous()
        seen.add(id(value))
    return save(apart, metadata={"format": "pt"})


def with_average(weights: Mapping[str, Any], average: Mapping[str, Tensor]) -> dict[str, Any]:
    """The weights with their averages in their place. Tied names are found by their memory."""

    def place(value: Any) -> object:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        return (value.data_ptr(), value.shape) if is_dense else id(value)

    by_place = {place(weights[name]): value for name, value in average.items() if name in weights}
    return {name: by_place.get(place(value), value) for name, value in weights.items()}


def in_folder(folder: Path, record: Record, link: Link, *, best: bool) -> dict[str, Any]:
    """The weights of a run in another process. One that is training checkpoints first."""
    if record.state == "running":
        with suppress(CommandError):  # it has just ended, or may only be read from here
            until_applied(link, command("checkpoint", "code"))
    if best and (folder / files.BEST).exists():
        return dict(read_checkpoint(folder, files.BEST)["model"])
    if not (folder / files.LATEST).exists():
        raise CommandError(f"{folder} holds no weights. Under tw.watch, they need model=model.")
    checkpoint = read_checkpoint(folder)
    average = checkpoint["state"]["weights"].get("average", {"set_aside": True})
    return with_average(checkpoint["model"], {} if average["set_aside"] else average["values"])
