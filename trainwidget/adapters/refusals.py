"""Why a watched loop cannot do what a Trainer can."""

STUCK = (
    "The run is paused and no control can reach it, so the loop would never go on. Pause only "
    "where the dashboard shows, or run the loop in the background with tw.watch(...).start(loop)."
)
NO_STEP = (
    "The loop ended without one step of the watched optimizer, so nothing was charted. "
    "Watch the optimizer that the loop steps."
)
NO_EPOCHS = "The loop does not tell of its epochs. Step by batch, or loop over run.epochs(n)."
NO_MODEL = "The run was not told of its model. Give it with tw.watch(optimizer, model=model)."
NO_LOSS = (
    "A watched loop keeps its loss to itself, so the run cannot evaluate. "
    "Call your own evaluation inside `with run.hold():`."
)

NEEDS_MODEL = "needs the model. Pass it: tw.watch(optimizer, model=model)."
_PLAN = "cannot lengthen a watched loop, since its length is in its own code. Run it again."
_WHY = {
    **dict.fromkeys(("undo", "rewind", "rescue", "roll_back", "switch", "try_out"), NEEDS_MODEL),
    "add_epochs": _PLAN,
    "add_steps": _PLAN,
    "add_phase": _PLAN,
    "next_phase": "needs a loop that goes through run.phases(...), and this one does not.",
    "find_lr": "has to take steps of its own, which a watched loop does not allow. Use tw.Trainer.",
    "reset_memory_counters": "has nothing to reset: only tw.Trainer samples the memory.",
    "drop_batch": "needs a model, and a loop that goes through run.batches(...).",
    "skip_batch": "cannot leave a batch out of a watched loop. Use tw.Trainer.",
}


def unsupported(kind: str) -> str:
    return f"{kind} {_WHY.get(kind, 'does not work with a watched loop.')}"


def outside(what: str) -> str:
    return (
        f"{what} belongs inside the watched loop, on its thread. To report on a later loop, put "
        "that in a tw.watch of its own."
    )
