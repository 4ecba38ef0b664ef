"""The loop on one of several ranks: the same loop, with pieces that speak to the others."""

from dataclasses import replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ...core.commands import Command
from ...core.host import Host
from ...data.sources import Batching, Source
from ...loop.loop import Action
from ...loop.ranks.control import SharedControl
from ...loop.ranks.peers import Peers
from ...torchutil.devices import is_one_of_several
from ...trainer.callback import Callback
from ...trainer.fit_config import FitConfig
from ...trainer.hooks import Hooks
from ...trainer.loop import TrainerLoop
from ...trainer.metrics.readings import Reading
from ...trainer.schedule.phase import described_phase
from ...trainer.state import TrainState
from ...trainer.trainer_config import TrainerConfig
from .measuring import ShardMeter, ShardObjective
from .shards import shard_of
from .stepping import SharedStepper


def loop_for(
    config: TrainerConfig, fit: FitConfig, callbacks: list[Callback], host: Host
) -> TrainerLoop:
    if is_one_of_several():
        return SharedLoop(SharedState(config, fit), callbacks, host)
    return TrainerLoop(TrainState(config, fit), callbacks, host)


class SharedState(TrainState):
    stepper: SharedStepper
    control: SharedControl

    def __init__(self, config: TrainerConfig, fit: FitConfig) -> None:
        _check(config)
        self.peers = Peers(config.home)
        self.rank = self.peers.rank
        seed = None if fit.seed is None else fit.seed + self.peers.rank
        super().__init__(config, replace(fit, seed=seed))

    @property
    def is_exact(self) -> bool:
        """False on more than two ranks, where a sum depends on how DDP has bucketed it."""
        return super().is_exact and self.peers.size <= 2

    def _source(self, name: str, data: Any, batching: Batching) -> Source:
        shard = shard_of(super()._source(name, data, batching), self.peers)
        shard.given = data
        return shard

    def setup(self) -> None:
        super().setup()
        config, peers = self.config, self.peers
        self.objective = ShardObjective(config.model, config.loss, config.home, config.precision)
        self.stepper = SharedStepper(config, self.objective, self.weights, peers, self.control)
        self.step_metrics.meter = self.new_meter().connect(peers, sums_are_shared=True)
        self.step_metrics.on_cpu = True  # the exchange has fetched the readings
        self.valid_meter = self.new_meter().connect(peers, sums_are_shared=False)
        peers.copy_from_first([*self.weights.parameters().values(), *config.model.buffers()])

    def new_meter(self) -> ShardMeter:
        meter = ShardMeter(self.config.metrics, self.objective.facts, self.config.home)
        meter.units = self.config.schema.target_units
        return meter.connect(None, sums_are_shared=False)

    def take_seed(self) -> None:
        super().take_seed()
        self.batching.seed = self.peers.agree(self.batching.seed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(self.own_part(state))


class SharedLoop(TrainerLoop):
    control: SharedControl
    peers: Peers
    state: SharedState

    def __init__(self, state: SharedState, callbacks: list[Callback], host: Host) -> None:
        super().__init__(state, callbacks, host, state.peers)
        state.control = self.control
        self.validator.before = lambda: self.peers.copy_from_first(self.model.buffers())

    def _new_hooks(self, callbacks: list[Callback]) -> Hooks:
        return _SharedHooks(self, callbacks)

    def cleanups(self) -> list[Action]:
        return [*super().cleanups(), self._unwrap]

    def _unwrap(self) -> None:
        self.state.stepper.unwrap()
        if self.control.ending != "failed":
            self.peers.copy_from_first(self.model.buffers())

    def as_data(self, command: Command) -> Command:
        if command.attachment is None:
            return command
        return phase_as_data(command, self.state.plan.fit(command.attachment, after=()).described)


def phase_as_data(command: Command, described: dict[str, Any]) -> Command:
    if code := described.get("code"):
        raise ValueError(
            f'Phase "{described["name"]}" has {" and ".join(code)}, which cannot travel to another '
            "process while it runs. List the phase in phases= when the run starts."
        )
    described_phase(described)
    return replace(command, args={"phase": described}, attachment=None)


def _check(config: TrainerConfig) -> None:
    if isinstance(config.model, DistributedDataParallel):
        raise TypeError("model is wrapped in DDP already. Give model.module: the trainer wraps it.")
    loss: Any = getattr(config.loss, "parameters", list)()
    known = {id(each) for each in [*config.model.parameters(), *loss]}
    if any(id(p) not in known for group in config.optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimizer holds a parameter that is in neither the model nor the loss, and it would "
            "drift apart between the ranks. Make it an attribute of the model."
        )


class _SharedHooks(Hooks):
    """After a hook that any rank listens to, all ranks take the commands that rank 0's sent."""

    def __init__(self, loop: SharedLoop, callbacks: list[Callback]) -> None:
        super().__init__(loop, loop.state, callbacks)
        self._control = loop.control
        own = [hook for hook in vars(Callback) if hook.startswith("on_") and self._listeners(hook)]
        self._shared = {"on_phase_begin"}.union(*loop.peers.gather(own))
        self.listening = self._shared - {"on_phase_begin"} or callbacks

    def call(self, hook: str, readings: list[Reading] | None = None) -> None:
        super().call(hook, readings)
        if hook in self._shared:
            self._control.share_callbacks()
            self._control.serve_callbacks()
