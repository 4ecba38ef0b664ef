"""The state of somebody else's loop, and the places in its code that it can return to."""

import uuid
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..core.commands import Command
from ..loop.position import Position
from ..loop.rates import SteeredRates
from ..loop.state import Attributes, Gradients, Stateful, StateRegistry
from ..loop.steering import check_groups
from ..torchutil.isolation import LazyModules
from ..torchutil.modes import Freezer
from ..torchutil.weights import Weights
from . import refusals
from .driver import Driver, LoopInfo, Point
from .stack.variables import Variables

# A schedule writes these, and in a roll-back it goes on.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas")
_ROLLED_BACK = ("attributes", "rates", "knobs", "alarms")


class WatchedState(StateRegistry):
    repeatable = True

    def __init__(self, model: nn.Module, rates: SteeredRates, info: LoopInfo) -> None:
        self._rates, (first, *more) = rates, [each.optimizer for each in rates]
        self.weights, self.driver = Weights(model, first, None, more), Driver()
        self.gradients, self._lazy = Gradients(self.weights), LazyModules(model)
        self.variables = Variables(model, info.state, info.roots)
        self.variables.ignored += [first, *more]
        self.is_exact = next(iter(self.weights.parameters().values())).is_cpu
        self.point: Point | None = None
        self.is_iterated = False  # its last step was on data that passed through us
        self.has_ended = self.has_finished = self.is_leaving = self.is_advancing = False
        self.restart: Callable[[], None] | None = None  # calls the loop again
        self.awaited: dict[str, Any] | None = None  # the state that it is called again for
        self._sites: dict[object, str] = {}  # named, so that they are known again after a resume
        self._stranger = "", False

    def register(
        self,
        position: Position,
        own: Mapping[str, Stateful],
        random: Stateful,
        show: Callable[[], None],
    ) -> None:
        self._show = show
        model = self.weights.model
        self.pieces = {
            "position": position,
            "weights": self.weights,
            "attributes": Attributes(model, None, *self.weights.optimizers),
            "freezer": Freezer(model),
            "stepper": self.gradients,
            "rates": self._rates,
            **own,
            **self.driver.pieces,
            "variables": self.variables,
            "random": random,
        }

    def check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self._rates[0].optimizer.param_groups))

    def state_dict(self) -> dict[str, Any]:
        # Straight after a step they are spent. Later, a window may have been left open.
        self.gradients.are_pending = self.point in ("head", "outer")
        return super().state_dict() | {"place": self._place()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "weights" in state:
            self._lazy.unmake_all_but(state["weights"]["model"])
        super().load_state_dict(state)
        self._show()
        self.awaited = state if self.has_ended else None
        if self.point and state["place"]["point"]:
            self.point = state["place"]["point"]

    def resume(self, state: dict[str, Any]) -> None:
        """In another process, whose code may have been edited, and its loops lengthened."""
        if frames := self.variables.frames():
            self._sites[frames.site()] = state["place"]["site"]
        self.load_state_dict(state | {"variables": self.variables.lengthened(state["variables"])})

    def roll_back(self, state: dict[str, Any]) -> None:
        log: Any = self.pieces["logged"]
        log.flush(whole=True)  # what is logged so far is of the present weights
        self.weights.load_state_dict(state["weights"], keep=_SCHEDULED)
        for key in _ROLLED_BACK:
            self.pieces[key].load_state_dict(state[key])
        self.variables.roll_back(state["variables"])

    # Places.

    def place(self) -> dict[str, Any] | None:
        is_between = self.point == "outer" or (self.has_ended and self.restart is not None)
        return None if self.is_iterated and is_between else self._place()

    def _place(self) -> dict[str, Any]:
        frames, site = self.variables.frames(), None
        if frames and self.is_iterated and self.point not in (None, "log"):
            site = self._sites.setdefault(frames.site(), uuid.uuid4().hex)
            self._stranger = self._stranger if self.point == "outer" else frames.stranger()
        own = {"point": self.point, "laps": self.driver.laps()}
        return own | {
            "site": site,
            "is_iterated": self.is_iterated,
            "has_finished": self.has_finished,
        }

    def obstacle(self, place: Any = None) -> str:
        name, moves = self._stranger
        if self.is_leaving:
            return ""
        if not self.is_iterated:
            return refusals.OWN_DATA
        if self.has_ended and self.restart and not name:
            return refusals.OWN_DATA if place and not place["site"] else ""
        if self.has_ended or (self.point == "outer" and not self.driver.has_more()):
            return refusals.ENDED
        if moves:
            return refusals.stranger(name)
        if place is None or self.driver.obstacle():
            return self.driver.obstacle()
        if place["site"] != (here := self._place())["site"]:
            return refusals.ELSEWHERE
        return refusals.stranger(name) if name and place["laps"][0] != here["laps"][0] else ""

    def doubt(self) -> str:
        name = self.is_iterated and self.variables.iterator
        return refusals.drawn_from(name) if name else ""

    def is_last_chance(self) -> bool:
        return self.is_leaving or (self.point != "outer" and not self.driver.has_more())

    def pauses_between_epochs(self) -> bool:
        return self.is_advancing and self.point == "tail"
