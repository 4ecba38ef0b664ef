"""``run.phases``, ``run.epochs``, ``run.batches`` and ``run.steps``, whose places are state.

A rewind happens inside the innermost one, which then simply goes on from the earlier place. None
ends early for it, so the code after a loop never runs on a state that was never reached.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any, cast

from torch.amp import GradScaler
from torch.utils.data import IterableDataset

from ...core.commands import CommandError
from ...loop.cursor import DataCursor
from ...loop.inspection import is_a
from ...storage import FolderError
from .. import refusals
from ..driver import Driver, Point
from ..loop import Stopped, WatchedLoop
from ..stack import format3
from ..stack.frames import consumers_of
from .nesting import INNER, Level, aligned

_WINDOWS = 3
_NO_BATCH = object()


def _is_scaler(value: object) -> bool:
    return is_a(value, GradScaler) and cast(GradScaler, value).is_enabled()


class Iterators(Driver):
    """The driver of a plain loop. It keeps a ``Level`` for each running iterator."""

    def __init__(self, loop: WatchedLoop) -> None:
        super().__init__()
        self._loop, self._at = loop, loop.position
        self._cursor = DataCursor(loop.knobs, self._doubt_data, self.left_out)
        self._levels = [Level("run", 1, done=1)]
        self._latest = self._levels[:]  # as they were when the innermost last began
        self._route: list[dict[str, Any]] = []  # the levels of the checkpoint to resume from
        self._edits_before = -1  # to the weights, between the run's start and its first iterator
        self._windows, self._in_window = list[int](), 0  # how many batches the first steps took
        self.pieces = {"iterators": self, "data": self._cursor}

    # As a driver.

    @property
    def skips_batches(self) -> bool:  # type: ignore[override]
        return not self._has("steps") and self._has("batches")

    def _has(self, *kinds: str) -> bool:
        return any(each.kind in kinds for each in self._levels)

    def is_iterating(self) -> bool:
        return self._levels[-1].kind in INNER

    def data(self) -> object:
        return getattr(self._cursor, "source", None)

    def _doubt_data(self, text: str) -> None:
        """Warn that the batches did not repeat, unless ``state=`` is about to restore them."""
        samples = getattr(data := self._cursor.source.iterable, "dataset", data)
        if is_a(samples, IterableDataset) or not self._loop.state.variables.is_listed(samples):
            self._loop.record.doubt(text)

    def obstacle(self, place: Any = None) -> str:
        if self._has("batches") and not self._cursor.is_repeatable:
            return refusals.GENERATOR
        if own := next((each.obstacle for each in self._latest if each.obstacle), ""):
            return own
        if self._loop.control.has_ended:
            return refusals.FOREIGN_LOOP if any(x.is_pinned for x in self._latest) else ""
        is_elsewhere = place and self.pin() not in (None, place.get("pin"))
        return refusals.FOREIGN_LOOP if is_elsewhere else ""

    def caveats(self) -> list[str]:
        return [each.caveat for each in self._latest if each.caveat]

    def resume_obstacles(self) -> list[str]:
        own = [each.obstacle for each in self._latest if each.obstacle]
        return own + [refusals.FOREIGN_LOOP for each in self._latest if each.is_pinned]

    def laps(self) -> list[Any]:
        return [*(each.name for each in self._levels[1:2]), *(x.done for x in self._levels)]

    def pin(self) -> str | None:
        return next((each.name for each in reversed(self._levels) if each.is_pinned), None)

    def begins_lap(self) -> bool:
        follows_another = any(each.order for each in self._levels[1:2])
        is_first_pass = all(each.done <= 1 for each in self._levels[:-1])
        return super().begins_lap() or (follows_another and is_first_pass)

    def has_more(self) -> bool:
        if self._loop.state.point not in ("tail", "outer"):
            return True
        ends = (*INNER, "epochs") if self._at.phase_cut else INNER
        for each in reversed(self._levels):
            if each.done < each.length and each.kind not in ends and not each.was_left:
                return True
            if each.is_pinned:
                break
        return False

    def seek(self, state: dict[str, Any]) -> None:
        self._route = format3.with_levels(state)["iterators"]["levels"]
        self._levels[:] = [Level("run", 1, done=1)]

    def state_dict(self) -> dict[str, Any]:
        own = {"edits": self._edits_before, "windows": self._windows}
        return own | {"levels": [x.state_dict() for x in self._levels]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._windows, self._in_window = list(state.get("windows", ())), 0
        self._loop.batches_a_step = min(self._windows, default=self._loop.batches_a_step)
        saved = aligned(state["levels"], self._levels)
        for level, own in zip(self._levels, saved, strict=False):
            vars(level).update(own, is_pinned=level.is_pinned)
        if saved is not state["levels"]:  # that loop did not tell of its epochs
            at, done = self._at, saved[-2]["done"]
            at.epoch, at.epoch_in_phase, at.epoch_open = done - 1, done - 1, True
            at.step_in_epoch = saved[-1]["done"] // self._loop.batches_a_step
            self._loop.log.begin_epoch()

    def leave(self) -> None:
        if self._levels[1:]:  # something such as a progress bar still holds it
            self._leave_early(self._levels[1])

    # Running.

    @contextmanager
    def _level(self, level: Level) -> Iterator[Level]:
        """Surrounds an iterator's life: places it among the others, and cleans up after it."""
        loop, levels = self._loop, self._levels
        if get_ident() != loop.thread_id:
            raise CommandError(refusals.outside(f"run.{level.kind}"))
        if stale := [i for i, each in enumerate(levels) if each.kind == level.kind]:
            del levels[stale[0] :]  # it was left by a break, and something still holds it
        with loop.state.standing_at("outer"):
            self._begin()
            level.place_under(levels[-1], loop.state.variables.frames())
        levels.append(level)
        self._latest = levels[:]
        try:
            self._follow_route(level)
            yield level
            if levels[1:] == [level] and not loop.control.is_resuming:
                self._leave()
        except GeneratorExit:
            if levels[1:2] == [level] and get_ident() == loop.thread_id and self._is_breaking():
                self._leave_early(level)
            raise
        finally:
            if level in levels:
                is_outermost = levels[1] is level and level.kind != "batches"
                # A function that is called again retrains through its loops, as it first did.
                goes_on = loop.state.is_restarted and loop.control.retraining
                is_over = (is_outermost or level.is_pinned) and not goes_on
                if is_over and get_ident() == loop.thread_id:
                    loop.end_trial()
                del levels[levels.index(level) :]

    def _is_breaking(self) -> bool:
        """Whether the user's code is leaving its ``for``, and not merely dropping the iterator."""
        with self._loop.state.standing_at("outer"):
            frames = self._loop.state.variables.frames()
        return any(each.flow.is_leaving_loop(each.at) for each in consumers_of(frames))

    def _leave_early(self, level: Level) -> None:
        """Note a ``break``. A resume from here ends the iterator, and runs the code after it."""
        loop = self._loop
        if not (loop.control.is_resuming or loop.control.ending or loop.control.busy):
            level.was_left = True
            del self._levels[2:]
            with loop.state.standing_at("outer"):
                loop.write_last_checkpoint()

    def _begin(self) -> None:
        """At the first iterator, give up seeking if the loop has loaded a checkpoint of its own."""
        loop = self._loop
        loop.state.variables.begin()
        if self._edits_before < 0:
            self._edits_before = loop.job.edits() - loop.edits_at_start
            if loop.seeker.target and self._edits_before > loop.seeker.target["iterators"]["edits"]:
                loop.seeker.stop()  # the loop has loaded a checkpoint of its own
            elif loop.seeker.target:  # for the code that runs on the way
                loop.state.weights.load_model(loop.seeker.target["weights"]["model"])

    def _follow_route(self, level: Level) -> None:
        """While seeking, skip this iterator ahead to where the checkpoint had it."""
        if self._loop.seeker.target is None:
            return
        self._route = aligned(self._route, self._levels)
        saved = self._route[min(len(self._levels), len(self._route)) - 1]
        if level.order < saved["order"]:
            level.length = 0  # it had ended
        elif (level.kind, level.order) != (saved["kind"], saved["order"]):
            raise FolderError(refusals.OTHER_LOOP)
        elif obstacle := self._resume_obstacle(level, saved):
            raise FolderError(refusals.no_resume(obstacle))
        elif len(self._levels) < len(self._route) and level.kind not in INNER:
            level.done = saved["done"] - 1

    def _resume_obstacle(self, level: Level, saved: dict[str, Any]) -> str:
        """Why it cannot resume. A ``for`` of the user's begins anew, at its first lap."""
        if level.is_pinned and saved.get("lap", 1):
            return refusals.FOREIGN_LOOP
        begins_anew = saved.get("was_left") or self._loop.state.is_restarted
        is_under_way = saved["done"] and not begins_anew
        is_over = self._loop.seeker.target and self._loop.seeker.target["place"]["point"] == "tail"
        if is_under_way and not (is_over and level.kind in INNER) and level.caveat:
            return level.caveat
        return level.obstacle if is_under_way else ""

    def _arrive_at(self, level: Level) -> None:
        """While seeking, load the state if this is the iterator at which it was taken."""
        loop, levels = self._loop, self._levels
        is_there = level.kind in INNER or len(levels) == len(self._route)
        if loop.seeker.target and level.length and is_there:
            lengths = [each.length for each in levels]  # the loop may have been made longer
            loop.seeker.arrive("head" if level.kind in INNER else "outer")
            if loop.state.is_restarted:
                return
            for each, length in zip(levels, lengths, strict=False):
                if each.kind == "epochs" and math.isfinite(length):
                    loop.tracker.plan.expect(int(length) - each.done + self._at.epoch_open, None)
                each.length = length

    def _leave(self) -> None:
        with self._loop.state.standing_at("outer" if self._levels[1].kind not in INNER else "tail"):
            if not self.has_more():
                self._loop.write_last_checkpoint()

    def _reach(self, level: Level, point: Point) -> bool:
        """Serve commands. False if the iterator is to end."""
        loop = self._loop
        if get_ident() != loop.thread_id:
            raise CommandError(refusals.outside(f"run.{level.kind}"))
        if not loop.boundaries.reach(point):
            raise Stopped(loop)
        if loop.control.is_resuming:
            return level.done < level.length
        is_cut = self._at.finishing if level.kind == "phases" else self._at.phase_cut
        return level.done < level.length and not (is_cut or level.was_left)

    def _next_item(self, level: Level) -> int:
        """Count the iterator's next item, and return its index."""
        del self._levels[self._levels.index(level) + 1 :]
        level.done += 1
        level.children.clear()
        return level.done - 1

    def phases(self, lengths: Mapping[str, int | None]) -> Iterator[str]:
        loop, names = self._loop, list(lengths)
        with self._level(Level("phases", len(names))) as level:
            loop.tracker.plan.add(lengths)
            self._arrive_at(level)
            while self._reach(level, "outer"):
                name = names[self._next_item(level)]
                loop.tracker.plan.begin_phase(name, lengths[name])
                if not loop.control.is_resuming:
                    loop.publish()
                    loop.plugins.on_phase_start()
                yield name
                loop.tracker.end_epoch()
            loop.tracker.plan.end_phase()

    def epochs(self, first: int, count: int | None) -> Iterator[int]:
        loop, planned = self._loop, self._loop.tracker.plan.phase.epochs
        loop.tracker.end_epoch()
        if count is None and planned:
            count = planned - self._at.epoch_in_phase
        with self._level(Level("epochs", math.inf if count is None else count, first)) as level:
            loop.tracker.plan.expect(count, loop.info.steps)
            self._arrive_at(level)
            while self._reach(level, "outer"):
                loop.tracker.begin_epoch()
                yield first + self._next_item(level)
                loop.tracker.end_epoch()

    def steps(self, numbers: range) -> Iterator[int]:
        self.left_out.obstacle = refusals.BY_STEPS
        self._loop.state.variables.fetches_own_data = True
        with self._level(Level("steps", len(numbers))) as level:
            self._arrive_at(level)
            self._expect(level, level.length)
            while self._reach(level, self._point(level, lambda: level.done >= level.length)):
                step = self._at.step
                level.done += 1
                yield numbers[level.done - 1]
                self._count_batch(level, step, level.length)

    def batches(self, data: Iterable[Any], start: int | None = None) -> Iterator[Any]:
        """With ``start``, each batch comes with its index from there, as from ``enumerate``."""
        loop, cursor, is_within_steps = self._loop, self._cursor, self._has("steps")
        if is_within_steps:  # which serves the commands, and whose place is all that counts
            yield from data if start is None else enumerate(data, start)
            return
        with self._level(Level("batches", math.inf)) as level:
            self.left_out.obstacle = ""
            cursor.begin(data)
            loop.subject.trained_on.length = cursor.source.length  # type: ignore[misc]
            self._arrive_at(level)
            self._expect(level, cursor.source.length)
            while self._reach(level, self._point(level, cursor.exhausted)):
                if self._at.dropping and not cursor.exhausted():  # or else it is the next pass's
                    self._at.dropping, level.done = False, level.done + loop.batches_a_step
                    list(zip(range(loop.batches_a_step), cursor, strict=False))
                if (batch := next(cursor, _NO_BATCH)) is _NO_BATCH:
                    return
                step, level.done = self._at.step, level.done + 1
                loop.plugins.on_batch(batch)
                yield batch if start is None else (start + level.done - 1, batch)
                self._count_batch(level, step, cursor.source.length)

    def _point(self, level: Level, is_over: Callable[[], bool]) -> Point:
        if not level.done:
            return "head"
        return "tail" if is_over() else "step"

    def _count_batch(self, level: Level, step: int, total: float | None) -> None:
        """Learn from the first steps how many batches are accumulated.

        The shortest of them counts, since a step that a scaler skips makes the next look longer.
        """
        loop, self._in_window = self._loop, self._in_window + 1
        if step == self._at.step or len(self._windows) == _WINDOWS:
            return
        size, self._in_window = self._in_window, 0
        if self._windows:
            is_unsure = level.done == total  # the end of a pass may cut a window short
        else:  # a new scaler skips steps until it has found its scale
            is_unsure = step == loop.log.first_step and self._has_scaler()
        if not is_unsure:
            self._windows.append(size)
            if min(self._windows) != loop.batches_a_step:
                loop.batches_a_step = min(self._windows)
                self._expect(level, total)

    def _has_scaler(self) -> bool:
        with self._loop.state.standing_at("step"):
            return bool(self._loop.state.variables.named(_is_scaler))

    def _expect(self, level: Level, total: float | None) -> None:
        """Tell the plan how many batches are left, for the progress bar."""
        loop = self._loop
        is_known = self._at.epoch_open or (level.kind == "steps" and len(self._levels) == 2)
        if total and is_known and not (loop.info.steps or loop.control.is_resuming):
            loop.tracker.plan.expect_batches(total - level.done, loop.batches_a_step)

    # Next phase.

    def cannot_cut(self) -> str | None:
        """Why ``next_phase`` cannot apply now, or None if it can."""
        if self._loop.tracker.plan.phase.over:
            return "No phase is under way."
        if self._at.phase_cut:
            return "The phase is ending already. The next begins when the loop goes on."
        if not self._has("epochs", *INNER):
            return "The phase has no run.epochs() or run.batches() that could end it early."
        if self._loop.state.point == "head":
            return "An epoch has just begun, and must not be empty. Take a step first."
        return None
