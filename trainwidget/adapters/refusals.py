"""Why a watched loop cannot do what was asked."""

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
OWN_DATA = (
    "This loop's place in the data is its own, so it cannot return to a step. undo() rolls the "
    "weights back. For exact rewinds, loop over run.steps(n) or run.batches(loader)."
)
ENDED = "The loop has ended, so it cannot return to a step. undo() rolls the weights back."
ELSEWHERE = "That step was taken by another loop of the code, which has ended."
GENERATOR = "The data is a generator, which cannot be read twice. Give run.batches a DataLoader."
BY_STEPS = (
    "A loop on run.steps picks its own samples, so the run does not know their positions. Loop "
    "over run.batches(loader), with a DataLoader of a dataset that can be indexed."
)
SEVERAL_LOADERS = (
    "The trainer has several training loaders, so a position names no one sample. Join their "
    "datasets in one loader."
)
OTHER_LOOP = (
    "The run cannot resume, since its loops are not nested as they were when the "
    'checkpoint was written. Run that code, or pass if_exists="new".'
)

NEEDS_MODEL = "needs the model. Pass it: tw.watch(optimizer, model=model)."
_GOING_BACK = (
    "undo",
    "rewind",
    "rescue",
    "roll_back",
    "switch",
    "try_out",
    "find_lr",
    "drop_batch",
)
_PLAN = "cannot lengthen a watched loop, since its length is in its own code. Run it again."
_WHY = {
    **dict.fromkeys((*_GOING_BACK, "suspects", "drop_samples"), NEEDS_MODEL),
    **dict.fromkeys(("add_epochs", "add_steps", "add_phase"), _PLAN),
    "next_phase": "needs a loop that goes through run.phases(...), and this one does not.",
    "skip_batch": "cannot leave a batch out of a watched loop. Use drop_batch.",
}


def unsupported(kind: str) -> str:
    return f"{kind} {_WHY.get(kind, 'does not work with a watched loop.')}"


def stranger(kind: str) -> str:
    return (
        f"One of the loops goes through a {kind}, which cannot be set back. Loop over a range, a "
        "list or the run's iterators, also in enumerate, zip or tqdm, and leave it with break."
    )


def drawn_from(name: str) -> str:
    return (
        f"The loop draws from the iterator `{name}`, whose place cannot be restored. Loop over "
        "run.batches(loader), or choose each batch by its step or from the global generators."
    )


def outside(what: str) -> str:
    return (
        f"{what} belongs inside the watched loop, on its thread. To report on a later loop, put "
        "that in a tw.watch of its own."
    )
