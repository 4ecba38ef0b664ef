"""The commands ``suspects`` and ``drop_samples``."""

from typing import Any

from ...core.commands import SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler
from ...data.indexed import IndexedSet
from ...data.left_out import LeftOut
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...torchutil.modes import has_batch_norm
from ...torchutil.tensors import InMemory
from ...views._context import Subject
from ..activity import is_stopping
from .ranking import ranking
from .weight_history import WeightHistory

_UNSEEN = (
    "The loop fetches its own samples, so the run does not know their positions. Loop over "
    "run.batches(loader), with a DataLoader of a dataset that can be indexed."
)
_STREAM = (
    "The training data is a stream or ready-made batches, so a sample has no position in it. "
    "Train on a dataset that can be indexed, or on a DataLoader that batches one."
)
_RANKS = (
    "The samples are shared out between several ranks. Find them in a run on one process, and "
    "leave them out here with a Subset."
)
_ENDED = (
    "The loop has ended, so there is no training to leave them out of. Rewind it first, or run "
    "it again with replay=[tw.at(0).drop_samples(indices)]."
)
_CURE = (
    'Each batch is given to the model as (inputs, target), or as a mapping with "labels". Move '
    "what the loop does to a batch into the dataset or the model's forward."
)


class Suspects(Plugin):
    key = "samples"

    def __init__(
        self,
        loop: Loop,
        subject: Subject,
        left_out: LeftOut,
        history: WeightHistory,
        *,
        can_lengthen: bool,
    ) -> None:
        self._loop, self._record, self._subject = loop, loop.record, subject
        self._left_out, self._history, self._can_lengthen = left_out, history, can_lengthen
        self._due = 1.0
        left_out.least = 2 if has_batch_norm(subject.model) else 1

    def commands(self) -> dict[str, Handler]:
        return {
            "suspects": Handler(
                self._rank, self._cannot_rank, after_end=True, apply_at_once=self._rank_at_once
            ),
            "drop_samples": Handler(self._drop, self._cannot_drop, self._positions, True),
        }

    def due(self, step: int) -> float:
        return self._due

    def on_boundary(self) -> None:
        if (step := self._loop.position.step) >= self._due:
            if self._left_out.by_length.pop(0, None):
                self._record.warn(f"No sample was dropped. {self._obstacle()}")
            self._due = float("inf") if self._obstacle() else self._history.extend(step)

    def state_dict(self) -> dict[str, Any]:
        dropped = [[count, sorted(rows)] for count, rows in self._left_out.by_length.items()]
        return {"dropped": dropped, "trail": InMemory(self._history.copies)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._left_out.by_length = {n: frozenset(rows) for n, rows in state.get("dropped", ())}
        self._history.copies, self._due = (state.get("trail") or InMemory(())).value, 1

    def _obstacle(self) -> str | None:
        left_out = self._left_out
        if self._loop.superseded:
            return SUPERSEDED
        if self._loop.ranks > 1:
            return _RANKS
        if left_out.obstacle or left_out.count:
            return left_out.obstacle or None
        return _UNSEEN if left_out.source is None else _STREAM

    # Ranking.

    def _cannot_rank(self) -> str | None:
        if not self._loop.position.step and self._cannot_drop() is None:
            return "No step has been taken yet. Train for a while first."
        return self._obstacle()

    def _rank_at_once(self, sent: Command) -> dict[str, Any]:
        if reason := self._cannot_rank():
            raise CommandError(reason)
        return self._rank(sent)

    def _rank(self, sent: Command) -> dict[str, Any]:
        loop, record, data = self._loop, self._record, IndexedSet(self._left_out)
        activity, record.activity = record.activity, "ranking the samples"
        record.announce()
        try:
            checkpoints = self._history.checkpoints(loop.position.step)
            with self._subject.isolated_eval(()), data.preserve_rng():
                return ranking(
                    self._subject, data, checkpoints, sent.args["shown"], self._check_stop
                )
        except CommandError:
            raise
        except Exception as error:
            raise CommandError(f"The samples cannot be ranked: {error!r}. {_CURE}") from error
        finally:
            record.activity = activity

    def _check_stop(self) -> None:
        control = self._loop.control
        if control.mailbox.on_reader() and not control.ending and is_stopping(self._loop):
            raise CommandError("A stop called off the ranking.")

    # Dropping.

    def _cannot_drop(self) -> str | None:
        left_out, step = self._left_out, self._loop.position.step
        if left_out.source is None and not (step or left_out.obstacle):
            return None  # the loop has yet to come to its loader
        is_over = self._record.ended and not self._can_lengthen
        return self._obstacle() or (_ENDED if is_over else None)

    def _positions(self, sent: Command) -> list[int]:
        """The command's indices as positions in the training set, checked.

        In a one-call function they are rows of the user's X, of which some are held out.
        """
        given: list[int] = sent.args["indices"]
        rows, count = self._subject.schema.rows, self._left_out.count
        if rows:
            places = {row: place for place, row in enumerate(rows)}
            if unknown := [each for each in given if each not in places]:
                raise ValueError(
                    f"Row {unknown[0]} is not trained on: it is held out for validation, or "
                    "beyond the data. Give positions from run.suspects().index."
                )
            given = [places[each] for each in given]
        if count and given and max(given) >= count:
            raise ValueError(
                f"indices has {max(given)}, and the training set has {count:,} samples. Give "
                "positions from run.suspects().index."
            )
        if count and not set(IndexedSet(self._left_out).rows).difference(given):
            raise ValueError("That would leave no sample to train on. Drop fewer.")
        return given

    def _drop(self, sent: Command) -> None:
        self._left_out.add(self._positions(sent))
        self._loop.control.note(sent)
