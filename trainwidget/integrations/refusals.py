"""Why a watched loop cannot do what was asked."""

import json
from collections.abc import Sequence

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
ENDED = (
    "The loop has ended, so it cannot return to a step. undo() rolls the weights back. For exact "
    "rewinds after the end, run the loop with tw.watch(...).start(loop)."
)
ELSEWHERE = (
    "That step was taken by another loop of the code, which has ended. To go back across stages, "
    "put one loop under run.phases(names)."
)
GENERATOR = "The data is a generator, which cannot be read twice. Give run.batches a DataLoader."
BY_STEPS = (
    "A loop on run.steps picks its own samples, so the run does not know their positions. Loop "
    "over run.batches(loader), with a DataLoader of a dataset that can be indexed."
)
SEVERAL_LOADERS = (
    "The trainer has several training loaders, so a position names no one sample. Join their "
    "datasets in one loader."
)
FOREIGN_LOOP = (
    "A `for` of your own lies around the run's iterator, and cannot be set back to an earlier lap. "
    "Loop over run.epochs(n) in place of range(n), or over run.phases(names)."
)
BY_NEXT = (
    "A `for` of your own calls next() on the run's iterator, and cannot be set back with it. Loop "
    "over run.epochs() and run.batches(loader), and leave them with break."
)
ENUMERATE = "The index of enumerate() does not go back. Loop over run.enumerate(loader)."
COMPREHENSION = (
    "What a comprehension has collected does not go back. Write it as a `for` loop, and list what "
    "that fills in state=."
)
NO_ITERATOR_ON_RANKS = (
    "On several ranks the loop must go through run.batches(loader) or run.steps(n), which is where "
    "all ranks take a command at the same step."
)
OTHER_LOOP = (
    "The run cannot resume, since its loops are not nested as they were when the "
    'checkpoint was written. Run that code, or pass if_exists="new".'
)

NEEDS_MODEL = "needs the model. Pass it: tw.watch(optimizer, model=model)."
NEEDING_TRAINER = ("add_epochs", "add_steps", "add_phase", "skip_batch")
_PLAN = "cannot lengthen a watched loop, since its length is in its own code. Run it again."
_WHY = {
    **dict.fromkeys(NEEDING_TRAINER, _PLAN),
    "next_phase": "needs a loop that goes through run.phases(...), and this one does not.",
    "skip_batch": "cannot leave a batch out of a watched loop. Use drop_batch.",
}


def unsupported(kind: str) -> str:
    """With a model, a watched loop has every command that is not named above."""
    return f"{kind} {_WHY.get(kind, NEEDS_MODEL)}"


def wrapped(kind: str) -> str:
    return (
        f"The run's iterator goes through {kind}, which cannot be set back. Loop over it directly, "
        "or over run.enumerate(loader), and leave it with break."
    )


def sharded(library: str) -> str:
    return (
        f"{library} is not supported: it spreads the weights over the ranks, so no rank could take "
        "a snapshot. Use DistributedDataParallel, or train this model without trainwidget."
    )


def no_resume(obstacle: str) -> str:
    return f"The run cannot resume this loop, and its folder is as it was. {obstacle}"


def rebound(names: Sequence[str]) -> str:
    return (
        f"The loop has ended, and its function would now read another {_listed(names)}. Bind the "
        "earlier one again, or start a new run."
    )


def untracked(names: Sequence[str], listed: Sequence[str]) -> str:
    """``listed`` is what ``state=`` has already."""
    line = json.dumps([*(x for x in listed if "[" not in x), *names], ensure_ascii=False)
    return f"The loop changes {_listed(names)}, which can go back only with state={line}."


def drawn_from(name: str) -> str:
    return (
        f"The loop draws from the iterator `{name}`, whose place cannot be restored. Loop over "
        "run.batches(loader), or choose each batch by its step or from the global generators."
    )


def on_stack(name: str) -> str:
    return (
        f"`{name}` is read before the call that trains, so it does not go back. Assign that "
        "call's result to a variable, and add it on a line of its own."
    )


def unreadable(name: str, kind: str) -> str:
    return (
        f"`{name}` holds a {kind}, whose state cannot be read. Wrap it in an object with "
        "state_dict and load_state_dict."
    )


def unsaved(name: str, error: Exception) -> str:
    return f"`{name}` does not go back, since its state_dict has raised {error!r}."


def no_file_for(name: str, kind: str) -> str:
    return f"A checkpoint cannot hold `{name}`, which is in state=. {unreadable(name, kind)}"


def not_in_file(name: str) -> str:
    return (
        f"A file could not hold all of `{name}`. Make such objects before the loop, or keep only "
        "their state_dict(): numbers, text, arrays and containers can always be held."
    )


def assigned_elsewhere(name: str) -> str:
    return f"Other code has assigned `{name}` since. To take it back anyway, name it in state=."


def unknown_name(name: str) -> str:
    return (
        f"state= names {name!r}, but the loop has no such variable. Give a name from "
        "run.untracked, or the object itself."
    )


def saves_files(call: str) -> str:
    return (
        f"The loop calls {call}, so a discarded trial could overwrite your files. Put that call "
        "under `if not run.in_trial:`."
    )


def _listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def outside(what: str) -> str:
    return (
        f"{what} belongs inside the watched loop, on its thread. To report on a later loop, put "
        "that in a tw.watch of its own."
    )
