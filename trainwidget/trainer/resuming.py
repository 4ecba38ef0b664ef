"""Whether a checkpoint fits the job that would go on from it, and what that job asks beyond it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core.changes import add_phase_command
from ..core.commands import Command, command
from ..core.control.control import Control
from ..core.replay import ScheduledCommand, read_replay
from ..data.identity import OTHER_DATA, differs, identity_of
from ..data.passes import fingerprint
from ..data.sources import Samples
from ..features.checkpoints.job import (
    ANOTHER,
    FromCheckpoint,
    Job,
    Resumption,
    described,
    options_of,
)
from ..torchutil.optimizers import in_training_mode
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .schedule.plan import PhaseState
from .state import TrainState

_LENGTH = "the length of the training data"
_NAMES = {
    "features": "the columns",
    "classes": "the classes",
    "targets": "the targets",
    "target_channels": "the target channels",
}


class TrainerJob(Job):
    """What checkpoints need to know of Trainer."""

    loose_pieces = ("rates", "attributes")
    each_ranks_own = ("random", "data", "recorder", "callbacks", "attributes")

    def __init__(self, state: TrainState, ranks: int) -> None:
        self._state, self.ranks = state, ranks

    def describe(self) -> dict[str, Any]:
        return description_of(self._state)

    def resumption(self, folder: Path) -> Resumption:
        return TrainerResumption(self._state, folder, self.read_checkpoint(folder))

    def weights_to_use(self) -> dict[str, Any] | None:
        """The evaluation weights of a schedule-free optimizer, which trains at other ones."""
        if not in_training_mode(self._state.config.optimizer):
            return None
        with self._state.weights_to_use():
            return dict(copied(self._state.weights.of_model()))


def description_of(state: TrainState) -> dict[str, Any]:
    """What a resume compares. It is read before any command has changed the plan."""
    config, fit, train = state.config, state.fit, state.train
    batched_here = isinstance(train, Samples)
    return described(config.model, {"lr": config.optimizer, **config.further}) | {
        "options": options_of(config.optimizer),
        "data": identity_of(train.given),
        "meaning": {
            name: value if name == "recipe" else list(value)
            for name in (*_NAMES, "split", "recipe")
            if (value := getattr(config.schema, name))
        },
        "monitor": [state.goal.name, state.goal.mode],
        "phases": [entry.described for entry in state.plan.entries],
        "epochs": {e.phase.name: _length(e.described)[1] for e in state.plan.entries},
        "settings": {
            "accumulate": config.accumulate,
            "clip_norm": config.clip_norm,
            "precision": config.precision,
            "ema": config.average and config.average.decay,
            "the device": config.home.type,
            "the version of torch": str(torch.__version__),
            _LENGTH: getattr(train, "count", train.length),
            "batch_size": fit.batch_size if batched_here else None,
            "shuffle": fit.shuffle if batched_here else None,
        },
    }


def _length(phase: Mapping[str, Any]) -> tuple[str, int]:
    """A phase's unit, and its length in that. A job keeps the most that was ever asked."""
    unit = "epochs" if "epochs" in phase else "steps"
    return unit, phase.get(unit, 0)


class TrainerResumption(FromCheckpoint):
    """Checks the data and the plan too, and asks for any epochs or phases that were added."""

    def __init__(self, state: TrainState, folder: Path, checkpoint: dict[str, Any]) -> None:
        config, self._state = state.config, state
        weights = Weights(config.model, config.optimizer, config.loss, config.optimizers[1:])
        super().__init__(folder, checkpoint, weights, description_of(state))
        self._commands: list[Command] = []  # for what is asked beyond the saved plan
        self._check_meaning()
        if self._then["monitor"] != self._now["monitor"]:
            name, mode = self._then["monitor"]
            raise self._refusal(f"of a run that monitors the {mode} of {name!r}")
        self._entries = self._merged_plan(read_replay(state.fit.replay or ()))

    def description(self, now: dict[str, Any]) -> dict[str, Any]:
        asked = self._then["epochs"]
        more = {n: e for n, e in self._now["epochs"].items() if (e or 0) > (asked.get(n) or 0)}
        kept = {name: self._then[name] for name in ("phases", "options")}
        self._check_options(now["options"])
        schema = self._then["meaning"] | self._now["meaning"]
        return self._now | kept | {"epochs": asked | more, "meaning": schema}

    def load(self, control: Control) -> None:
        """Load the checkpoint, on the loop's thread, and warn if the resume cannot be exact."""
        state, saved = self._state, self._saved
        # The rest is found again by name: the saved lengths are not the ones that were asked for.
        state.plan.known |= {entry.phase.name: replace(entry) for entry in self._entries}
        entries = [
            {name: getattr(entry, name) for name in _SAVED_FIELDS} for entry in self._entries
        ]
        state.load_state_dict(self._state_to_load() | {"plan": saved["plan"] | {"legs": entries}})
        state.record.note("reopen", "system")
        if self.checkpoint.get("stopped_itself"):
            control.end("stopped")
        if causes := self._differences():
            state.record.warn(f"This resume is not exact: {'; '.join(causes)}.")
        for each in self._commands:
            control.apply(each)

    def _check_meaning(self) -> None:
        """Refuse other data, another split, or other batching."""
        then, now = self._then["meaning"], self._now["meaning"]
        for name, words in _NAMES.items():
            if name in then and name in now and then[name] != now[name]:
                pairs = enumerate(zip_longest(then[name], now[name]))
                at, (old, new) = next((i, pair) for i, pair in pairs if pair[0] != pair[1])
                raise self._refusal(
                    f"of other data: {words} had {old!r} at position {at}, and now have {new!r}",
                    'Give the same ones in the same order, or pass if_exists="new".',
                )
        if "split" in then and "split" in now and then["split"] != now["split"]:
            raise self._refusal(
                "of a run that held out other rows for validation",
                'Give the same seed, valid and order of rows, or pass if_exists="new".',
            )
        lengths = {each["settings"][_LENGTH] for each in (self._then, self._now)}
        is_whole = "ranks" not in self._saved  # or else each rank may hold its own share
        if len(lengths) > 1 or (is_whole and differs(self._then.get("data"), self._now["data"])):
            raise self._refusal("of a run on other training data", OTHER_DATA)
        for name in _BATCHING:
            old, new = (each["settings"][name] for each in (self._then, self._now))
            if None not in (old, new) and old != new:
                cure = 'Give that again, or pass if_exists="new".'
                if name == "batch_size":
                    cure += ' To change it on the way, add knobs=["batch_size"].'
                raise self._refusal(f"of a run with {name}={old!r}, not {new!r}", cure)

    def _merged_plan(self, script: Sequence[ScheduledCommand]) -> list[PhaseState]:
        """The saved plan, with this job's functions and data in its phases."""
        plan, at = self._state.plan, self._saved["position"]
        given = {entry.phase.name: entry for entry in plan.entries}
        first = {each["name"]: each for each in self._then["phases"]}
        if list(given)[: len(first)] != list(first):
            raise self._refusal(f"of another plan: its phases are {list(first)}, not {list(given)}")
        added = [planned.command.attachment for planned in script if planned.command.attachment]
        entries: list[PhaseState] = []
        for index, saved in enumerate(self._saved["plan"]["legs"]):
            name = saved["described"]["name"]
            if name in given:
                entry = given.pop(name)
                self._check_phase(first.get(name, saved["described"]), entry.described)
            elif phase := next((each for each in added if each.name == name), None):
                entry = plan.fit(phase, after=entries)
            elif code := saved["described"].get("code"):
                raise self._refusal(
                    f'of a run to which phase "{name}" was added with {" and ".join(code)}',
                    "A file cannot hold that. Put the phase at the end of phases=[...].",
                )
            else:
                entry = plan.entry_for(saved["described"], entries)
            unit, length = _length(entry.described)
            longer = length > (self._then["epochs"].get(name) or _length(saved["described"])[1])
            if longer and index > at["phase"]:
                entries.append(entry)
                continue
            entries.append(replace(entry, **(saved | {"described": entry.described})))
            if longer:
                self._ask_for(unit, length, index, entries[-1])
        self._commands += [
            add_phase_command(entry.phase, "system") for n, entry in given.items() if n not in first
        ]
        return entries

    def _check_phase(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for field in sorted(then.keys() | now.keys()):
            old, new = then.get(field), now.get(field)
            if old != new and not (field == _length(now)[0] and old and new and new > old):
                raise self._refusal(
                    f'of another plan: phase "{now["name"]}" had {field}={old!r}, and now has '
                    f"{field}={new!r}",
                    f"Only epochs or steps may grow, and phases be added at the end. {ANOTHER}",
                )

    def _ask_for(self, unit: str, length: int, index: int, saved: PhaseState) -> None:
        """Queue the command that lengthens a phase to what this job asks."""
        at = self._saved["position"]
        if index < at["phase"]:
            name = saved.phase.name
            raise self._refusal(f'of a run whose phase "{name}" is over, and cannot grow')
        under_way = at["phase_open"] and not self.checkpoint.get("stopped_itself")
        whole = saved.epochs if unit == "epochs" else self._state.plan.length(saved)[1]
        planned = (whole or 0) if under_way else at[f"{unit[:-1]}_in_phase"]
        if length > planned:
            more: dict[str, Any] = {unit: length - planned}
            self._commands.append(command(f"add_{unit}", "system", **more))

    def _differences(self) -> list[str]:
        """Why this resume is not exact."""
        then, now = self._then["settings"], self._now["settings"]
        causes = [
            f"{name} was {then[name]!r} and is {value!r}"
            for name, value in now.items()
            if then.get(name, value) != value and name not in _BATCHING
        ]
        if self._state.position.step and self._has_private_randomness():
            causes.append("the dataset keeps a random state inside it that cannot be saved")
        present = self._state.pieces["callbacks"].state_dict()
        for key, own in self._saved["callbacks"].items():
            if own and key not in present:
                causes.append(f"the callback {key.partition(' ')[2]} is gone or has moved")
        return causes + [f"{what} was not saved" for what in self.checkpoint.get("left_out", ())]

    def _has_private_randomness(self) -> bool:
        """Whether the data gives another batch from the same random state.

        Later passes of a loader check that by themselves, so only the first is read here.
        """
        state, source, data = self._state, self._state.current.source, self._saved["data"] or {}
        loader = getattr(source, "iterable", None)
        if isinstance(source, Samples):
            read = partial(
                source.fetch, torch.zeros(1, dtype=torch.long, device=source.index_device)
            )
        elif isinstance(loader, DataLoader) and not loader.num_workers and source.length_is_exact:
            if data.get("epoch") != 0 or not data["done"]:
                return False
            read = partial(_first_batch, loader)
        else:
            return False
        with state.randomness.untouched():
            once = fingerprint(read())
        with state.randomness.untouched():
            return fingerprint(read()) != once


_SAVED_FIELDS = ("described", "epochs", "steps", "start", "lr")
_BATCHING = ("batch_size", "shuffle")


def _first_batch(loader: DataLoader[Any]) -> Any:
    return next(iter(loader))
