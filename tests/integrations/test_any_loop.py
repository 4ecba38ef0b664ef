"""Loops of many shapes under random commands: each ends exact, or has said why not.

Whichever it is, the user's objects keep their identity, their type and what others wrote to them.
"""

import contextlib
import os
import random
import textwrap
import warnings

import pytest

import trainwidget as tw
from tests.fixtures import copies_are_dead, quiet_and_strict  # noqa: F401
from tests.integrations.cells import can_be_reached, cell, copy_as_killed  # noqa: F401
from tests.support import weights

CASES = int(os.environ.get("TRAINWIDGET_TEST_CASES", 40))
SHARED = """
from collections import deque
results, buffer, sums = {"theirs": 0}, deque(maxlen=5), np.ma.zeros(2)
ema, rng = [each.detach().clone() for each in model.parameters()], np.random.default_rng(0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
OBJECTS = dict(results=results, buffer=buffer, sums=sums, ema=ema, first=ema[0], rng=rng)
"""
# What comes before the step, and what after it. "$" stands for the home of the loop's variables.
HABITS = {
    "counter": ("x = x * (1 + $count / 50)", "$count += 1"),
    "buffer": ("x = x + (buffer[0] if buffer else 0)", "buffer.append(x.mean(0) / 9)"),
    "recurrent": ("x = x + $hidden", "$hidden = 0.5 * $hidden + loss.detach()"),
    "average": ("pass", "for e, p in zip(ema, model.parameters()): e.data.lerp_(p.data, 0.1)"),
    "results": ("pass", "results['own'] = results.get('own', 0) + loss.item()"),
    "sums": ("pass", "sums[0] += loss.item()"),
    "generator": ("x = x + rng.random()", "pass"),
    "schedule": ("pass", "scheduler.step()"),
    "index": ("x = x * (1 + i / 10)", "pass"),
}
EPOCHS = ["run.epochs(4)"] * 5 + ["tqdm(run.epochs(4), disable=True)", "range(4)"]
BATCHES = ["run.enumerate(data)"] * 6 + [
    "enumerate(run.batches(data))",
    "zip(range(6), run.batches(data))",
]
OWN = "$count, $hidden, $waited = 0, torch.zeros(()), 0"
END = "[$count, $hidden.item(), $waited]"
SHAPES = {
    "script": "{own}\nwith watch() as run:\n{epochs}\nresult = {end}",
    "function": (
        "def main():\n    {own}\n    with watch() as run:\n{epochs2}\n    return {end}\n"
        "result = main()"
    ),
    "closure": (
        "def main():\n    {own}\n    def one(run):\n        nonlocal count, hidden\n{batches2}\n"
        "    with watch() as run:\n{calls2}\n    return {end}\nresult = main()"
    ),
    "method": (
        "class Job:\n    def __init__(self):\n        {own}\n    def one(self, run):\n{batches2}\n"
        "    def fit(self):\n        with watch() as run:\n{calls3}\n"
        "        return {end}\nresult = Job().fit()"
    ),
    "folds": "{own}\nwith watch() as run:\n    for fold in range(2):\n{epochs2}\nresult = {end}",
    "try": "{own}\nwith watch() as run:\n    try:\n{epochs2}\n    finally:\n        result = {end}",
}


def a_loop(choose):
    habits = [HABITS[each] for each in choose.sample(sorted(HABITS), choose.randint(1, 4))]
    step = [
        *(x for x, _ in habits),
        "run.log(loss=(loss := step_on(x, y)))",
        *(x for _, x in habits),
    ]
    batches = f"for i, (x, y) in {choose.choice(BATCHES)}:\n" + indented("\n".join(step), 1)
    shape, head = choose.choice(sorted(SHAPES)), f"for epoch in {choose.choice(EPOCHS)}:\n"
    tail = choose.choice(["", "\n    $waited += 1\n    if $waited == 3:\n        break"])
    call = "self.one(run)" if shape == "method" else "one(run)"
    parts = {"batches": batches, "epochs": head + indented(batches, 1) + tail}
    parts["calls"] = head + indented(call, 1) + tail
    nested = {f"{n}{depth}": indented(x, depth) for n, x in parts.items() for depth in (2, 3)}
    code = SHAPES[shape].format(own=OWN, end=END, epochs=indented(parts["epochs"], 1), **nested)
    return SHARED + code.replace("$", "self." if shape == "method" else "")


def indented(code, depth):
    return textwrap.indent(code, "    " * depth)


def outcome(space):
    numbers = {name: each.tolist() for name, each in weights(space["model"]).items()}
    held = [[x.tolist() for x in space[name]] for name in ("ema", "buffer")]
    return numbers, held, space["result"], space["results"].get("own"), space["sums"].tolist()


def steering(choose, space, home, shares):
    def detour(run):
        run.set_lr(choose.choice([1e-4, 3e-2])), run.advance(choose.randint(1, 4)), run.undo()

    def trial(run):
        run.try_out("lr", [1e-4, 1e-3], steps=choose.randint(2, 8))
        if any(each["kind"] == "set_lr" for each in run.events):
            run.undo()

    def branch(run):
        here = run.branch.number
        run.rewind(choose.randint(0, run.progress.step))
        run.switch(next((x for x in run.branches if x.number == here), run.branch).name)

    moves = [detour, trial, branch, lambda run: run.rewind(choose.randint(0, run.progress.step))]

    def steer(run):
        for _ in range(4):
            if (room := 13 - run.progress.step) > 0:
                run.advance(choose.randint(1, min(room, 8)))
            space["results"]["theirs"] += shares
            with contextlib.suppress(tw.CommandError):  # a refusal has changed nothing
                choose.choice(moves if room > 0 else moves[2:])(run)
            if run.state != "paused":
                return
        copy_as_killed(run, home / "one", home / "two")

    return steer


@contextlib.contextmanager
def heard():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield said


@pytest.mark.parametrize("seed", range(CASES))
def test_it_ends_exact_or_has_said_why_not(seed, tmp_path, record_property):
    choose = random.Random(seed)
    code = a_loop(choose)
    expected = outcome(cell(code, tmp_path))
    with heard():
        untracked = cell(code, tmp_path, name="first")["runs"][0].untracked
    listed = untracked if choose.random() < 0.7 else ()
    is_plain = not any(each in code for each in (" in range(", "zip(range", " enumerate("))
    options, space = {"state": listed, "if_exists": "resume"}, {}
    steer = steering(choose, space, tmp_path, shares="results" not in listed)
    with heard() as said:
        cell(
            code,
            tmp_path / "one",
            steer,
            space,
            paused=True,
            folder=tmp_path / "one/run",
            **options,
        )
    reasons = [str(x.message) for x in said if "resume would" not in str(x.message)]
    record_property("steered", "exact" if outcome(space) == expected else "said")
    assert outcome(space) == expected or reasons, code
    has_ended_in_trial = any("ended by itself while trying" in each for each in reasons)
    if is_plain and listed == untracked and not has_ended_in_trial:
        assert outcome(space) == expected and not said, code
    now = space | {"first": space["ema"][0]}
    assert all(now[name] is each for name, each in space["OBJECTS"].items())
    assert (space["buffer"].maxlen, type(space["sums"]).__name__) == (5, "MaskedArray")
    assert space["results"]["theirs"] >= ("results" not in listed)

    if (tmp_path / "two").exists() and outcome(space) == expected:
        try:
            with heard() as said:
                again = cell(code, tmp_path / "two", folder=tmp_path / "two/run", **options)
        except tw.FolderError as refusal:
            assert not is_plain and "run.e" in str(refusal), code
            record_property("resumed", "refused")
        else:
            record_property("resumed", "exact" if outcome(again) == expected else "said")
            assert outcome(again) == expected or (said and not (is_plain and listed)), code
