"""``max_time``, ``notify``, ``run.system`` and ``save_weights``, in every loop."""

import os
import threading
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import trainwidget as tw
from tests.contract.loops import (
    STEPS,
    Enumerated,
    HuggingFace,
    Lightning,
    Steps,
    Trainer,
    has,
)
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
every_loop = pytest.mark.parametrize("kind", [Trainer, Enumerated, Steps, Lightning, HuggingFace])
AT_ONCE = 1e-9  # each start then takes one step


@cache
def unwatched(kind):
    return kind().unwatched()


def in_file(file, loop):
    """The parameters in it, in the model's order."""
    weights = load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    weights = {name.removeprefix("net."): each for name, each in weights.items()}
    assert weights.keys() == loop.model.state_dict().keys()
    return [weights[name] for name, _ in loop.model.named_parameters()]


def same(these, those):
    return all(one.equal(other) for one, other in zip(these, those, strict=True))


@pytest.mark.slow
@every_loop
def test_a_run_that_is_out_of_time_at_every_step_ends_as_the_unbroken_one(kind, tmp_path):
    plain, told, whole = unwatched(kind), [], kind().start().wait()
    options = {"folder": tmp_path / "a", "if_exists": "resume", "notify": told.append}
    for step in range(1, 9):  # past the end of an epoch
        run = (loop := kind()).start(max_time=AT_ONCE, **options).wait()
        assert (run.state, run.progress.step) == ("stopped", step) and has(loop, plain[step])
        assert len(told) == step and told[-1].startswith("a stopped") and "max_time" in told[-1]
    assert tw.open_run(tmp_path / "a", show=False).state == "stopped"
    assert run.as_code() == "replay=[]"
    assert (loop := kind()).start(replay=run.events).wait().state == "finished"
    run = (loop := kind()).start(max_time=3600, **options).wait()
    assert run.state == "finished" and has(loop, plain[-1]) and not run.branches
    for name in ("train/loss", "valid/loss"):
        assert run.history[name].values.tolist() == whole.history[name].values.tolist()
    assert [row["step"] for row in run.history.epochs] == [x["step"] for x in whole.history.epochs]
    assert len(told) == 9 and f"{STEPS} steps" in told[-1] and "finished" in told[-1]
    assert len(run.system) >= 9  # those of the earlier starts stay


@every_loop
def test_a_run_whose_time_is_up_at_its_last_step_finishes(kind, tmp_path):
    options = {"folder": tmp_path, "if_exists": "resume"}
    kind().start(replay=[tw.at(STEPS - 1).stop()], **options).wait()
    run = (loop := kind()).start(max_time=AT_ONCE, **options).wait()
    assert run.state == "finished" and has(loop, unwatched(kind)[-1])


@every_loop
def test_time_runs_out_in_a_pause_too(kind):
    run = kind().start(max_time=0.05, paused=True)
    wait_until(lambda: run.state == "stopped")
    assert (run.progress.step, run.events[-1]["source"]) == (0, "max_time")


@pytest.mark.parametrize("kind", [Lightning, HuggingFace])
def test_a_framework_that_blocks_is_left_short_of_its_end_and_goes_on(kind, tmp_path):
    def train(**options):
        loop, options = kind(), {"folder": tmp_path, "if_exists": "resume", "show": False} | options
        if kind is Lightning:
            trainer, *given = loop.arguments(callbacks=[watch := tw.lightning.Watch(**options)])
            trainer.fit(*given)
            assert trainer.should_stop == ("max_time" in options)
            return loop, watch.run, trainer.global_step, trainer.current_epoch
        saving = {"save_strategy": "steps", "save_steps": 100}
        (trainer := loop.made([watch := tw.transformers.Watch(**options)], **saving)).train()
        assert os.listdir(loop.home.name) == [f"checkpoint-{trainer.state.global_step}"]
        return loop, watch.run, trainer.state.global_step, int(trainer.state.epoch)

    _, run, *reached = train(max_time=AT_ONCE, notify=(told := []).append)
    assert (run.state, reached) == ("stopped", [1, 0]) and not run.history.epochs
    assert run.best is None and "valid/loss" not in run.history
    assert "has not finished" in run.summary() and len(told) == 1
    loop, run, *reached = train()
    assert (run.state, reached) == ("finished", [STEPS, 4]) and has(loop, unwatched(kind)[-1])


@every_loop
def test_a_failure_is_told_once_in_one_line_off_the_thread_and_without_secrets(kind):
    loop, told, trained_on = kind(), [], []

    def fail(*_):
        trained_on.append(threading.current_thread())
        raise OSError("no reply from https://me:hunter2@example.org/data\nsecond line")

    loop.optimizer.register_step_post_hook(fail)
    with pytest.raises(OSError, match="no reply"):
        loop.start(notify=lambda text: told.append((text, threading.current_thread()))).wait()
    ((text, thread),) = told
    assert "failed" in text and "OSError: no reply from" in text
    assert "hunter2" not in text and "\n" not in text and thread not in trained_on


@every_loop
def test_the_best_and_the_last_weights_are_saved_here_and_from_the_folder(kind, tmp_path):
    plain, loop = unwatched(kind), kind()
    options = {"monitor_mode": "max", "restore_best": True}  # so that the best are early ones
    run = loop.start(paused=True, folder=tmp_path / "run", **options)
    run.advance(3), run.save_weights(file := tmp_path / "early.safetensors")
    assert same(in_file(file, loop), plain[3])
    run.resume(), run.wait()
    assert run.best.step < STEPS
    opened = tw.open_run(tmp_path / "run", show=False)
    for each, file in [(run, tmp_path / "a.pt"), (opened, tmp_path / "b.safetensors")]:
        each.save_weights(file)
        assert same(in_file(file, loop), plain[run.best.step])
        each.save_weights(file, best=False)
        assert same(in_file(file, loop), plain[-1])

    columns = ["steps_per_second", *["data_wait"] * (kind is not Steps), "cpu", "memory"]
    assert list(run.system)[: len(columns)] == columns and opened.system.equals(run.system)
    assert (run.system.steps_per_second > 0).all() and not set(columns) & set(run.history)
