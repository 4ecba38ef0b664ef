"""A run in a notebook: its dashboards, its saved picture, and its ties to its cell."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from .. import jupyter
from ..core import failure
from ..core.commands import command
from ..core.record import Record
from ..core.run import Run, record_of, send
from ..jupyter import cells, inbox, outputs, streams, tracebacks
from .base import PlottingHost, interrupts_blocked, on_main_thread
from .picture import Picture, picture_of_run
from .starvation import StarvationWatch

if TYPE_CHECKING:
    from ..ui import Dashboard

NO_LIVE_CONTROLS = (
    "On this kernel the controls answer only while no cell is running. "
    "Use start() in place of fit() to steer the run."
)
SHARED_MPS = (
    "This run trains on MPS in the background, and torch can crash the kernel when two threads "
    "use MPS at once. Until it ends, put your own MPS code inside `with run.hold():`. "
    "run.predict() and run.evaluate() are safe, and so is a run started with processes=1."
)
STOP_SECONDS = 10


class NotebookHost(PlottingHost):
    _record: Record
    _run: weakref.ref[Run]

    def __init__(self) -> None:
        failure.file_namers.add(tracebacks.cell_of)
        self._origin = jupyter.request()
        self.attended = self._origin.has_viewer
        self._dashboards: list[Dashboard] = []
        self._picture: Picture | None = None
        self._showings = 0
        self._looked_for_mps = False
        self._last_shown_by: object = None
        self._owned = False
        self._hooks: ExitStack | None = None
        self._hooking = threading.RLock()

    def adopt(self, run: Run, *, show: bool, owned: bool = True) -> None:
        self._record, self._run = record_of(run), weakref.ref(run)
        self._owned = owned
        self._record.subscribe(self._hook_while_live)
        self._hook_while_live()
        if show:
            self.display(run)

    def _hook_while_live(self, *, is_reviving: bool = False) -> None:
        """Hook into the kernel while the run is live, and put everything back when it ends."""
        with self._hooking:
            is_live = self._owned and (is_reviving or not self._record.ended)
            if is_live and self._hooks is None:
                self._hooks = hooks = ExitStack()
                hooks.callback(cells.follow())  # first, or this very cell would count as a re-run
                hooks.callback(cells.on_rerun(self._origin.cell, partial(_stop, self._run)))
                hooks.enter_context(streams.divertible())
            elif not is_live and self._hooks is not None:
                self._hooks.close()
                self._hooks = None

    @contextmanager
    def steering(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(cells.follow())
            yield

    def display(self, run: Run) -> None:
        request = jupyter.request()
        if request.header == self._last_shown_by:  # fit() as the last line of a cell
            return
        self._last_shown_by = request.header
        showing = ExitStack()  # until the cell is run again
        showing.callback(self._end_showing)
        showing.callback(cells.follow())
        # Voilà saves no notebook.
        if self._picture is None and not jupyter.in_voila():
            self._picture = picture_of_run(record_of(run), headless=not request.interactive)
            self.keeps_picture = True
        # A headless notebook would save the widget's state, and show that in place of the picture.
        if request.has_viewer:
            self._show_dashboard(run, showing)
        if self._picture is not None:
            self._picture.output.show()
        self._showings += 1
        cells.on_rerun(request.cell, showing.close)

    def has_controls(self, *, if_shown: bool = False) -> bool:
        shown = if_shown or bool(self._dashboards)
        return shown and jupyter.request().interactive and inbox.can_serve()

    def shows_pauses(self) -> bool:
        return bool(self._dashboards)

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], float]]:
        needs_pump, in_cell = inbox.needs_pump(), on_main_thread()

        def tick() -> float:
            if in_cell and jupyter.shutting_down():
                raise KeyboardInterrupt
            if needs_pump:
                inbox.pump()
            return 0.02 if needs_pump else 0.1

        with inbox.blocking_the_cell() if in_cell else nullcontext():
            try:
                yield tick
            except BaseException:
                tracebacks.fold_callers(failure.is_shown)
                raise
            finally:
                self._hook_while_live()
        if (error := self._record.error) is not None:  # which is raised next
            tracebacks.note_remote_place(error, self._record.error_text)
            tracebacks.tidy(error, failure.is_shown)
            tracebacks.fold_callers(failure.is_shown)

    @contextmanager
    def training(self) -> Iterator[None]:
        if on_main_thread():  # the user's own loop, whose prints belong to its cell
            with inbox.blocking_the_cell():
                yield
            return
        self._hook_while_live(is_reviving=True)
        with ExitStack() as stack:
            stack.callback(self._hook_while_live)
            stack.enter_context(interrupts_blocked())
            stack.enter_context(streams.diverted(self._record.output.write, self._origin))
            starvation = StarvationWatch(self._record, self._warn)
            stack.callback(starvation.reset)
            stack.callback(self._record.subscribe(starvation.sample))
            stack.callback(cells.after_each(starvation.reset))
            stack.callback(cells.after_each(self._warn_of_mps))
            yield

    def _warn_of_mps(self) -> None:
        """Warn once, when a cell leaves the run behind: nothing tells what the next will use."""
        run = self._run()
        if run is not None and not self._record.ended and not self._looked_for_mps:
            self._looked_for_mps = True
            if any(each.is_mps for each in run.model.parameters()):
                warnings.warn_explicit(SHARED_MPS, RuntimeWarning, "trainwidget", 0)

    def _show_dashboard(self, run: Run, showing: ExitStack) -> None:
        from ..ui import Dashboard

        picture_id = self._picture.output.id if self._picture is not None else ""
        with inbox.opening():
            dashboard = Dashboard(run, picture_id=picture_id)
            showing.callback(dashboard.close)
            showing.callback(inbox.serve(dashboard.widgets))
        if not inbox.can_serve():
            dashboard.warn(NO_LIVE_CONTROLS)
        self._dashboards.append(dashboard)
        showing.callback(self._dashboards.remove, dashboard)
        if self._picture is not None:
            showing.callback(self._picture.output.mirror(dashboard.chart))
        outputs.show_widget(dashboard.widget)

    def _end_showing(self) -> None:
        self._showings -= 1
        if not self._showings and self._picture is not None:
            self._picture.close()
            self._picture = None

    def _warn(self, text: str) -> None:
        for dashboard in self._dashboards[:]:
            dashboard.warn(text)


def _stop(reference: weakref.ref[Run]) -> None:
    run = reference()
    if run is not None and not record_of(run).ended:
        # The cell is about to seed the random generators, which the old run still draws from.
        wait([send(run, command("stop", "system"))], STOP_SECONDS)
