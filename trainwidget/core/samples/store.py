"""The logged images and texts of all a run's branches.

A sample is also a point of a hidden series in the history, whose value is the sample's key. So it
goes wherever the curves go: back in an undo, onto a branch, and through the folder's log.
"""

import base64
import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from .. import history
from ..history import History

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_NAMES = 32
MOST_STEPS = 200  # of a name on the current branch, and as many on all the others
MOST_BYTES = 64 * 2**20

Kind = Literal["png", "txt"]


@dataclass(frozen=True)
class Sample:
    name: str
    step: int
    key: int  # 48 bits, which a float holds exactly
    kind: Kind
    size: int = field(compare=False)
    source: bytes | Path = field(compare=False, repr=False)

    def read(self) -> bytes | None:
        """Its bytes, or None if the job has thinned it out and deleted its file meanwhile."""
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError:
            return None

    def as_text(self) -> str | None:
        """A text as it is, and a PNG in base64. None if it is gone."""
        if (data := self.read()) is None:
            return None
        return (base64.b64encode(data) if self.kind == "png" else data).decode(errors="replace")


class SampleStore:
    """``kept`` has each name's samples by step. It is replaced whole, so reading needs no lock."""

    def __init__(self) -> None:
        self.kept: Mapping[str, Sequence[Sample]] = {}

    def check_room(self, name: str) -> None:
        if name not in self.kept and len(self.kept) >= MOST_NAMES:
            raise ValueError(
                f"Cannot log {name!r}: a run holds samples under at most {MOST_NAMES} names. Use a "
                "fixed set, with no step in them: each name keeps its own steps."
            )

    def add(self, curves: History, name: str, step: int, kind: Kind, data: bytes) -> None:
        """Store a sample on that branch. Call it only from the thread that runs the loop."""
        head = f"{kind} {step} {name}\0".encode(errors="surrogatepass")
        digest = hashlib.blake2b(head + data, digest_size=6).digest()
        sample = Sample(name, step, int.from_bytes(digest, "big"), kind, len(data), data)
        others = [each for each in self.kept.get(name, ()) if each.key != sample.key]
        self.kept = {**self.kept, name: sorted([*others, sample], key=lambda each: each.step)}
        history.extend(curves, history.HIDDEN + name, [step], [sample.key])
        self.kept = _thinned(dict(self.kept), curves, name)

    def on(self, curves: History) -> dict[str, list[Sample]]:
        """The samples of the branch that has this history, by name."""
        parted = {name: _parted(each, curves)[0] for name, each in self.kept.items()}
        return {name: ours for name, ours in parted.items() if ours}


def _parted(samples: Sequence[Sample], curves: History) -> tuple[list[Sample], list[Sample]]:
    """The samples that are on this branch, where the last of a step counts, and the others."""
    if not samples or not (series := curves.get(history.HIDDEN + samples[0].name)):
        return [], list(samples)
    steps = np.array([each.step for each in samples], series.steps.dtype)
    keys = set(series.values[np.searchsorted(series.steps, steps, side="right") - 1].tolist())
    return [s for s in samples if s.key in keys], [s for s in samples if s.key not in keys]


def _thinned(
    kept: dict[str, Sequence[Sample]], curves: History, name: str
) -> dict[str, Sequence[Sample]]:
    """Drop samples until ``name`` has few enough steps, and all names few enough bytes."""

    def drop_one_of(samples: Sequence[Sample]) -> None:
        gone = _least_missed(samples)
        kept[gone.name] = [each for each in kept[gone.name] if each is not gone]

    if len(kept[name]) > MOST_STEPS:
        for part in _parted(kept[name], curves):
            if len(part) > MOST_STEPS:
                drop_one_of(part)
    while True:
        sizes = {name: sum(each.size for each in samples) for name, samples in kept.items()}
        heavy = [name for name in kept if len(kept[name]) > 1]
        if sum(sizes.values()) <= MOST_BYTES or not heavy:
            return kept
        ours, others = _parted(kept[max(heavy, key=sizes.__getitem__)], curves)
        drop_one_of(others or ours)


def _least_missed(samples: Sequence[Sample]) -> Sample:
    """The sample that leaves the smallest gap, so that the rest stay spread from first to last."""
    inner = range(1, len(samples) - 1)
    return samples[min(inner, key=lambda i: samples[i + 1].step - samples[i - 1].step, default=0)]


class SampleSeries(Mapping[int, "str | Image"]):
    """What was logged under one name, by step: a text, or a PIL image."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = {each.step: each for each in samples}

    def __getitem__(self, step: int) -> "str | Image":
        sample = self._samples.get(step)
        if sample is None or (data := sample.read()) is None:
            raise KeyError(f"No sample of step {step} is kept. list() gives the steps that are.")
        if sample.kind == "txt":
            return data.decode(errors="replace")
        from PIL import Image

        return Image.open(io.BytesIO(data), formats=["PNG"]).copy()

    def __iter__(self) -> Iterator[int]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __repr__(self) -> str:
        return f"<{len(self)} samples, of steps {min(self):,} to {max(self):,}>"
