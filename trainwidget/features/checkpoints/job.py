"""What a loop says about its job, and whether a checkpoint fits the job that would resume it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.control.control import Control
from ...core.facts import Progress
from ...core.present.text import count_text
from ...storage import FolderError, read_checkpoint, recovery
from ...storage.files import LATEST
from ...storage.log import Mark
from ...torchutil.compat import plain_name
from ...torchutil.weights import Weights, weights_of

ANOTHER = 'Resume with what the run had, or pass if_exists="new".'


class Resumption:
    """How a run goes on from a folder. Building one checks the folder and changes nothing."""

    past: recovery.Past
    progress: Progress

    def description(self, now: dict[str, Any]) -> dict[str, Any]:
        """The job's description for the checkpoints to come, given that of this start."""
        return now

    def load(self, control: Control) -> None:
        """Load the saved state, on the loop's thread."""
        raise NotImplementedError


class Job:
    """What checkpoints need to know of one kind of loop."""

    # The pieces of the state in which a value that is no plain data is left out, not refused.
    loose_pieces: Sequence[str] = ()
    each_ranks_own: Sequence[str] = ()  # the pieces in which the ranks differ
    ranks = 1

    def read_checkpoint(self, folder: Path) -> dict[str, Any]:
        checkpoint = read_checkpoint(folder)
        if (ranks := len(checkpoint["state"].get("ranks", [0]))) != self.ranks:
            raise FolderError(
                f"The run in {folder} was trained on {count_text(ranks, 'rank')}, and this one "
                f"has {self.ranks}. Resume it on as many, or load its weights into a new run."
            )
        return checkpoint

    def describe(self) -> dict[str, Any]:
        """The model, optimizers, data and plan, as the plain data that a resume compares."""
        raise NotImplementedError

    def resumption(self, folder: Path) -> Resumption:
        raise NotImplementedError

    def replaces_latest(self) -> bool:
        """False where the loop stands at no place that it could resume from."""
        return True

    def weights_to_use(self) -> dict[str, Any] | None:
        """The weights for inference, if they differ from those that train."""
        return None


def described(model: nn.Module, optimizers: Mapping[str, object]) -> dict[str, Any]:
    first, *further = optimizers.items()
    return {
        "modules": [plain_name(f"{name}.").strip(".") for name, _ in model.named_modules()],
        "optimizer": type(first[1]).__name__,
        "further": [f"{type(each).__name__} at {name}" for name, each in further],
    }


def options_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's rate, weight decay and other such numbers."""
    names = getattr(optimizer, "defaults", ["lr"])
    return [
        {name: n for name in names if (n := _numbers(group.get(name))) is not None}
        for group in optimizer.param_groups
    ]


def _numbers(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_numbers, value))
    single = isinstance(value, torch.Tensor) and value.numel() == 1
    is_number = not isinstance(value, bool) and isinstance(value, Real)
    return float(value) if single or is_number else None


class FromCheckpoint(Resumption):
    """Resumes from latest.pt, if that is of the same model and optimizers as ``now``."""

    def __init__(
        self, folder: Path, checkpoint: dict[str, Any], weights: Weights, now: dict[str, Any]
    ) -> None:
        self._file, self.checkpoint, self._now = folder / LATEST, checkpoint, now
        self._saved, self._then = checkpoint["state"], checkpoint["job"]
        if ("phases" in self._then) != ("phases" in now):
            raise self._refusal("of tw.Trainer" if "phases" in self._then else "of a watched loop")
        self._check_model(weights)
        self._check_optimizers(weights)
        self.progress = Progress(**checkpoint["progress"])
        self.past = recovery.read_past(folder, Mark(**checkpoint["log"]))

    def _refusal(self, what: str, cure: str = ANOTHER) -> FolderError:
        return FolderError(f"{self._file} is the checkpoint {what}. {cure}")

    def _check_model(self, weights: Weights) -> None:
        ours, theirs = weights_of(weights.model), self._saved["weights"]["model"]
        # A buffer may begin as None or grow, and a lazy weight has no shape yet.
        flexible = weights.shapeless()
        for name in [each for each in [*ours, *theirs] if each not in flexible]:
            here, there = _shape_text(ours, name), _shape_text(theirs, name)
            if here != there:
                raise self._refusal(f"of another model: {name} is {there} there and {here} here")
        if set(self._then["modules"]) != set(self._now["modules"]):
            raise self._refusal("of another model: the weights fit, but the layers differ")

    def _check_optimizers(self, weights: Weights) -> None:
        if (kind := self._then["optimizer"]) != self._now["optimizer"]:
            raise self._refusal(f"of another optimizer: {kind}, not {self._now['optimizer']}")
        if (then := self._then.get("further", [])) != (now := self._now["further"]):
            raise self._refusal(f"of other optimizers: after the first it had {then}, not {now}")
        parameters, first = weights.parameters(), self._saved["weights"]
        names = {id(each): name for name, each in parameters.items()}
        for optimizer, own in zip(weights.optimizers, [first, *first.get("more", ())], strict=True):
            groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
            # Groups may have been added on the way, to this optimizer or to that one.
            differs = any(
                ours != theirs for ours, theirs in zip(groups, own["groups"], strict=False)
            )
            if differs or any(name not in parameters for group in own["groups"] for name in group):
                raise self._refusal("of another optimizer: its groups hold other parameters")

    def _check_options(self, given: list[dict[str, Any]]) -> None:
        """Refuse an optimizer option that has neither its first value nor its last saved one.

        Call it once earlier runs have restored the optimizer.
        """
        saved = self._saved["weights"]["optimizer"]["param_groups"]
        for now, first, last in zip(given, self._then.get("options", ()), saved, strict=False):
            for name, value in now.items():
                if value not in (old := first.get(name, value), _numbers(last.get(name))):
                    later = ", and change it with run.set_lr(...)" if name == "lr" else ""
                    raise self._refusal(
                        f"of a run that began with {name}={old!r}, not {value!r}",
                        f'Resume with that{later}, or pass if_exists="new".',
                    )

    def _state_to_load(self) -> dict[str, Any]:
        """The saved state, with its modes in the order of the modules now, compiled or not."""
        freezer = self._saved["freezer"]
        modes = dict(zip(self._then["modules"], freezer["modes"], strict=False))
        own = freezer | {"modes": [modes.get(name, True) for name in self._now["modules"]]}
        return {**self._saved, "freezer": own}


def _shape_text(weights: Mapping[str, Any], name: str) -> str:
    if name not in weights:
        return "missing"
    value = weights[name]
    return f"{tuple(value.shape)} {value.dtype}" if isinstance(value, torch.Tensor) else "present"
