"""The state of somebody else's loop, and the places in its code that it can return to."""

import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..core.control.state import Pace, RunState, Stage
from ..loop.position import Position
from ..loop.rates import SteeredRates
from ..loop.state import Gradients, LoopState, Stateful
from ..torchutil.modes import Freezer
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from . import refusals
from .driver import Driver, LoopInfo, Point
from .stack import format3
from .stack.frames import site_of
from .stack.scope import Bindings
from .stack.variables import Variables

# A schedule writes these, and in a roll-back it goes on.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas")
_ROLLED_BACK = ("attributes", "rates", "knobs", "alarms")
# Calls by which a loop writes its model, or what that has made, to a file.
_SAVES = {
    *("save", "save_pretrained", "save_file", "save_model", "save_state", "save_checkpoint"),
    *("savez", "savez_compressed", "savetxt", "savefig", "save_image", "dump", "push_to_hub"),
    *("to_csv", "to_pickle", "write_text", "write_bytes"),
}


class WatchedState(LoopState):
    """The registry of a watched loop, with where its code stands and whether it can go back."""

    can_roll_back = is_optional = True

    def __init__(
        self, model: nn.Module, rates: SteeredRates, info: LoopInfo, run_state: RunState
    ) -> None:
        self._rates, (first, *more) = rates, [each.optimizer for each in rates]
        self.weights, self.driver = Weights(model, first, None, more), Driver()
        self.gradients, self._run_state = Gradients(self.weights), run_state
        self.variables = Variables(model, [first, *more], info, lambda: self.attributes.large())
        self.point: Point | None = None  # where its code stands, while it is at a boundary
        self.is_iterated = False  # its last step was on data that passed through us
        self.restart: Callable[[], None] | None = None  # calls the loop again
        self.is_restarted = False  # that has been done, to go back after the end
        self.awaited: dict[str, Any] | None = None  # the state to resume, or to be restarted for
        self.is_framework = info.is_framework
        self.served_step = 0  # the last one after which commands had their turn
        self._sites: dict[object, str] = {}  # named, so that they are known again after a resume
        self._start: dict[str, Any] | None = None  # of the variables, for a folder of format 3
        self.bindings = Bindings()  # what ``restart`` would read, as the loop has left it

    def register_with(
        self,
        position: Position,
        own: Mapping[str, Stateful],
        random: Stateful,
        show: Callable[[], None],
    ) -> None:
        """Register the pieces. ``show`` is called after each load, to update the record."""
        self._show = show
        first = {"freezer": Freezer(self.weights.model), "stepper": self.gradients}
        last = {"variables": self.variables, "random": random}
        pieces: Any = {**first, "rates": self._rates, **own, **self.driver.pieces, **last}
        self.register(position, pieces)

    def state_dict(self) -> dict[str, Any]:
        # Straight after a step they are spent, unless a rival's loss has added to them since.
        # Later, a window may have been left open.
        self.gradients.are_pending = self.point in ("head", "outer") or len(self._rates) > 1
        self.variables.is_after_pass = self.point in ("tail", "outer")
        return super().state_dict() | {"place": self._place()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(upgraded := self._upgraded(self.own_part(state)))
        self.driver.loaded(upgraded)
        self._show()
        self.awaited = state if self._run_state.has_ended else None
        if self.point and state["place"]["point"]:
            self.point = state["place"]["point"]

    def resume(self, state: dict[str, Any]) -> None:
        """Load a state of another process, whose code may have been edited or lengthened."""
        self.variables.check_data(self.own_part(state)["variables"])
        self._sites[site_of(self.variables.frames())] = state["place"]["site"]
        self.load_state_dict(state)

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state in today's form, if it is from a folder of format 3."""
        if "scopes" not in state["variables"]:
            return state
        if self._start is None:
            self._start = copied(self.variables.state_dict())
            self._start["counters"] = state["variables"]["counters"]
        own = format3.upgraded(state["variables"], self._start, self.variables.scope())
        return format3.with_levels(state) | {
            "variables": own,
            "format 3": state["variables"]["scopes"],
        }

    def roll_back(self, state: dict[str, Any]) -> None:
        log: Any = self.pieces["logged"]
        log.flush(whole=True)  # what is logged so far is of the present weights
        self.weights.load_state_dict(state["weights"], keep=_SCHEDULED)
        for key in _ROLLED_BACK:
            self.pieces[key].load_state_dict(state[key])
        self.pieces["samples"].load_state_dict(state.get("samples", {}))
        self.variables.roll_back(self._upgraded(self.own_part(state))["variables"])

    def notice_stop(self) -> bool:
        """Whether the run is ending. If so, any step that still slips in has a rate of zero."""
        if self._run_state.ending is None:
            return False
        for rate in self._rates:
            rate.forced = 0.0
        return True

    # Places.

    @contextmanager
    def standing_at(self, point: Point | None) -> Iterator[None]:
        """For the block, the loop stands at ``point``, and the caller's frames can be read."""
        frame = inspect.currentframe()
        assert frame and frame.f_back
        before = self.point, self.variables.at
        self.point, self.variables.at = point, frame.f_back.f_back  # past contextlib
        try:
            yield
        finally:
            self.point, self.variables.at = before

    def place(self) -> dict[str, Any] | None:
        is_between = self.point == "outer" or (
            self._run_state.has_ended and self.restart is not None
        )
        return None if self.is_iterated and is_between else self._place()

    def _place(self) -> dict[str, Any]:
        site = None
        if self.is_iterated and self.point not in (None, "log"):
            site = self._sites.setdefault(site_of(self.variables.frames()), uuid.uuid4().hex)
        own = {"point": self.point, "laps": self.driver.laps(), "pin": self.driver.pin()}
        return own | {
            "site": site,
            "is_iterated": self.is_iterated,
            "has_finished": self._run_state.has_ended and self._run_state.ending == "finished",
        }

    def obstacle(self, place: Any = None) -> str:
        if self._run_state.stage is Stage.LEAVING:
            return ""
        if not self.is_iterated:
            return refusals.OWN_DATA
        if self._run_state.has_ended and self.restart:
            if names := self.bindings.changed():
                return refusals.rebound(names)
            return refusals.OWN_DATA if place and not place["site"] else self.driver.obstacle(place)
        if self._run_state.has_ended or (self.point == "outer" and not self.driver.has_more()):
            return refusals.ENDED
        if place and place["site"] != self._place()["site"]:
            return self.driver.obstacle() or refusals.ELSEWHERE
        return self.driver.obstacle(place)

    def trial_obstacle(self) -> str:
        if self.variables.at is None:
            return ""
        names = self.variables.scope().names
        saves = sorted(_SAVES & (names.attributes | names.read))
        return (
            refusals.saves_files(saves[0]) if saves and "in_trial" not in names.attributes else ""
        )

    def doubt(self) -> str:
        names = self.variables.iterators if self.is_iterated else []
        return refusals.drawn_from(names[0]) if names else ""

    def caveats(self) -> list[str]:
        variables = self.variables
        names = [name for name in variables.untracked if name not in variables.cures]
        own = [refusals.untracked(names, variables.listed)] if names else []
        return [*own, *variables.cures.values(), *variables.lost, *self.driver.caveats()]

    def counters(self) -> dict[str, Any]:
        return self.variables.counters() if self.variables.at else {}

    def is_last_chance(self) -> bool:
        return self._run_state.stage is Stage.LEAVING or (
            self.point != "outer" and not self.driver.has_more()
        )

    def pauses_between_epochs(self) -> bool:
        return self._run_state.pace is Pace.ADVANCING and self.point == "tail"

    def begins_lap(self) -> bool:
        return self.point == "head" and self.driver.begins_lap()
