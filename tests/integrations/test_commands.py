import json
import random
import re
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.integrations.loops import Script, halving, hooks_of, on_a_thread, steered, told
from tests.support import assert_same_weights, blobs, loader, wait_until, weights
from trainwidget.core import timing
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send
from trainwidget.loop.plugin import Plugins

FOREVER = 10**6


def test_pauses_steps_and_looks_at_the_model_leave_no_trace():
    plain, script = Script()(), Script()
    run = script.start(paused=True)
    assert (run.state, run.progress.step) == ("paused", 0)
    run.advance(4)
    assert (run.state, run.progress.step, len(run.history["train/loss"])) == ("paused", 4, 4)
    torch.rand(5)
    script.model.eval()
    run.advance(epochs=1)
    assert (run.progress.step, len(run.history.epochs)) == (6, 1)
    x, _ = blobs(10)
    with run.hold(), torch.no_grad():
        expected = run.model.eval()(x)
    assert torch.equal(run.predict(x.numpy()), expected)
    run.resume()
    while run.state == "running":
        run.predict(x)
    assert_same_weights(run.wait().model, plain.model)


def test_a_blocking_loop_is_steered_from_another_thread_and_stop_leaves_the_block():
    def steer(run):
        run.set_knob("weight", 2.0)
        run.set_knob("momentum", 0.5)
        run.advance(2)
        run.stop()

    script = Script(each=lambda run, batch: batch == 2 and run.pause())
    knobs, reached = [script.weight, "momentum"], False
    with steered(lambda: next(iter(tw.runs()), None), steer), script.watch(knobs=knobs) as run:
        try:
            script(run)
        except Exception:
            pytest.fail("A stop is no error of the loop's.")
        reached = True
    assert (run.state, run.progress.step, reached, run.error) == ("stopped", 5, False, None)
    assert hooks_of(script.optimizer) == []
    assert (script.weight.value, script.optimizer.param_groups[0]["betas"][0]) == (1.0, 0.9)
    assert run.knobs == {"weight": 2.0, "momentum": 0.5}


def test_a_command_waits_for_the_end_of_an_accumulation_window():
    def each(run, batch):
        if batch == 4:
            send(run, command("set_knob", "control", name="weight", value=0.0))

    script = Script(2, accumulate=3, each=each)
    script.watched(knobs=[script.weight])
    assert told(script.run) == [(2, "set_knob")]
    assert [loss > 0 for loss in script.losses] == [True] * 6 + [False] * 6


def test_stop_answers_when_no_step_comes(monkeypatch):
    monkeypatch.setattr("trainwidget.integrations.boundaries.STALL_SECONDS", 0.01)
    run = Script(1, accumulate=FOREVER).watch().start(lambda run: any(iter(run.log, 1)))
    run.stop()
    assert run.state == "stopped"


def test_after_a_stop_from_the_loop_itself_no_step_moves_the_weights():
    def each(run, batch):
        if batch == 3:
            run.stop()
            kept.extend(each.clone() for each in script.model.parameters())

    kept, script = [], Script(each=each)
    run = script.watched().run
    assert (run.state, run.progress.step, run.lr) == ("stopped", 3, 0.01)
    assert all(map(torch.equal, kept, script.model.parameters()))


def test_a_stop_before_the_first_step_trains_nothing():
    script = Script()
    before = weights(script.model)
    assert script.watched(replay=[tw.at(0).stop()]).run.state == "stopped"
    assert_same_weights(script.model, before)


def test_a_stop_leaves_only_its_own_block_but_all_of_that():
    outer, inner, reached = Script(), Script(), False
    with outer.watch(replay=[tw.at(2).stop()]) as run:
        with inner.watch() as inner_run:
            outer(run)
        reached = True
    assert (run.state, inner_run.state, reached) == ("stopped", "stopped", False)


def failing(error):
    def each(run, batch):
        if batch == 4:
            raise error

    return Script(each=each)


def test_an_error_in_the_block_fails_the_run_and_goes_on_up():
    script = failing(KeyError("mine"))
    with pytest.raises(KeyError) as caught:
        script.watched()
    run = script.run
    assert (run.state, run.error, len(run.history["train/loss"])) == ("failed", caught.value, 4)
    assert "raise error" in record_of(run).error_text
    assert caught.traceback[-1].locals["batch"] == 4  # for the debugger
    assert hooks_of(script.optimizer) == []


def test_an_error_in_the_background_is_raised_by_wait():
    with pytest.raises(KeyError, match="mine"):
        failing(KeyError("mine")).start().wait()


def test_an_interrupt_stops_the_run_and_goes_on_up():
    script = failing(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        script.watched()
    assert script.run.state == "stopped"
    assert script.run.events == [{"step": 4, "kind": "stop", "source": "interrupt"}]
    assert hooks_of(script.optimizer) == []


def test_a_pause_that_nothing_can_end_raises():
    with pytest.raises(RuntimeError, match="paused=True cannot be used here"):
        Script().watched(paused=True)
    script = Script(each=lambda run, batch: run.pause())
    with pytest.raises(RuntimeError, match="no control can reach it"):
        script.watched()
    assert (script.run.state, hooks_of(script.optimizer)) == ("failed", [])


def test_a_paused_loop_with_a_folder_waits_for_another_process(tmp_path):
    def resume():
        wait_until(tw.runs)
        tw.open_run(tmp_path).resume()

    hand = on_a_thread(resume)
    assert Script(1).watched(paused=True, folder=tmp_path).run.state == "finished"
    hand.join()


def test_two_loops_never_share_a_model():
    script = Script(FOREVER)
    first = script.start()
    second = tw.watch(script.optimizer, show=False).start(script)
    assert (first.state, second.state) == ("stopped", "running")
    tw.Trainer(script.model, script.optimizer, cross_entropy).fit(loader(), epochs=1, show=False)
    assert second.state == "stopped"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: run.undo(), "model=model"),
        (lambda run: run.rewind(0), "model=model"),
        (lambda run: run.add_epochs(1), "length is in its own code"),
        (lambda run: run.add_phase(tw.Phase("more", epochs=1)), "length is in its own code"),
        (lambda run: run.next_phase(), r"run\.phases"),
        (lambda run: run.find_lr(), "model=model"),
        (lambda run: run.evaluate(blobs()), "keeps its loss to itself"),
        (lambda run: run.predict(blobs()[0]), "model=model"),
    ],
)
def test_what_the_loop_cannot_do_has_no_control_and_says_why(call, words):
    script = Script()
    run = tw.watch(script.optimizer, show=False, paused=True).start(script)
    with pytest.raises(tw.CommandError, match=words):
        call(run)
    assert record_of(run).commands.keys().isdisjoint({"undo", "next_phase", "add_epochs"})


def test_a_loop_without_epochs_cannot_be_advanced_by_one():
    def loop(run):
        while True:
            script.optimizer.step()
            run.log()

    script = Script()
    run = script.watch(paused=True, steps=10).start(loop)
    run.advance(2)
    with pytest.raises(tw.CommandError, match=r"run\.epochs"):
        run.advance(epochs=1)
    assert (run.state, run.progress.step, run.plan[0].steps) == ("paused", 2, 10)


def test_bad_arguments_are_refused_before_anything_changes():
    script = Script()
    for call, error, words in [
        (lambda: tw.watch(script.model), TypeError, "optimizer is a Sequential"),
        (lambda: tw.watch([]), ValueError, "empty"),
        (lambda: tw.watch([script.optimizer] * 2), ValueError, "twice"),
        (lambda: tw.watch(script.optimizer, model=[script.model]), TypeError, "ModuleList"),
        (lambda: script.watch(steps=0), ValueError, "steps=0"),
        (lambda: script.watch().start(None), TypeError, "function"),
        (lambda: script.start(knobs=["batch_size"]), ValueError, "batch_size"),
        (lambda: script.start(replay=[tw.at(1).add_epochs(1)]), tw.CommandError, "step 1"),
        (lambda: script.start(replay=[tw.at(1).set_knob("x", 1)]), ValueError, "no knob"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert (tw.runs(), hooks_of(script.optimizer)) == ([], [])


class Phased(Script):
    def __call__(self, run):
        for phase in run.phases({"head": 3, "all": None, "polish": 2}):
            self.model[0].requires_grad_(phase != "head")
            for _ in run.epochs():
                for index, (x, y) in enumerate(run.batches(self.data), 1):
                    (self.weight.value * cross_entropy(self.model(x), y)).backward()
                    if index % 2 == 0:
                        self.optimizer.step()
                        self.optimizer.zero_grad()
                        self.scheduler.step()
                run.log({"valid/loss": torch.rand(())})


def test_the_iterators_give_the_plan_and_next_phase():
    run = Phased(scheduler=halving).start(paused=True)
    run.advance(1)
    assert [(p.name, p.epochs, p.steps) for p in run.plan] == [
        ("head", 3, 9),
        ("all", None, None),
        ("polish", 2, 6),
    ]
    run.advance(3)
    run.next_phase()
    with pytest.raises(tw.CommandError, match="ending already"):
        run.next_phase()
    run.advance(3)
    assert (run.progress.phase, run.progress.step) == ("all", 7)
    run.next_phase()
    run.resume()
    rows = run.wait().history.epochs
    assert [(row["phase"], row["steps"]) for row in rows] == [
        *[("head", 3), ("head", 1), ("all", 3)],
        *[("polish", 3)] * 2,
    ]
    assert [(p.start, p.steps, p.trainable) for p in run.plan] == [
        (0, 4, 83),
        (4, 3, 227),
        (7, 6, 227),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_a_run_steered_at_random_moments_is_replayed_bit_for_bit(seed):
    def start(**options):
        script = Phased(scheduler=halving)
        return script.start(knobs=[script.weight, "dropout"], **options)

    choose, run = random.Random(seed), start(paused=True)
    moves = [
        lambda: run.advance(choose.randint(1, 3)),
        lambda: run.advance(epochs=1),
        run.resume,
        run.pause,
        run.next_phase,
        lambda: run.set_lr(choose.uniform(1e-3, 0.1)),
        lambda: run.set_knob(choose.choice(["weight", "dropout"]), choose.uniform(0.1, 0.8)),
    ]
    for move in choose.choices(moves, k=30):
        try:
            move()
        except tw.CommandError as refusal:
            assert re.search("phase|finished|must not be empty", str(refusal))
    run.stop()
    again = start(replay=json.loads(json.dumps(run.events))).wait()
    assert again.progress.step == run.progress.step
    assert_same_weights(again.model, run.model)


def test_the_folder_keeps_the_history_and_can_be_gone_on_with(tmp_path):
    folder = tmp_path / "run"
    first = Script(1).watched(folder=folder, replay=[tw.at(2).set_lr(0.1)])
    saved = tw.open_run(folder)
    assert (saved.state, saved.events) == ("finished", first.run.events)
    assert saved.history["train/loss"].values.tolist() == first.losses
    with pytest.raises(FileExistsError):
        Script().watched(folder=folder)
    Script(1).watched(folder=folder, if_exists="resume")
    saved = tw.open_run(folder)
    assert saved.history["train/loss"].steps.tolist() == list(range(1, 13))
    assert [row["epoch"] for row in saved.history.epochs] == [1, 2]


def test_a_run_is_saved_while_it_runs_or_afterwards_and_steered_through_its_folder(tmp_path):
    run = Script(FOREVER).start()
    wait_until(lambda: run.progress.step)
    run.save(tmp_path / "live")
    tw.open_run(tmp_path / "live").stop()
    run.wait().save(tmp_path / "after")
    for name in ("live", "after"):
        saved = tw.open_run(tmp_path / name).wait()
        assert (saved.state, len(saved.history["lr"])) == ("stopped", run.progress.step)


SCRIPT = """
import sys, trainwidget as tw
from tests.integrations.loops import Script

script = Script(2)
with tw.watch(script.optimizer) as run:
    script(run)
assert not {"lightning", "transformers", "accelerate"} & set(sys.modules)
sys.modules["lightning"] = None
try:
    tw.lightning
except ImportError as error:
    print(error)
Script(10**6).start()
"""


def test_a_script_gets_a_bar_imports_no_framework_and_exits_with_a_loop_in_the_background(request):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=request.config.rootpath,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    assert done.returncode == 0, done.stderr
    assert "epoch 2" in done.stderr and "12/12" in done.stderr
    assert "pip install lightning" in done.stdout


@pytest.mark.parametrize("iterates", [True, False])
def test_most_steps_of_a_model_with_dropout_call_no_plugin(iterates, monkeypatch):
    monkeypatch.setattr(timing, "PUBLISH_SECONDS", 1000)
    boundaries, reach = [], Plugins.reach_boundary
    monkeypatch.setattr(Plugins, "reach_boundary", lambda *x: boundaries.append(reach(*x)))
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with tw.watch(optimizer, model=model) as run:
        for _ in run.steps(600) if iterates else range(600):
            loss = model(torch.ones(8, 2)).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            run.log(loss=loss)
    assert len(boundaries) < 150


def test_an_epochs_checkpoint_is_written_before_its_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "PUBLISH_SECONDS", 1000)
    model, data = torch.nn.Linear(2, 1), [torch.ones(4, 2)] * 37
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    watch = tw.watch(optimizer, model=model, folder=tmp_path, checkpoint_every=tw.Every(epochs=1))
    with pytest.raises(ZeroDivisionError), watch as run:
        for _ in run.epochs(2):
            for x in run.batches(data):
                optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
            run.log({"valid/loss": 1 / 0})
    assert torch.load(tmp_path / "latest.pt")["progress"]["step"] == 37
