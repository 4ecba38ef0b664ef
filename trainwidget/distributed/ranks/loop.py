"""The loop on one of several ranks: the same loop, with pieces that speak to the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.nn.parallel import DistributedDataParallel

from ...core.commands import Command
from ...core.control.ending import text_of
from ...core.host import Host
from ...core.run import Run
from ...data.sources import Batching, Source
from ...features.capabilities import LoopCapabilities
from ...loop.plugin import Plugin
from ...torchutil.devices import is_one_of_several
from ...trainer.callback import Callback
from ...trainer.fit_config import FitConfig
from ...trainer.hooks import Hooks
from ...trainer.loop import TrainerLoop
from ...trainer.metrics.readings import Reading
from ...trainer.metrics.steps import OnLoss
from ...trainer.schedule.phase import described_phase
from ...trainer.state import TrainState
from ...trainer.trainer_config import TrainerConfig
from .control import SharedControl
from .measuring import ShardMeter, ShardObjective
from .peers import Peers
from .shards import shard_of
from .stepping import SharedStepper

T = TypeVar("T")
_MOST_STEPS_UNASKED = 200  # the run may slow down


class RankLostError(RuntimeError):
    """Another rank has failed or died."""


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
        seed = None if fit.seed is None else fit.seed + self.peers.rank
        super().__init__(config, replace(fit, seed=seed))

    @property
    def is_exact(self) -> bool:
        """A sum over more than two ranks depends on how DDP has bucketed the gradients."""
        return super().is_exact and self.peers.size <= 2

    def _source(self, name: str, data: Any, batching: Batching) -> Source:
        shard = shard_of(super()._source(name, data, batching), self.peers)
        shard.given = data
        return shard

    def mount(self, on_loss: OnLoss) -> None:
        super().mount(on_loss)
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
        own = state["ranks"][self.peers.rank] if "ranks" in state else {}
        super().load_state_dict(state | own)


class SharedLoop(TrainerLoop):
    control: SharedControl
    state: SharedState

    def __init__(self, state: SharedState, callbacks: list[Callback], host: Host) -> None:
        self.peers, self.rank, self.ranks = state.peers, state.peers.rank, state.peers.size
        attended, paused = self.agree(host.attended), state.fit.paused
        super().__init__(state, callbacks, _Follower(host, attended) if self.rank else host)
        self.control = SharedControl(self.record, self, self.peers, self._as_data, paused=paused)
        state.control = self.control
        self._too_early: dict[object, range] = {}
        self.validator.before = lambda: self.peers.copy_from_first(self.model.buffers())

    def _new_hooks(self, callbacks: list[Callback]) -> Hooks:
        return _SharedHooks(self, callbacks)

    def capabilities(self) -> LoopCapabilities:
        return replace(own := super().capabilities(), plugins=[*own.plugins, _Parting(self)])

    def _as_data(self, command: Command) -> Command:
        if command.attachment is None:
            return command
        return phase_as_data(command, self.state.plan.fit(command.attachment, after=()).described)

    def agree(self, value: T) -> T:
        return self.peers.agree(value) if self.peers.connected else value

    def has_passed(self, asker: object, seconds: float) -> bool:
        """Asking costs a third of a small step, so rank 0 also says when to ask again."""
        if (step := self.position.step) in self._too_early.get(asker, ()):
            return False
        left = seconds - self.timing.clock.now()
        has_passed, steps = self.agree((left <= 0, int(left * self.record.speed / 2)))
        self._too_early[asker] = range(step, step + min(steps, _MOST_STEPS_UNASKED))
        return has_passed

    def gather(self, value: T) -> list[T]:
        return self.peers.gather(value)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, RuntimeError) and any(w in text_of(error) for w in ("gloo", "NCCL")):
            lost = RankLostError(
                f"Rank {self.rank} has lost another rank, whose own error says why. With a folder, "
                'start the run again with if_exists="resume".'
            )
            lost.__cause__, error = error, lost
        super().fail(error)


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


class _Parting(Plugin):
    def __init__(self, loop: SharedLoop) -> None:
        self._loop = loop

    def teardown(self) -> None:
        loop, orderly = self._loop, self._loop.control.ending != "failed"
        try:
            loop.state.stepper.unwrap()
            if orderly:
                loop.peers.copy_from_first(loop.model.buffers())
        finally:
            loop.peers.disconnect(orderly=orderly)


class _SharedHooks(Hooks):
    """After a hook that any rank listens to, all ranks take the commands that rank 0's sent."""

    def __init__(self, loop: SharedLoop, callbacks: list[Callback]) -> None:
        super().__init__(loop, loop.state, callbacks)
        self._shared_loop = loop
        own = [hook for hook in vars(Callback) if hook.startswith("on_") and self._listeners(hook)]
        self._shared = {"on_phase_begin"}.union(*loop.peers.gather(own))
        self.listening = self._shared - {"on_phase_begin"} or callbacks

    def call(self, hook: str, metrics: Mapping[str, float] | None = None) -> None:
        super().call(hook, metrics)
        self._share(hook)

    def after_batch(self, readings: list[Reading]) -> None:
        if self._listeners("on_batch_end"):
            super().after_batch(readings)
        else:
            self._share("on_batch_end")

    def after_step(self, readings: list[Reading]) -> None:
        if self._listeners("on_step_end"):
            super().after_step(readings)
        else:
            self._share("on_step_end")

    def _share(self, hook: str) -> None:
        if hook in self._shared:
            self._shared_loop.control.share_callbacks()
            self._shared_loop.control.serve_callbacks()


class _Follower(Host):
    """A rank other than 0 shows nothing, and waits for as long as rank 0 does."""

    def __init__(self, host: Host, attended: bool) -> None:
        self._host, self.attended = host, attended

    def has_controls(self, *, if_shown: bool = False) -> bool:
        return True

    def plot(self, runs: Sequence[Run], **options: Any) -> Any:
        return self._host.plot(runs, **options)
