"""When the views are drawn: while a page shows them, within their share of the time."""

import copy
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from torch import Tensor

from ..core.facts import Scene
from ..core.failure import users_traceback
from ..core.timing import PUBLISH_SECONDS
from ..loop.loop import Loop
from ..loop.plugin import Plugin
from ..torchutil import compat
from ..views._context import NoData, SampleCache, Subject, ViewContext, ViewError
from ..views._view import BuiltInView, Custom, Plot, View

SHARE_OF_TIME = 0.08  # the rest of a tenth is for sending what was drawn
# Time that a view has not used is kept this long, so that one slow drawing causes no gap.
_CARRY_SECONDS = 2.0
_AFTER_ERROR_SECONDS = 1.0


def _checked(view: Any) -> BuiltInView:
    if isinstance(view, type):
        raise TypeError(f"views holds a class. Make one: {view.__name__}().")
    if isinstance(view, View):
        return copy.copy(view) if isinstance(view, BuiltInView) else Custom(view)
    if not callable(view):
        raise TypeError(
            f"views holds {view!r}. Give one of tw.views, such as tw.views.Confusion(), a "
            "function of (axes, model), or an object with a title and draw(context)."
        )
    return Plot(view)


@dataclass
class _Slot:
    """A view in a run, and when it is next drawn."""

    view: BuiltInView
    context: ViewContext
    paid_until: float = 0.0  # by the run's clock, when its past work is within its share
    not_before: float = 0.0
    drawn: object = None  # the moment that its picture shows
    measuring: bool = False  # the next step
    measured: bool = False  # the last one


class Viewer(Plugin):
    def __init__(self, loop: Loop, subject: Subject, given: Iterable[Any]) -> None:
        views, record, store = [*map(_checked, given)], loop.record, SampleCache(subject)
        self._loop, self._record, self._subject, self._store = loop, record, subject, store
        self._slots = [
            _Slot(v, ViewContext(subject, record, store, v.data, training=v.prefers_training_data))
            for v in views
        ]
        self._portions = sum(view.portions for view in views)
        self._measures = any(view.needs_a_step for view in views)
        for view in views if loop.host.attended else ():
            view.prepare()
        self._record.views = tuple(
            Scene("note", {"text": "Not drawn yet."}, title=view.title) for view in views
        )

    def _may_be_seen(self) -> bool:
        """Whether a drawing could be seen, now or later. A run that stands still draws no more."""
        host, record = self._loop.host, self._record
        is_kept = host.keeps_picture or record.folder is not None
        return self._loop.rank == 0 and (host.attended or record.watched or is_kept)

    def on_start(self) -> None:
        for slot in self._slots:
            slot.paid_until = self._loop.timing.clock.now()

    def on_phase_start(self) -> None:
        if self._may_be_seen():
            for slot in self._slots:
                if slot.view.needs_data:
                    slot.context.listen()

    def on_batch(self, batch: Any) -> None:
        self._store.collect(batch)

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        for slot in self._slots:
            if slot.measuring:
                slot.measuring, slot.measured = False, True
                self._charged(slot, slot.view.after_step)

    def on_boundary(self) -> None:
        loop = self._loop
        if loop.control.ending:
            return
        may_stop = self._measures and self._may_be_seen() and self._may_stop_next()
        if not may_stop and not self._record.watched:
            return
        now = loop.timing.clock.now()
        for index, slot in enumerate(self._slots):
            due = now >= max(slot.paid_until, slot.not_before)
            due = due and self._record.watched and not loop.control.retraining
            measured, slot.measured = slot.measured, False
            if due and (measured or not slot.view.needs_a_step):
                slot.not_before = now + PUBLISH_SECONDS
                self._charged(slot, lambda _: self._draw(index))  # noqa: B023
                due = False
            if due or may_stop:
                self._measure_next_step(slot)

    def _may_stop_next(self) -> bool:
        """Whether the run may pause or end after its next step, as after any of an advance."""
        return self._loop.control.until is not None or self._loop.steps_left() == 1

    def on_pause(self) -> None:
        if self._loop.control.paused and not self._loop.control.ending:
            self._bring_up_to_date()

    def on_end(self) -> None:
        self._bring_up_to_date()  # while the knobs are still as they were turned

    def teardown(self) -> None:
        record, last = self._record, self._record.views
        self._bring_up_to_date()
        if self._subject.shows_best and record.best and record.views is not last:
            record.views = tuple(replace(each, step=record.best.step) for each in record.views)

    def _measure_next_step(self, slot: _Slot) -> None:
        if slot.view.needs_a_step:
            slot.measuring = True
            self._charged(slot, slot.view.before_step)

    def _bring_up_to_date(self) -> None:
        if not self._may_be_seen():
            return
        for index, slot in enumerate(self._slots):
            if slot.drawn != self._moment():
                self._draw(index)
            self._measure_next_step(slot)

    def _moment(self) -> object:
        """A value that changes whenever a view might."""
        record = self._record
        edits = compat.edit_count(self._subject.model.parameters())
        return record.progress, id(record.history), record.knobs, edits

    def _charged(self, slot: _Slot, work: Callable[[ViewContext], None]) -> None:
        """Do a view's work, and make it wait long enough to stay within its share of the time."""
        began, now = perf_counter(), self._loop.timing.clock.now()
        with suppress(Exception):  # a measurement that fails is shown as missing
            work(slot.context)
        share = SHARE_OF_TIME * slot.view.portions / self._portions
        owed = (perf_counter() - began) / share
        slot.paid_until = max(slot.paid_until, now - _CARRY_SECONDS) + owed

    def _draw(self, index: int) -> None:
        slot, record = self._slots[index], self._record
        try:
            with slot.context.isolated_eval():
                scene = slot.view.draw(slot.context)
        except NoData:
            scene = Scene("note", {"text": "Waiting for the first training batch."})
        except Exception as error:
            scene = Scene("error", {"text": _words_for(error)}, "Training is not affected.")
            slot.not_before += _AFTER_ERROR_SECONDS
        slot.drawn = self._moment()
        scenes = list(record.views)
        scenes[index] = replace(scene, title=slot.view.title, step=record.progress.step)
        record.views = tuple(scenes)


def _words_for(error: Exception) -> str:
    """A view's error, with the message before the traceback since a card has little room."""
    if isinstance(error, ViewError):
        return str(error)
    message = "".join(traceback.format_exception_only(error))
    return f"{message}\n{users_traceback(error).removesuffix(message)}".strip()
