"""One optimizer step under DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...data.passes import Pass
from ...forward.objective import Loaded, Objective, Outcome
from ...loop.ranks.control import SharedControl
from ...loop.ranks.peers import Peers
from ...torchutil import compat
from ...torchutil.graphs import count_nodes
from ...torchutil.weights import Weights
from ...trainer.step.stepper import Step, Stepper, Window
from ...trainer.trainer_config import TrainerConfig
from .measuring import Tally

# Looking for unused parameters costs a walk and a collective. It ends if these steps find none.
_PROBING_STEPS = 20


class _Learner(nn.Module):
    """What DDP wraps. The user's forward goes on seeing the user's own model."""

    def __init__(self, config: TrainerConfig) -> None:
        super().__init__()
        self.model = config.model
        if isinstance(config.loss, nn.Module) and list(config.loss.parameters()):
            self.loss = config.loss
        # The step's tally poses as this parameter's gradient, and rides in DDP's own collective.
        # One of its own adds over half to a small step: benchmarks/ranks.py.
        # On a GPU it goes apart, since making it before the backward pass would stall the device.
        on_cpu = config.home.type == "cpu"
        self.carrier = (
            nn.Parameter(torch.zeros(Tally.WIDTH, dtype=torch.float32)) if on_cpu else None
        )

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class _SharedWindow(Window):
    """Weighs each batch against a count that all ranks know, so that uneven ones mix rightly."""

    def __init__(self, size: int, ranks: int, usual: Callable[[float], float]) -> None:
        super().__init__(size)
        self._ranks, self._usual, self.counted, self._scale = ranks, usual, 0.0, 0.0

    def share(self, outcome: Outcome) -> Tensor:
        if outcome.summed:  # DDP takes the mean over the ranks
            return outcome.loss * (0 if outcome.filler else self._ranks)
        count = float(outcome.count)
        usual = self._usual(count)
        self.counted, self._scale = self.counted + count, usual * self.size * self._ranks
        if count != usual:
            return outcome.loss * (count / usual / self.size)
        return outcome.loss if self.size == 1 else outcome.loss / self.size

    def correction(self) -> float:
        """The factor for the gradients, once ``counted`` is that of all ranks."""
        return self._scale / self.counted if self.counted else 1.0


class SharedStepper(Stepper):
    """The stepper under DDP. The ranks also exchange their readings in each step."""

    def __init__(
        self,
        config: TrainerConfig,
        objective: Objective,
        weights: Weights,
        peers: Peers,
        control: SharedControl,
    ) -> None:
        super().__init__(config, objective, weights)
        self._peers, self._control = peers, control
        self._learner = _Learner(config)
        self._parameters = [p for p in self._learner.parameters() if p is not self._learner.carrier]
        self._wrapper: DistributedDataParallel | None = None
        self._trainable: list[bool] = []
        self._probes_left: int | None = None  # None once a parameter was found unused
        self._used: set[int] = set()
        self._left_one_out = False
        self._usual_count = 0.0

    def unwrap(self) -> None:
        if self._wrapper is not None:
            compat.remove_hooks(self._wrapper)
        self._wrapper = None

    def _wrapped(self) -> DistributedDataParallel:
        """The DDP wrapper. It is built anew when other weights train, or it would ignore them."""
        trainable = [each.requires_grad for each in self._parameters]
        if trainable != self._trainable:
            self._trainable, self._probes_left = trainable, _PROBING_STEPS
            self.unwrap()
        if self._wrapper is None:
            self._wrapper = DistributedDataParallel(self._learner, process_group=self._peers.group)
        return self._wrapper

    def _new_window(self, data: Pass) -> Window:
        return _SharedWindow(super()._new_window(data).size, self._peers.size, self._usual)

    def _usual(self, count: float) -> float:
        self._usual_count = self._usual_count or self._peers.agree(count) or 1.0
        return self._usual_count

    def _forward(self, batch: Any, loaded: Loaded, *, may_be_last: bool) -> Outcome:
        outcomes: list[Outcome] = []

        def work() -> Tensor:
            outcomes.append(
                self._objective(self._config.model, batch, self._config.forward, loaded)
            )
            loss = outcomes[0].loss
            return loss if self._probes_left == 0 else self._reaching_all(loss)

        wrapper = self._wrapped()
        wrapper.require_backward_grad_sync = may_be_last
        loss = wrapper(work)
        outcomes[0].loss = loss
        return outcomes[0]

    def _tally_of(self, step: Step, window: Window) -> Tally:
        assert isinstance(window, _SharedWindow)
        return Tally(step.readings, window.counted, self._control.has_own_mail())

    def _backward(self, loss: Tensor, step: Step, window: Window) -> None:
        if (carrier := self._learner.carrier) is None:
            super()._backward(loss, step, window)
            return
        self._tally, carrier.grad = self._tally_of(step, window), None
        loss = self._scaler.scale(loss) if self._scaler else loss
        numbers = torch.from_numpy(np.array(self._tally.numbers, np.float32))
        torch.autograd.backward([loss, carrier], [torch.ones_like(loss), numbers])

    def _reaching_all(self, loss: Tensor) -> Tensor:
        """The loss plus zero times each unused parameter, since DDP waits for every gradient."""
        nodes: set[Any] = set()
        count_nodes([loss], nodes)
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        unused = [p for p in self._parameters if p.requires_grad and id(p) not in reached]
        self._used |= reached
        self._left_one_out |= bool(unused)
        return sum((each.flatten()[:0].sum() for each in unused), loss)

    def _drop_unused_gradients(self) -> None:
        """Clear the gradients that no rank has used, so that the optimizer leaves them alone."""
        used = [float(id(each) in self._used) for each in self._parameters]
        *users, left_one_out = self._peers.sum([*used, self._left_one_out])
        self._used, self._left_one_out = set(), False
        for parameter, count in zip(self._parameters, users, strict=True):
            if not count:
                parameter.grad = None
        self._probes_left = None if left_one_out or not self._probes_left else self._probes_left - 1

    def _update(self, step: Step, window: Window) -> None:
        assert isinstance(window, _SharedWindow)
        ranks, carrier = self._peers.size, self._learner.carrier
        if carrier is None:
            tally = self._tally_of(step, window)
            totals = self._peers.sum(tally.numbers)
        else:
            assert carrier.grad is not None
            tally, totals = self._tally, (carrier.grad.double() * ranks).tolist()
        step.readings, window.counted, self._control.anyone_has_mail = tally.read(totals, ranks)
        step.last_readings = step.readings
        if self._probes_left != 0:
            self._drop_unused_gradients()
        super()._update(step, window)
        if step.grad_norm is not None:
            step.grad_norm = float(step.grad_norm)

    def _may_ask_later(self) -> bool:
        return False  # the exchange has waited already

    def _running_variances(self) -> float:
        return 0.0  # each rank has its own, and all must decide alike

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "usual_count": self._usual_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._usual_count = state.get("usual_count", 0.0)
