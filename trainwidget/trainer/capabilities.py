"""What Trainer's loop offers to the features."""

from ..core.commands import Command
from ..data.sources import Samples
from ..features.capabilities import LoopCapabilities
from ..features.checkpoints.cadence import Cadence
from ..features.checkpoints.checkpointer import Checkpointer
from ..features.config import Origin
from ..features.knobs.bindings import BatchSize, bindings_of
from ..loop.loop import Loop
from .resuming import TrainerJob
from .schedule.phase import described_phase
from .state import TrainState
from .trials import TrainerTrials


def capabilities_of(loop: Loop, state: TrainState) -> LoopCapabilities:
    fit, optimizer = state.fit, state.config.optimizer

    def counts() -> list[int]:
        return [e.source.count for e in state.plan.entries if isinstance(e.source, Samples)]

    def batch_size() -> BatchSize:
        return BatchSize(state.batching, counts(), state.resizing_batches)

    data = [fit.train, *(entry.phase.data for entry in state.plan.entries)]
    knobs = bindings_of(
        fit.knobs,
        loop.model,
        optimizer,
        state.further_rates,
        data,
        batch_size if counts() else None,
    )
    job, cadence = TrainerJob(state, loop.ranks), Cadence(loop, fit.checkpoint_every)
    return LoopCapabilities(
        knobs=knobs,
        checkpointer=Checkpointer(loop, state, job, cadence),
        check_replayed=_check_replayed,
        origin=Origin(optimizer, fit.batch_size if counts() else fit.train, fit.seed),
        rates=[state.rates, *state.further_rates],
        subject=state,
        state=state,
        trials=TrainerTrials(state),
        left_out=state.left_out,
        guards_updates=True,
        has_waiter=True,
    )


def _check_replayed(step: int, command: Command) -> None:
    if command.kind == "add_phase" and command.attachment is None:
        described_phase(command.args["phase"])
