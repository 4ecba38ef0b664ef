"""What every loop promises, each against itself with nothing of ours in it."""

import contextlib
import json
import random
import shutil
from dataclasses import asdict
from functools import cache

import pytest

import trainwidget as tw
from tests.contract.loops import LOOPS, STEPS, HuggingFace, Lightning, Trainer, has
from tests.contract.settings import SETTING, Compiled
from tests.fixtures import copies_are_dead  # noqa: F401
from tests.support import kinds, wait_until
from trainwidget.core.history import SECONDS
from trainwidget.core.present.axes import scale_of
from trainwidget.core.run import record_of, send

pytestmark = [
    pytest.mark.parametrize("kind", LOOPS),
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory"),
]


@cache
def unwatched(kind, at=None, rate=None):
    return kind().unwatched(at, rate)


def curves(run):
    points = {n: (x.steps.tolist(), x.values.tolist()) for n, x in run.history.items()}
    rows = [row | {"seconds": 0} for row in run.history.epochs]
    return SETTING.comparable([points, rows, run.best and asdict(run.best)])


@cache
def unbroken(kind):
    return curves(kind().start().wait())


def paused(kind, **options):
    return (loop := kind()), loop.start(paused=True, **options)


def finish(run):
    with contextlib.suppress(tw.CommandError):
        run.resume()
    return run.wait()


def test_it_rewinds_to_any_step_and_ends_as_if_it_had_not(kind):
    expected, figures, (loop, run) = unwatched(kind), unbroken(kind), paused(kind)
    for step in (22, 18, 13, 12, 6, 5, 1, 0):
        run.advance(STEPS - 1 - run.progress.step)
        run.rewind(step)
        assert (run.state, run.progress.step) == ("paused", step)
        assert has(loop, expected[step]), step
    assert record_of(run).way_back == "rewind"
    assert curves(finish(run)) == figures and has(loop, expected[-1])


def test_the_time_axis_goes_back_with_the_run_and_keeps_the_times_of_what_stays(kind):
    _, run = paused(kind)
    run.advance(9), run.advance(8)
    first = scale_of(record_of(run), "time")
    run.rewind(13)
    times = run.history[SECONDS]
    assert times.steps[-1] == 13 and times.values[-1] == pytest.approx(first.at(13))
    run.advance(3)
    times = run.history[SECONDS]
    assert times.steps[-1] == 16 and 0 < times.values[-1] < run.times.total
    assert SECONDS not in list(run.history)
    run.stop()


@pytest.mark.parametrize("step", [0, 5, 6, 7])
def test_undo_takes_back_a_rate_and_switch_returns_to_it(kind, step):
    plain, steered, (loop, run) = unwatched(kind), unwatched(kind, step, 1e-4), paused(kind)
    step and run.advance(step)
    run.set_lr(1e-4), run.advance(9), run.undo()
    assert (run.progress.step, has(loop, plain[step])) == (step, True)
    run.advance(13)
    assert has(loop, plain[step + 13])
    run.switch(f"lr 1e-4 at step {step}")
    assert has(loop, steered[step + 9])
    assert finish(run).state == "finished" and has(loop, steered[-1])


@pytest.mark.parametrize("step", [0, 4, 20])
def test_tried_values_see_the_same_batches_and_the_kept_one_is_as_if_typed(kind, step):
    loop, run = paused(kind)
    step and run.advance(step)
    run.set_lr(1e-7)
    losses = SETTING.comparable(list(run.try_out("lr", [1e-7, 3e-3, 1e-7], steps=8)["train/loss"]))
    assert losses[0] == losses[2] != losses[1]
    *_, kept = [each["lr"] for each in finish(run).events if each["kind"] == "set_lr"]
    assert has(loop, unwatched(kind, step, kept)[-1])


@pytest.mark.parametrize("step", [2, 6, 21])
def test_finding_a_rate_leaves_no_trace(kind, step):
    expected, figures, (loop, run) = unwatched(kind), unbroken(kind), paused(kind)
    run.advance(step)
    if isinstance(SETTING, Compiled) and kind not in (Trainer, Lightning, HuggingFace):
        with pytest.raises(tw.CommandError, match=r"compiled model.*try_out"):
            run.find_lr()
    else:
        sweep = run.find_lr()
        assert (sweep.step, run.state, run.progress.step) == (step, "paused", step)
        assert len(sweep.losses) > 60 and min(sweep.losses) < 0.9 * sweep.losses[0]
    assert curves(finish(run)) == figures and has(loop, expected[-1])


def test_an_alarm_pauses_where_that_is_shown_and_stands_until_it_is_answered(kind, attended):
    expected, (loop, run) = unwatched(kind), paused(kind)
    run.advance(11), run.set_lr(1e3), run.resume()
    wait_until(lambda: run.state != "running")
    # In fp16 the loss overflows at once, and Trainer keeps that batch out.
    is_skipped = SETTING.precision == "fp16" and kind is Trainer
    assert (run.state, kinds(run)[-1]) == ("paused", "skip_batch" if is_skipped else "alarm")
    run.undo()
    assert record_of(run).notice is None
    run.switch(run.branches[0].name)
    if is_skipped:  # so the branch ends before the alarm
        run.resume(), wait_until(lambda: run.state != "running")
    notice = record_of(run).notice
    assert notice.level == "alarm"
    send(run, notice.offer).result()
    assert run.wait().state == "finished" and has(loop, expected[-1])


def test_a_rescue_within_an_advance_pauses_where_that_was_to_end(kind):
    _, run = paused(kind, rescue=True, knobs=["dropout"])
    run.advance(12), run.set_lr(1e3), run.set_knob("dropout", 0.1), run.advance(9)
    assert (run.state, run.progress.step, kinds(run).count("rescue")) == ("paused", 21, 1)
    assert run.lr < 0.02


def test_a_bad_sample_is_left_out_and_a_replay_repeats_that(kind, request):
    if SETTING.precision == "fp16" and kind is Lightning:
        reason = "the scaler skips it just before the last step, so it gets an alarm and no rescue"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=RuntimeWarning, strict=True))
    run = (loop := kind(spoilt=40)).start(rescue=True).wait()
    assert all(each.isfinite().all() for each in loop.model.state_dict().values())
    assert "set_lr" not in kinds(run) and run.history["train/loss"].values[-6:].mean() < 1
    (again := kind(spoilt=40)).start(replay=run.events).wait()
    assert has(again, loop.model.parameters())


def test_the_monitor_picks_the_best_weights(kind, tmp_path):
    options = {"monitor": "loss", "monitor_mode": "max", "restore_best": True, "folder": tmp_path}
    expected, run = unwatched(kind), (loop := kind()).start(**options).wait()
    assert (run.best.step, run.best.value) == (6, run.history["valid/loss"].values.max())
    assert has(loop, expected[6])
    saved = tw.load_weights(tmp_path / "best.pt").values()
    assert all(map(lambda a, b: a.cpu().equal(b.cpu()), saved, loop.model.state_dict().values()))


def test_a_leaking_graph_is_named(kind):
    (loop := kind()).model.leaks = []
    with pytest.warns(RuntimeWarning, match=r"held by model\.(net\.)?leaks"):
        loop.start(memory=tw.MemoryWatch(warn_at=40)).wait()


def killed(run, folder):
    """What a kill would leave."""
    with run.hold():
        shutil.copytree(
            record_of(run).folder, folder, ignore=shutil.ignore_patterns("writer.*", "*.partial")
        )
    run.stop()
    return folder


@pytest.mark.parametrize("step", [6, 14])
def test_after_a_kill_it_resumes_with_its_curves_and_its_undo(kind, step, tmp_path):
    plain, steered = unwatched(kind), unwatched(kind, 3, 1e-3)
    whole = curves(kind().start(replay=[tw.at(3).set_lr(1e-3)]).wait())
    _, run = paused(kind, folder=tmp_path / "run")
    run.advance(3), run.set_lr(1e-3), run.advance(step - 3)
    shutil.copytree(killed(run, tmp_path / "one"), tmp_path / "other")

    run = (loop := kind()).start(folder=tmp_path / "one", if_exists="resume").wait()
    assert has(loop, steered[-1]) and curves(run) == whole
    run = (loop := kind()).start(folder=tmp_path / "one", if_exists="resume").wait()
    assert has(loop, steered[-1]) and (run.state, run.progress.step) == ("finished", STEPS)

    loop, run = paused(kind, folder=tmp_path / "other", if_exists="resume")
    assert (run.progress.step, has(loop, steered[step])) == (step, True)
    run.undo()
    assert run.progress.step == 3
    assert finish(run).state == "finished" and has(loop, plain[-1])


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_commands_and_kills_equals_its_replay(kind, seed, tmp_path):
    choose, options = random.Random(seed), {"knobs": ["dropout"], "rescue": True}
    loop, run = paused(kind, folder=tmp_path / "0", **options)
    moves = [
        *[lambda: run.advance(min(choose.randint(1, 7), 23 - run.progress.step) or 1)] * 3,
        lambda: run.set_lr(choose.choice([1e-3, 2e-2, 1e3])),
        lambda: run.set_knob("dropout", choose.uniform(0.1, 0.5)),
        lambda: run.undo(),
        lambda: run.rewind(choose.randint(0, run.progress.step)),
        lambda: run.switch(choose.choice([run.branch, *run.branches]).name),
        lambda: run.try_out("lr", [1e-3, 1e-2], steps=3),
        None,
    ]
    for index, move in enumerate(choose.choices(moves, k=16), 1):
        if run.state != "paused":
            break
        if move is None:
            folder = killed(run, tmp_path / str(index))
            loop, run = paused(kind, folder=folder, if_exists="resume", **options)
        else:
            with contextlib.suppress(tw.CommandError):
                move()
    events = json.loads(json.dumps(finish(run).events))
    (again := kind()).start(replay=events, knobs=["dropout"]).wait()
    assert has(again, loop.model.parameters())


@pytest.mark.parametrize("steps", [None, 4, 100])
def test_it_cools_down_and_finishes_and_undo_trains_on(kind, steps):
    expected, figures, (loop, run) = unwatched(kind), unbroken(kind), paused(kind)
    run.advance(10)
    first, length = run.lr, {None: 2, 4: 4, 100: 14}[steps]
    run.cool_down(steps), run.wait()
    falling = [first * (length - each) / length for each in range(length)]
    assert run.state == "finished" and run.history["lr"].values[10:] == pytest.approx(falling)
    cooled = [each.clone() for each in loop.model.parameters()]
    replay = eval(f"dict({run.as_code()})")["replay"]
    run.undo()
    assert (run.state, run.progress.step, has(loop, expected[10])) == ("paused", 10, True)
    assert curves(finish(run)) == figures and has(loop, expected[-1])
    run.rewind(3)
    assert finish(run).state == "finished" and has(loop, expected[-1])
    (again := kind()).start(replay=replay).wait()
    assert has(again, cooled)


def test_a_rate_that_a_cell_writes_into_the_groups_is_journalled(kind):
    loop, run = paused(kind)
    run.advance(5)
    loop.optimizer.param_groups[0]["lr"] = 1e-4
    assert "set_lr" in kinds(finish(run)) and has(loop, unwatched(kind, 5, 1e-4)[-1])
    (again := kind()).start(**eval(f"dict({run.as_code()})")).wait()
    assert has(again, loop.model.parameters())


@pytest.mark.parametrize("change", ["data", "rate"])
def test_a_resume_with_something_else_is_refused_and_loses_nothing(kind, change, tmp_path):
    options, other = {"folder": tmp_path / "run", "if_exists": "resume"}, kind()
    _, run = paused(kind, **options)
    run.advance(8), run.stop(), run.wait()
    if change == "data":
        other.x.mul_(2)
    else:
        other.optimizer.param_groups[0].update(lr=0.3, initial_lr=0.3)
    with pytest.raises(tw.FolderError, match=r"other training data|began with lr=0.01"):
        other.start(**options).wait()
    (loop := kind()).start(**options).wait()
    assert has(loop, unwatched(kind)[-1])
