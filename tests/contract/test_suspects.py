"""Ranking and dropping samples, in every loop whose training set can be indexed."""

import json
from collections import Counter

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.contract.loops import LOOPS, STEPS, Steps, has
from tests.contract.test_every_loop import finish, killed, paused, unwatched

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
indexed = pytest.mark.parametrize("kind", [each for each in LOOPS if each is not Steps])
DROPPED = [3, 17, 40, 41, 90]


def trained_rows(loop):
    """The positions in each batch that the model trains on."""
    seen = []

    def note(module, inputs):
        if module.training:
            # By their direction, since one of the loops scales its inputs.
            rows, every = (nn.functional.normalize(x.cpu().float()) for x in (inputs[0], loop.x))
            seen.append((rows @ every.T).argmax(1).tolist())

    loop.model.layers.register_forward_pre_hook(note)
    return seen


@indexed
def test_wrong_labels_come_first_with_the_models_answer(kind):
    loop = kind()
    true = loop.y[DROPPED].tolist()
    loop.x += 4 * torch.eye(8).to(loop.x)[loop.y]  # now the classes do not overlap
    loop.y[DROPPED] = (loop.y[DROPPED] + 1) % 3
    for row in DROPPED if hasattr(loop, "data") else ():
        loop.data[row]["labels"] = int(loop.y[row])
    table = loop.start(replay=[tw.at(0).set_lr(0.04)]).wait().suspects()
    assert list(table.columns) == ["score", "label", "predicted"]
    assert sorted(table.index) == list(range(len(getattr(loop, "data", loop.x))))
    assert table.score.is_monotonic_decreasing and sorted(table.index[:5]) == DROPPED
    assert table.label[DROPPED].tolist() == loop.y[DROPPED].tolist()
    assert table.predicted[DROPPED].tolist() == true


@indexed
def test_asking_leaves_no_trace(kind):
    expected, (loop, run) = unwatched(kind), paused(kind)
    for steps in (6, 9):
        run.advance(steps)
        with run.hold():
            held = run.suspects()
        assert held.equals(run.suspects())
    assert has(loop, unwatched(kind)[15]) and finish(run) and has(loop, expected[-1])


@indexed
@pytest.mark.parametrize("step", [0, 8])
def test_dropped_samples_are_never_seen_again_and_the_others_as_often_as_before(kind, step):
    seen = trained_rows(loop := kind())
    run = loop.start(paused=True)
    step and run.advance(step)
    before = len(seen)
    run.drop_samples(DROPPED)
    assert finish(run).progress.step == STEPS
    assert not set(DROPPED) & {row for batch in seen[before:] for row in batch}
    counts = Counter(row for batch in seen for row in batch if row not in DROPPED)
    assert set(counts.values()) == {4} and len(counts) == len(run.suspects())


@indexed
def test_a_drop_is_undone_rewound_through_and_replayed(kind):
    plain, (loop, run) = unwatched(kind), paused(kind)
    run.advance(5), run.drop_samples([1, 2]), run.advance(3), run.undo(), run.advance(3)
    assert has(loop, plain[8])
    run.rewind(5), run.drop_samples(DROPPED), run.advance(3)
    then = [each.clone() for each in loop.model.parameters()]
    run.advance(9)
    assert not has(loop, plain[17])  # by now a whole epoch has gone without them
    run.rewind(8)
    assert has(loop, then)
    assert run.as_code() == f"replay=[\n    tw.at(5).drop_samples({DROPPED}),\n]"
    events = json.loads(json.dumps(finish(run).events))
    (again := kind()).start(replay=events).wait()
    assert has(again, loop.model.parameters())


@indexed
@pytest.mark.slow
def test_a_finished_run_goes_back_to_train_without_them(kind):
    run = (loop := kind()).start().wait()
    worst = run.suspects().index[:5]
    run.rewind(0), run.drop_samples(worst), finish(run)
    (again := kind()).start(replay=[tw.at(0).drop_samples(worst)]).wait()
    assert has(again, loop.model.parameters()) and not has(again, unwatched(kind)[-1])


@indexed
@pytest.mark.slow
def test_a_drop_outlives_a_kill(kind, tmp_path):
    plain, (_, run) = unwatched(kind), paused(kind, folder=tmp_path / "run")
    run.advance(5), run.drop_samples(DROPPED), run.advance(3)
    events, folder = run.events, killed(run, tmp_path / "killed")
    (resumed := kind()).start(folder=folder, if_exists="resume").wait()
    (replayed := kind()).start(replay=events).wait()
    assert has(resumed, replayed.model.parameters()) and not has(resumed, plain[-1])


def test_a_loop_on_steps_is_refused_with_the_cure():
    _, run = paused(Steps)
    for _ in range(2):
        for ask in (run.suspects, lambda: run.drop_samples([0])):
            with pytest.raises(tw.CommandError, match=r"picks its own samples.*run\.batches"):
                ask()
        run.advance(3)
