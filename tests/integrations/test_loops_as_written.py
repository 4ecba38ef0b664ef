"""Loops as people write them, each run as a notebook's cell, against the same cell unwatched."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.fixtures import (  # noqa: F401
    attended,
    copies_are_dead,
    quiet_and_strict,
)
from tests.integrations.cells import assert_same, can_be_reached, cell, copy_as_killed  # noqa: F401
from tests.support import assert_same_weights, kinds
from trainwidget.core.run import record_of

# Each takes 24 steps, or ends early by itself. It leaves what else matters in ``result``.
CELLS = {
    "train and test functions": """
        scheduler, best = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7), math.inf

        def train(epoch):
            model.train()
            for index, (x, y) in run.enumerate(data):
                loss = step_on(x, y)
                if index % 4 == 0:
                    run.log(loss=loss)
                    result.append((epoch, index))

        @torch.no_grad()
        def test():
            global best
            model.eval()
            loss = sum(F.cross_entropy(model(x), y).item() for x, y in data)
            best = min(best, loss)
            result.append(best)
            run.log(val_loss=loss)

        with watch() as run:
            for epoch in run.epochs(1, 5):
                train(epoch)
                test()
                scheduler.step()
    """,
    "early stopping": """
        class Stopper:
            waited, best = 0, None

            def should_stop(self, score):
                self.waited = self.waited + 1 if self.best and score > self.best[0] else 0
                if not self.waited:
                    self.best = score, copy.deepcopy(model.state_dict())
                return self.waited == 2

        stopper = Stopper()
        with watch() as run:
            for epoch in run.epochs(100):
                for x, y in run.batches(data):
                    run.log(loss=step_on(x, y))
                if stopper.should_stop(abs(epoch - 1)):
                    break
        model.load_state_dict(stopper.best[1])
        result.append(epoch)
    """,
    "a checkpoint and a mean after each epoch": """
        history = {"loss": []}
        with watch() as run:
            for epoch in tqdm(run.epochs(4), disable=True):
                losses = []
                for x, y in tqdm(run.batches(data), file=open(home / "bar", "w")):
                    losses.append(step_on(x, y).item())
                    run.log(loss=losses[-1])
                history["loss"].append(sum(losses) / len(losses))
                if not run.in_trial:
                    torch.save(model.state_dict(), home / f"epoch{epoch}.pt")
        result += history["loss"]
        result += [torch.load(home / f"epoch{each}.pt")["0.bias"].tolist() for each in range(4)]
    """,
    "a schedule on its own counter": """
        def main():
            count = 0
            with watch() as run:
                for epoch in run.epochs(100):
                    for x, y in run.batches(data):
                        count += 1
                        optimizer.param_groups[0]["lr"] = 0.02 / count**0.5
                        run.log(loss=step_on(x, y))
                    if epoch == 3:
                        return [count]

        result += main()
    """,
    "nanoGPT": """
        scaler, average = torch.amp.GradScaler("cpu", growth_interval=5), copy.deepcopy(model)
        rng, running = np.random.default_rng(1), None

        def get_batch():
            rows = rng.integers(96, size=16)
            return X[rows] + random.random(), Y[rows]

        x, y = get_batch()
        with watch() as run:
            for step in run.steps(24):
                for group in optimizer.param_groups:
                    group["lr"] = 1e-2 * min((step + 1) / 4, 1 - step / 30)
                for _ in range(2):
                    loss = F.cross_entropy(model(x), y)
                    x, y = get_batch()
                    scaler.scale(loss / 2).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                running = loss.detach() if running is None else 0.9 * running + 0.1 * loss.detach()
                for kept, live in zip(average.parameters(), model.parameters()):
                    kept.data.lerp_(live.data, 0.1)
                if step % 10 == 0:
                    run.log(loss=loss)
        result += [running.item(), scaler.get_scale(), average[0].bias.tolist()]
    """,
    "phases with their own data and scheduler": """
        with watch() as run:
            for phase in run.phases(["head", "all"]):
                model[0].requires_grad_(phase == "all")
                scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
                own = loader(48 if phase == "head" else 144, generator=torch.Generator())
                for epoch in run.epochs(2):
                    for x, y in run.batches(own):
                        run.log(loss=step_on(x, y))
                        scheduler.step()
                    result.append((phase, epoch))
    """,
    "windows that span epochs": """
        seen = 0
        with watch() as run:
            for epoch in run.epochs(16):
                for x, y in run.batches(data):
                    (loss := F.cross_entropy(model(x), y)).backward()
                    if (seen := seen + 1) % 4 == 0:
                        optimizer.step(), optimizer.zero_grad()
                    run.log(loss=loss)
    """,
}
UNTRACKED = dict.fromkeys(CELLS, ()) | {
    "train and test functions": ("result",),
    "early stopping": ("stopper",),
    "a checkpoint and a mean after each epoch": ("history", "losses"),
    "nanoGPT": ("running", "x", "y"),
    "phases with their own data and scheduler": ("result",),
}


@pytest.mark.parametrize("name", CELLS)
def test_what_it_changes_is_named_and_its_temporaries_are_not(name, tmp_path):
    watched = cell(CELLS[name], tmp_path, name="watched")
    run = watched["runs"][0]
    assert tuple(sorted(run.untracked)) == UNTRACKED[name]
    assert run.tracked[:2] == ("model", "optimizer") and not {*run.tracked} & {*run.untracked}


@pytest.mark.parametrize("name", CELLS)
def test_undo_rewind_trials_and_sweeps_leave_it_as_it_is_unwatched(name, tmp_path):
    def steer(run):
        run.advance(6), run.set_lr(1e-6), run.advance(15), run.undo()
        run.advance(13), run.rewind(2), run.find_lr(), run.advance(2)
        losses = run.try_out("lr", [1e-3, 1e-3], steps=12)["train/loss"]
        assert losses[0] == losses[1]
        run.undo()
        assert (run.progress.step, record_of(run).way_back) == (4, "rewind")

    plain, options = cell(CELLS[name], tmp_path / "plain"), {"state": UNTRACKED[name]}
    assert_same(cell(CELLS[name], tmp_path / "watched", steer, paused=True, **options), plain)


@pytest.mark.parametrize("name", CELLS)
def test_the_same_cell_resumes_it(name, tmp_path):
    def kill(run):
        run.advance(15), copy_as_killed(run, tmp_path / "first", tmp_path / "again")

    options = {"state": UNTRACKED[name], "if_exists": "resume"}
    first = cell(
        CELLS[name], tmp_path / "first", kill, paused=True, folder=tmp_path / "first/run", **options
    )
    again = cell(CELLS[name], tmp_path / "again", folder=tmp_path / "again/run", **options)
    assert_same(again, first)
    saved = tw.open_run(tmp_path / "again/run", show=False)
    assert saved.history["lr"].steps.tolist() == list(range(1, 25)) and "reopen" in kinds(saved)


@pytest.mark.parametrize(
    "name", ["train and test functions", "a checkpoint and a mean after each epoch"]
)
def test_a_finished_run_trains_on_when_its_loop_is_made_longer(name, tmp_path):
    options = {"folder": tmp_path / "run", "if_exists": "resume", "state": UNTRACKED[name]}
    shorter = CELLS[name].replace("1, 5", "1, 3").replace("(4)", "(2)")
    cell(shorter, tmp_path, **options), cell(shorter, tmp_path, **options)
    assert_same(cell(CELLS[name], tmp_path, **options), cell(CELLS[name], tmp_path / "plain"))


def test_a_loop_that_has_loaded_its_own_checkpoint_keeps_it(tmp_path):
    code = """
        first = seen = 0
        if (home / "own.pt").exists():
            model.load_state_dict(torch.load(home / "own.pt"))
            first, loaded = 3, model[0].bias.sum().item()
        with watch() as run:
            for step in run.steps(first, first + 3):
                seen = model[0].bias.sum().item() if step == 3 else seen
                run.log(loss=step_on(X, Y))
        torch.save({name: 2 * x for name, x in model.state_dict().items()}, home / "own.pt")
    """
    options = {"folder": tmp_path / "run", "if_exists": "resume"}
    cell(code, tmp_path, **options)
    again = cell(code, tmp_path, **options)
    assert again["loaded"] == again["seen"]
    assert again["run"].history["lr"].steps.tolist() == [1, 2, 3, 4, 5, 6]


def test_constants_and_secrets_stay_out_of_a_checkpoint(tmp_path):
    code = """
        token, seen = "hf_secret", 0
        with watch() as run:
            for step in run.steps(3):
                seen += len(token)
                run.log(loss=step_on(X, Y))
    """
    cell(code, tmp_path, folder=tmp_path / "run")
    saved = str(torch.load(tmp_path / "run/latest.pt", weights_only=True)["state"]["variables"])
    assert "seen': 27" in saved and "hf_secret" not in saved and "tensor" not in saved


DRAWN = """
    batches = itertools.cycle([(X[i : i + 16], Y[i : i + 16]) for i in range(0, 80, 16)])
    {}
    with watch() as run:
        for step in run.steps(24):
            run.log(loss=step_on(*{}))
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (DRAWN.format("", "next(batches)"), "iterator `batches`.*run.batches"),
        (DRAWN.format("draw = batches.__next__", "draw()"), "outside the snapshots.*state="),
    ],
)
def test_state_out_of_reach_is_noticed_and_values_are_not_ranked(code, cause, tmp_path):
    def steer(run):
        run.advance(2)
        assert (record_of(run).way_back == "inexact") == ("iterator" in cause)
        assert len(run.try_out("lr", [1e-3, 1e-2], steps=3)) == 2
        assert (run.progress.step, run.lr, record_of(run).way_back) == (2, 1e-2, "inexact")
        assert "did not see the same batches" in record_of(run).notice.text

    with pytest.warns(RuntimeWarning, match=cause):
        cell(code, tmp_path, steer, paused=True)


def test_a_generator_that_no_variable_leads_to_can_be_listed(tmp_path):
    def steer(run):
        run.advance(9), run.rewind(1)

    def run_with(own, *steering, **options):
        code = f"""
            with watch() as run:
                for step in run.steps(12):
                    rows = __import__("{__name__}", fromlist=["_"]).HIDDEN[0].integers(96, size=16)
                    run.log(loss=step_on(X[rows], Y[rows]))
        """
        HIDDEN[:] = [own]
        return cell(code, tmp_path, *steering, **options)

    own = np.random.default_rng(0)
    assert_same(run_with(own, steer, paused=True, state=[own]), run_with(np.random.default_rng(0)))


HIDDEN = []


def test_a_loop_that_cannot_be_set_back_rolls_back_and_says_why(tmp_path):
    def steer(run):
        run.advance(2), run.set_lr(1e-5), run.advance(2)
        with pytest.raises(tw.CommandError, match="islice"):
            run.rewind(1)
        with pytest.warns(RuntimeWarning, match="roll-back.*islice"):
            run.undo()
        assert (run.progress.step, kinds(run)[-1]) == (4, "roll_back")

    code = """
        with watch() as run:
            for x, y in itertools.islice(run.batches(data), 5):
                run.log(loss=step_on(x, y))
    """
    cell(code, tmp_path, steer, paused=True)


def test_a_break_during_a_trial_is_told_and_leaves_the_best_weights(tmp_path):
    def steer(run):
        run.advance(3)
        assert run.try_out("lr", [1e-2, 50.0, 1e-3], steps=8)["lr"].tolist() == [1e-2, 50.0]

    code = """
        with watch() as run:
            for step in run.steps({}):
                run.log(loss=(loss := step_on(X, Y)))
                if loss > 10:
                    break
            result.append(model[0].bias.tolist())
    """
    with pytest.warns(RuntimeWarning, match="ended by itself while trying lr 50. Kept lr 1e-2"):
        watched = cell(code.format(30), tmp_path, steer, paused=True)
    assert_same(watched, cell(code.format(11), tmp_path))


def test_a_loop_that_asks_to_go_back_remembers_that_it_has(tmp_path):
    code = """
        tries = 0
        with watch() as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(data):
                    run.log(loss=step_on(x, y))
                    if hasattr(run, "rewind") and run.progress.step == 15 and tries < 2:
                        tries += 1
                        run.rewind(4), run.resume()
        result = [epoch]
    """
    watched = cell(code, tmp_path, name="asks")
    assert_same(watched, cell(code, tmp_path))
    assert (watched["tries"], len(watched["run"].branches)) == (2, 2)


@pytest.mark.parametrize("every", [5, 10])
def test_a_loop_that_logs_now_and_then_is_rescued(every, tmp_path):
    code = f"""
        with watch() as run:
            for step in run.steps(200):
                rows = torch.randint(96, (16,))
                loss = step_on(X[rows], Y[rows])
                if step % {every} == 0:
                    run.log(loss=loss)
    """
    steer = lambda run: (run.advance(100), run.set_lr(20.0))  # noqa: E731
    watched = cell(code, tmp_path, steer, paused=True, rescue=True)
    (rescue,) = [each for each in watched["run"].events if each["kind"] == "rescue"]
    assert rescue["step"] == 100 and rescue["from_step"] <= 140
    assert_same(watched, cell(code, tmp_path))


def test_undo_returns_from_nan_to_the_last_healthy_step(tmp_path, attended):  # noqa: F811
    def steer(run):
        run.advance(60)
        assert (run.progress.step, record_of(run).notice.level) == (41, "alarm")
        run.undo()
        assert 0 < run.progress.step <= 40
        assert all(each.isfinite().all() for each in run.model.parameters())
        run.stop()

    code = """
        with watch() as run:
            for step in run.steps(100):
                run.log(loss=step_on(X * (math.nan if step == 40 else 1), Y))
    """
    cell(code, tmp_path, steer, paused=True)


PHASES = """
    with watch() as run:
        for phase in run.phases({"head": 3, "all": 2}):
            for epoch in run.epochs():
                for x, y in run.batches(data):
                    run.log(loss=step_on(x, y))
                run.log(val_loss=F.cross_entropy(model(X), Y))
"""


@pytest.mark.parametrize("step", [3, 6])
def test_next_phase_after_an_undo_is_as_without_the_detour(step, tmp_path):
    def steer(run):
        run.advance(step), run.set_lr(0.1), run.advance(4), run.undo(), run.next_phase()

    watched = cell(PHASES, tmp_path, steer, paused=True)
    assert watched["run"].progress.step == step + 12
    assert_same(watched, cell(PHASES, tmp_path, replay=[tw.at(step).next_phase()]))


@pytest.mark.parametrize("distance", [{"epochs": 1}, {"steps": 6}])
def test_a_stop_at_an_epochs_end_has_that_epochs_validation_also_in_a_replay(distance, tmp_path):
    run = cell(PHASES, tmp_path, lambda run: (run.advance(**distance), run.stop()), paused=True)[
        "run"
    ]
    for each in (run, cell(PHASES, tmp_path, replay=run.events)["run"]):
        assert (each.state, each.progress.step, each.best.step) == ("stopped", 6, 6)
        assert len(each.history.epochs) == 1


def test_between_two_epochs_it_goes_back_and_tries_values_by_the_epoch(tmp_path):
    def steer(run):
        run.advance(epochs=2), run.set_lr(1e-5), run.advance(epochs=1), run.undo()
        assert run.progress.step == 12
        table = run.try_out("lr", [1e-7, 1e-2], epochs=1)
        assert (run.progress.step, run.lr, table["valid/loss"].notna().all()) == (18, 1e-2, True)

    assert_same(cell(PHASES, tmp_path, steer, paused=True), cell(PHASES, tmp_path, name="whole"))


JOB = """
import os, sys, torch, trainwidget as tw
from tests.support import adam, blobs, network

(X, y), model = blobs(96), network()
optimizer = adam(model)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
options = {"folder": sys.argv[1], "if_exists": "resume", "checkpoint_every": tw.Every(steps=5)}
with tw.watch(optimizer, model=model, show=False, **options) as run:
    for step in run.steps(40):
        rows = torch.randint(96, (16,))
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(X[rows]), y[rows])).backward()
        optimizer.step(), scheduler.step(), run.log(loss=loss)
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
"""


def test_a_script_survives_a_real_kill(tmp_path, request):
    def job(name, last):
        arguments = [sys.executable, "-c", JOB, str(tmp_path / name), str(last)]
        return subprocess.run(arguments, cwd=request.config.rootpath, start_new_session=True)

    assert [job(*each).returncode for each in (("a", 17), ("a", -1), ("b", -1))] == [-9, 0, 0]
    assert_same_weights(*(tw.load_weights(tmp_path / each / "latest.pt") for each in "ab"))
    assert [e["step"] for e in tw.open_run(tmp_path / "a", show=False).events] == [15]
