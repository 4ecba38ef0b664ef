"""Recording steps where the loop has shown none, from a framework's function for a batch's loss."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...loop.loop import Loop
from ...loop.state import LoopState
from ...torchutil import compat
from ...torchutil.hooks import users_forward_hooks
from .fresh_steps import can_read_apart, copy_of_loader
from .lab import Lab, backward_into
from .replay import RecordedStep
from .tracing import LoopTraits, StepTracer

_STEPS = 2  # enough to tell a constant from a part of the batch


def dry_steps(
    loop: Loop, state: LoopState, optimizer: Any, loss_of: Callable[[Any], Tensor], data: Any
) -> list[RecordedStep]:
    """They leave no trace. There are none if it takes a real step to see what a hook does."""
    if not can_read_apart(data) or any(map(users_forward_hooks, loop.model.modules())):
        return []
    parameters, count = list(state.weights.parameters().values()), loop.batches_a_step
    with Lab(state, loop.randomness, (), ()).training(), torch.compiler.set_stance("force_eager"):
        twin, traits = compat.without_hooks(optimizer), LoopTraits(starts_outside=True)
        batches = cycle(list(islice(copy_of_loader(data), _STEPS * count)))
        with closing(StepTracer(loop.model, [twin], traits, count=_STEPS, room=math.inf)) as tracer:
            for _ in range(_STEPS):
                for each in parameters:
                    each.grad = None
                for batch in islice(batches, count):
                    tracer.saw_batch(batch)
                    backward_into(parameters, loss_of(batch) / count)
                twin.step()
    return [replace(each, optimizer=optimizer) for each in tracer.steps]
