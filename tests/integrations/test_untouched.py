"""What a loop has not handed us is never written, and is named if the loop changes it."""

import contextlib
import re
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.fixtures import copies_are_dead, quiet_and_strict  # noqa: F401
from tests.integrations.cells import assert_same, can_be_reached, cell, copy_as_killed  # noqa: F401
from tests.support import adam, assert_same_weights, blobs, kinds, loader, network

X, Y = blobs(96)


def step_on(model, optimizer, x=X, y=Y):
    optimizer.zero_grad()
    (loss := cross_entropy(model(x), y)).backward()
    optimizer.step()
    return loss


def detour(run):
    run.advance(4), run.set_lr(1e-5), run.advance(11), run.undo()


def loop_with(before, body, after=""):
    return f"""
        {before}
        with watch() as run:
            for epoch in run.epochs(4):
                for i, (x, y) in run.enumerate(data):
                    run.log(loss=(loss := step_on(x, y)))
                    {body}
        {after}
    """


# Each has the name to be told, what comes before the loop, a line of its body, and its result.
CHANGED = {
    "a memmap": (
        "kept",
        "kept = np.memmap(home / 'kept', 'f4', 'w+', shape=24)",
        "kept[6 * epoch + i] += loss.item()",
        "kept.flush(); result = np.fromfile(home / 'kept', 'f4').tolist()",
    ),
    "a masked array": (
        "kept",
        "kept = np.ma.array([1.0, -999, 3], mask=[0, 1, 0])",
        "kept[0] += loss.item()",
        "result = [kept.mean()]",
    ),
    "a big-endian array": ("kept", "kept = np.zeros(3, '>f8')", "kept += 1", "result = list(kept)"),
    "a view": (
        "kept",
        "whole = torch.zeros(4, 3); kept = whole[1]",
        "kept.add_(loss.detach())",
        "result = whole.tolist()",
    ),
    "an average of over 8 MB": (
        "kept",
        "kept = [torch.zeros(2**20) for _ in range(3)]",
        "[each.data.mul_(0.9).add_(loss.item()) for each in kept]",
        "result = [each[-1].item() for each in kept]",
    ),
    "a deque of namedtuples": (
        "kept",
        "import collections as c; Pair = c.namedtuple('Pair', 'x y'); kept = c.deque(maxlen=4)",
        "kept.append(Pair(x[0], loss.item()))",
        "result = [(type(x) is Pair, x.x.tolist(), x.y) for x in kept]",
    ),
    "a data frame": (
        "kept",
        "import pandas as pd; kept = pd.DataFrame(columns=['step', 'loss', 'note'])",
        "kept.loc[len(kept)] = [6 * epoch + i, loss.item(), 'ok']",
        "result = kept.to_dict()",
    ),
    "a dataclass with slots": (
        "kept",
        "import dataclasses as d; kept = d.make_dataclass('Sums', ['loss'], slots=True)(0.0)",
        "kept.loss += loss.item()",
        "result = [kept.loss]",
    ),
    "a learnt tensor": (
        "kept",
        "kept = torch.zeros((), requires_grad=True); own = torch.optim.Adam([kept], 0.1)",
        "own.zero_grad(), (kept - loss.item()).square().backward(), own.step()",
        "result = [kept.item(), kept is own.param_groups[0]['params'][0]]",
    ),
    "the best weights": (
        "kept",
        "kept = None",
        "if (epoch, i) in ((0, 1), (1, 2)): kept = copy.deepcopy(model.state_dict())",
        "result = [type(kept).__name__, kept['0.bias'].tolist()]",
    ),
    "inner containers": (
        "kept",
        "from collections import defaultdict, deque; "
        "kept = defaultdict(lambda: defaultdict(lambda: deque(maxlen=2)))",
        "kept[epoch % 2][i // 4].append(np.float32(loss.item()))",
        "result = [{n: dict(x) for n, x in kept.items()}, kept[0][9].maxlen]",
    ),
    "a metric": (
        "kept",
        "import torchmetrics; kept = torchmetrics.MeanMetric()",
        "kept.update(loss.detach())",
        "result = [kept.compute().item()]",
    ),
}


@pytest.mark.parametrize("name", CHANGED)
def test_it_is_named_and_stays_the_same_object(name, tmp_path):
    def steer(run):
        run.advance(4), run.set_lr(1e-5), run.advance(11)
        before = space["kept"]
        with pytest.warns(RuntimeWarning, match=re.escape('state=["kept"]')):
            run.undo()
        assert space["kept"] is before and run.untracked == ("kept",)

    cell(loop_with(*CHANGED[name][1:]), tmp_path, steer, space := {}, paused=True)


@pytest.mark.parametrize("name", CHANGED)
def test_once_listed_it_is_exact_through_an_undo_and_a_kill(name, tmp_path):
    def steer(run):
        detour(run), run.advance(9), copy_as_killed(run, tmp_path / "one", tmp_path / "two")

    code, options = loop_with(*CHANGED[name][1:]), {"state": ["kept"], "if_exists": "resume"}
    plain = cell(code, tmp_path / "plain")
    home = tmp_path / "one"
    assert_same(cell(code, home, steer, paused=True, folder=home / "run", **options), plain)
    assert_same(cell(code, tmp_path / "two", folder=tmp_path / "two/run", **options), plain)


def test_an_object_in_state_goes_back_in_place_and_a_resume_without_it_says_so(tmp_path):
    def start(**options):
        model = network()
        optimizer, ema = adam(model), [each.detach().clone() for each in model.parameters()]

        def train(run):
            for _ in run.steps(9):
                run.log(loss=step_on(model, optimizer))
                for kept, live in zip(ema, model.parameters(), strict=True):
                    kept.lerp_(live.detach(), 0.1)

        own = {"state": [ema], "paused": True} | options
        return tw.watch(optimizer, model=model, **own).start(train), ema

    run, ema = start(folder=tmp_path)
    tensors, values = ema[:], (run.advance(3), [each.clone() for each in ema])[1]
    run.set_lr(1e-5), run.advance(2), ema[0].fill_(float("nan")), run.undo()
    assert all(map(torch.equal, ema, values)) and list(map(id, ema)) == list(map(id, tensors))
    assert run.tracked == ("model", "optimizer", "ema", "_") and run.untracked == ()
    run.stop(), run.wait()
    with pytest.warns(RuntimeWarning, match=r'resume is not exact.*state=\["ema"\]'):
        start(folder=tmp_path, if_exists="resume", state=[])


def test_what_others_have_written_stays(tmp_path):
    def steer(run):
        run.advance(2), run.set_lr(1e-5), run.advance(2)
        space["results"]["b"], space["seen"] = "theirs", 1000
        with pytest.warns(RuntimeWarning, match=r"`results`.*Other code has assigned `seen`"):
            run.undo()
        assert (space["results"]["b"], space["seen"], space["own"]) == ("theirs", 1000, 2)

    code = loop_with("results, seen, own = {}, 0, 0", "results['a'] = seen = seen + 1; own += 1")
    cell(code, tmp_path, steer, space := {}, paused=True)


def test_an_ended_run_does_not_go_on_with_objects_that_were_bound_anew(tmp_path):
    code = """
        def train(run):
            for step in run.steps(5):
                losses.append(step_on(X, Y).item())
                run.log(loss=losses[-1])

        import trainwidget as tw
        losses = []
        run = tw.watch(optimizer, model=model, state=[losses]).start(train).wait()
        first, old = losses, model
        model, losses = network(), [7]
    """
    space = cell(code, tmp_path)
    weights = [each.clone() for each in space["old"].parameters()]
    with pytest.raises(tw.CommandError, match=r"another `losses` and `model`|`model` and `losses`"):
        space["run"].rewind(2)
    assert (space["losses"], len(space["first"]), space["run"].state) == ([7], 5, "finished")
    assert all(map(torch.equal, weights, space["old"].parameters()))
    space.update(model=space["old"], losses=space["first"])
    space["run"].rewind(2)
    assert len(space["losses"]) == 2


def test_locals_and_odd_objects_are_only_read():
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Hostile:
        def __getattribute__(self, name):
            raise KeyError(name)

    def main(rate=0.1, depth=2):
        hparams = locals()
        shown, config, hostile = dict(hparams), Config(size=8), Hostile()
        model = network()
        with tw.watch(optimizer := adam(model), model=model, replay=[tw.at(2).set_lr(0.1)]) as run:
            for _ in run.steps(4):
                run.log(
                    loss=step_on(model, optimizer, X[: config.size], Y[:8]), n=int(bool(hostile))
                )
        assert hparams == shown and {"rate", "depth"} <= shown.keys() and run.untracked == ()

    main()


def test_looking_costs_no_memory_for_large_constants():
    model, words = network(), {str(each): each for each in range(200_000)}
    rows = [np.zeros(2**17) for _ in range(50)]

    def train(run):
        for step in run.steps(100):
            run.log(loss=step_on(model, optimizer) + words["1"] + rows[step % 50][0])

    run = tw.watch(optimizer := adam(model), model=model, paused=True).start(train)
    run.advance(20)
    tracemalloc.start()
    for _ in range(5):
        run.set_lr(1e-3), run.advance(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 2**20 and run.untracked == ()


SUMMED = """
    def epoch():
        {}

    total = 0
    with watch() as run:
        for _ in run.epochs(4):
            {}
"""
BY_FOR = "for x, y in run.batches(data): run.log(loss=step_on(x, y))\n        return 1"
BY_COMPREHENSION = "return len([run.log(loss=step_on(x, y)) for x, y in run.batches(data)])"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (SUMMED.format(BY_FOR, "total += epoch()"), "`total` is read before the call"),
        (SUMMED.format(BY_COMPREHENSION, "epoch()"), "comprehension"),
        (
            loop_with("", "n = i").replace("run.enumerate(data)", "enumerate(run.batches(data))"),
            r"run\.enumerate",
        ),
        (loop_with("noise = iter(range(99))", "next(noise)"), "iterator `noise`"),
    ],
)
def test_what_no_listing_can_help_is_not_claimed_to_go_back(code, cause, tmp_path):
    def steer(run):
        with pytest.warns(RuntimeWarning, match=cause):
            detour(run)
        assert "total" not in run.tracked

    watched = cell(code, tmp_path, steer, paused=True)
    assert_same_weights(watched["model"], cell(code, tmp_path)["model"])


def test_a_counter_that_follows_hidden_state_is_named_when_it_differs(tmp_path):
    def steer(run):
        run.advance(4), run.rewind(0)
        with pytest.warns(RuntimeWarning, match="`total` is 4, and the first time it was 0"):
            run.advance(1)

    code = loop_with("total, draw = 0, itertools.count().__next__", "total += draw()")
    cell(code, tmp_path, steer, paused=True)


OWN_FOR = """
    with watch() as run:
        for epoch in {}:
            for x, y in run.batches(data):
                run.log(loss=step_on(x, y))
            result = [epoch]
"""
LAPS = ["range(4)", "np.arange(4)", "dict.fromkeys(range(4))"]


@pytest.mark.parametrize("laps", LAPS)
def test_around_run_batches_a_for_rewinds_within_its_lap_and_further_back_rolls_back(
    laps, tmp_path
):
    def within(run):
        run.advance(16), run.rewind(13), run.set_lr(1e-5), run.advance(5), run.undo()
        with pytest.raises(tw.CommandError, match=r"run\.epochs"):
            run.rewind(11)
        assert len(run.try_out("lr", [1e-3, 1e-3], steps=20)) == 2 and run.progress.step <= 18
        run.undo()

    def further(run):
        with pytest.warns(RuntimeWarning, match=r"roll-back.*run\.epochs"):
            detour(run)

    code = OWN_FOR.format(laps)
    assert_same(cell(code, tmp_path, within, paused=True), cell(code, tmp_path))
    run = cell(code, tmp_path, further, paused=True)["run"]
    assert run.progress.step == 24 and "roll_back" in kinds(run)


@pytest.mark.parametrize("laps", LAPS)
def test_such_a_loop_is_refused_a_resume_until_it_has_run_epochs(laps, tmp_path):
    options, code = {"folder": tmp_path / "run", "if_exists": "resume"}, OWN_FOR.format(laps)
    with pytest.warns(RuntimeWarning, match=r"resume would not be exact.*run\.epochs"):
        cell(code, tmp_path, lambda run: (run.advance(15), run.stop()), paused=True, **options)
    with pytest.raises(tw.FolderError, match=r"run\.epochs"):
        cell(code, tmp_path, **options)
    resumed = cell(OWN_FOR.format("run.epochs(4)"), tmp_path, **options)
    assert_same(resumed, cell(code, tmp_path))
    assert [row["epoch"] for row in resumed["run"].history.epochs] == [3, 4]


def test_a_run_that_is_entered_in_an_except_or_by_a_stack_in_a_for_goes_back(tmp_path):
    code = """
        import contextlib
        for fold in range(2):
            try:
                raise KeyError
            except KeyError:
                with contextlib.ExitStack() as stack:
                    run, asked = stack.enter_context(watch()), False
                    for epoch in run.epochs(2):
                        for x, y in run.batches(data):
                            run.log(loss=step_on(x, y))
                            if hasattr(run, "rewind") and run.progress.step == 9 and not asked:
                                asked = True
                                run.rewind(2), run.resume()
    """
    watched = cell(code, tmp_path, name="asks")
    assert_same(watched, cell(code, tmp_path))
    assert [(x.progress.step, len(x.branches)) for x in watched["runs"]] == [(12, 1)] * 2


@pytest.mark.parametrize("outer", ["run.epochs(3)", "range(3)"])
def test_steps_within_epochs_pause_where_they_were_sent_or_are_refused(outer, tmp_path):
    def steer(run):
        run.advance(14)
        with contextlib.suppress(tw.CommandError) if "range" in outer else contextlib.nullcontext():
            run.rewind(10), run.advance(4), run.rewind(7)
        step = run.progress.step
        assert (run.state, step) == ("paused", 10 if "range" in outer else 7) or step == 14
        run.try_out("lr", [1e-3, 1e-3], steps=12), run.undo()
        assert (run.state, run.progress.step) == ("paused", step)

    code = f"""
        with watch() as run:
            for epoch in {outer}:
                for step in run.steps(10):
                    run.log(loss=step_on(X + epoch + step, Y))
    """
    assert_same(cell(code, tmp_path, steer, paused=True), cell(code, tmp_path))


def test_a_trial_is_refused_while_the_loop_saves_files_without_asking(tmp_path):
    def steer(run):
        run.advance(2)
        with pytest.raises(tw.CommandError, match=r"calls save.*run\.in_trial"):
            run.try_out("lr", [1e-3, 50.0], steps=3)

    def tried(run):
        run.advance(2), run.try_out("lr", [1e-2, 50.0], steps=3)
        assert not run.in_trial and space["saved"] == 2 and (tmp_path / "own.pt").exists()

    saving = "torch.save(model.state_dict(), home / 'own.pt')"
    cell(loop_with("", saving), tmp_path, steer, paused=True)
    code = loop_with("saved = 0", f"if not run.in_trial: {saving}; saved += 1")
    cell(code, tmp_path, tried, space := {}, paused=True)
    cell(
        loop_with("", "", saving),
        tmp_path,
        lambda run: run.try_out("lr", [0.1, 0.2], steps=2),
        paused=True,
    )


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 3:
            self.after.step()


@pytest.mark.parametrize("kind", ["watch", "Trainer"])
def test_a_scheduler_within_a_scheduler_goes_on_after_an_undo_and_a_resume(kind, tmp_path):
    def start(**options):
        model, data = network(), loader(96)
        optimizer = adam(model)
        scheduler = WarmUp(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

        def train(run):
            for _ in run.epochs(4):
                for x, y in run.batches(data):
                    run.log(loss=step_on(model, optimizer, x, y)), scheduler.step()

        if kind == "watch":
            return tw.watch(optimizer, model=model, **options).start(train)
        own = {"epochs": 4, "scheduler": tw.Schedule(scheduler, "step")}
        return tw.Trainer(model, optimizer, cross_entropy).start(data, **own, **options)

    expected, run = start().wait(), start(paused=True, folder=tmp_path)
    detour(run), run.advance(8), run.stop(), run.wait()
    run = start(folder=tmp_path, if_exists="resume").wait()
    assert run.history["lr"].values.tolist() == expected.history["lr"].values.tolist()
    assert run.history["lr"].values[-1] < 2e-3


@pytest.mark.parametrize(
    "epochs",
    [
        "run.epochs(9)",
        "tqdm(run.epochs(9), disable=True)",
        "(bar := tqdm(run.epochs(9), disable=True))",
    ],
)
def test_after_early_stopping_the_same_cell_leaves_what_it_left_the_first_time(epochs, tmp_path):
    code = f"""
        best, weights = math.inf, None
        with watch() as run:
            for epoch in {epochs}:
                for x, y in run.batches(data):
                    run.log(loss=(loss := step_on(x, y)))
                if epoch == 2:
                    stopped = True
                    break
                best, weights = loss.item(), copy.deepcopy(model.state_dict())
            model.load_state_dict(weights)
        result = [best, epoch, stopped, loss.item()]
    """
    options = {"folder": tmp_path / "run", "if_exists": "resume", "state": ["weights"]}
    first = cell(code, tmp_path, **options)
    assert_same(again := cell(code, tmp_path, **options), first)
    assert (again["run"].state, again["run"].progress.step) == ("finished", 18)


def test_a_textbook_gan_goes_back_without_a_word(tmp_path):
    code = """
        maker, judge = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        model = torch.nn.ModuleList([maker, judge])
        optimizer = own, rival = adam(maker), adam(judge)
        real, fake = torch.ones(16, 1), torch.zeros(16, 1)
        with watch() as run:
            for epoch in run.epochs(4):
                for x, _ in run.batches(data):
                    made = maker(torch.randn(16, 4))
                    rival.zero_grad()
                    F.binary_cross_entropy_with_logits(judge(x), real).backward()
                    F.binary_cross_entropy_with_logits(judge(made.detach()), fake).backward()
                    rival.step()
                    own.zero_grad()
                    (loss := F.binary_cross_entropy_with_logits(judge(made), real)).backward()
                    own.step()
                    run.log(loss=loss)
    """
    assert_same(cell(code, tmp_path, detour, paused=True), cell(code, tmp_path))


def test_bad_state_is_refused_by_name_before_the_first_step(tmp_path):
    code = loop_with("noise = iter(range(99))", "next(noise)")
    with pytest.raises(ValueError, match="names 'nose', but the loop has no such variable"):
        cell(code, tmp_path, state=["nose"])
    with pytest.raises(tw.FolderError, match=r"cannot hold `noise`.*range_iterator"):
        cell(code, tmp_path, state=["noise"], folder=tmp_path / "run")


def test_what_a_file_cannot_hold_later_on_is_named_then_and_at_the_resume(tmp_path):
    code = loop_with("kept = []", "kept.append(range(i))")
    options = {"folder": tmp_path / "run", "if_exists": "resume", "state": ["kept"]}
    with pytest.warns(RuntimeWarning, match="a part of `kept`.* range"):
        cell(code, tmp_path, **options)
    with pytest.warns(RuntimeWarning, match="could not hold all of `kept`"):
        cell(code, tmp_path, **options)


def test_a_large_attribute_of_the_model_is_named_and_can_be_listed(tmp_path):
    def steer(run):
        with pytest.warns(RuntimeWarning, match=re.escape('state=["model.bank"]')):
            detour(run)

    code = loop_with(
        "model.bank = torch.zeros(3 * 2**20)",
        "model.bank[i] += 1",
        "result = model.bank[:6].tolist()",
    )
    cell(code, tmp_path, steer, paused=True)
    watched = cell(code, tmp_path, detour, paused=True, state=["model.bank"])
    assert_same(watched, cell(code, tmp_path))


# Each has the name to be told, what comes before the loop, and a line of its body.
OUT_OF_SIGHT = {
    "a count that a state_dict leaves out": (
        "average.count",
        """class Average:
            total = count = 0
            def add(self, x): self.count += 1; self.total += x / self.count
            def state_dict(self): return {"total": self.total}
            def load_state_dict(self, state): self.total = state["total"]
        average = Average(); average.add(0)""",
        "average.add(loss.item()); last = average.total",
    ),
    "an attribute of a class": (
        "Counts.step",
        "class Counts: step = 0",
        "Counts.step += 1; last = Counts.step",
    ),
    "an attribute of a module": (
        "config.step",
        "import types; config = types.ModuleType('config'); config.step = 0",
        "config.step += 1; last = config.step",
    ),
}


@pytest.mark.parametrize("case", OUT_OF_SIGHT)
def test_an_attribute_that_its_owner_does_not_show_is_named_and_can_be_listed(case, tmp_path):
    name, before, body = OUT_OF_SIGHT[case]
    code = loop_with(before, body, "result = [last]")
    assert cell(code, tmp_path, name="unlisted")["runs"][0].untracked == (name,)
    assert_same(cell(code, tmp_path, detour, paused=True, state=[name]), cell(code, tmp_path))


def test_a_scheduler_that_the_loop_makes_later_is_gone_after_an_undo(tmp_path):
    make = "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
    body = f"later and later.step(); later = {make} if (epoch, i) == (1, 0) else later"
    code = loop_with("later = None", body)
    assert_same(cell(code, tmp_path, detour, paused=True), cell(code, tmp_path))


def test_listed_data_that_the_loop_shuffles_goes_back_without_a_doubt(tmp_path):
    code = """
        batches = list(data)
        with watch() as run:
            for epoch in run.epochs(4):
                random.shuffle(batches)
                for x, y in run.batches(batches):
                    run.log(loss=step_on(x, y))
    """
    assert_same(cell(code, tmp_path, detour, paused=True, state=["batches"]), cell(code, tmp_path))


def test_lbfgs_goes_back_without_a_doubt(tmp_path):
    code = """
        optimizer = torch.optim.LBFGS(model.parameters(), 0.05, max_iter=2)
        def closure():
            optimizer.zero_grad(), (loss := F.cross_entropy(model(X), Y)).backward()
            return loss
        with watch() as run:
            for step in run.steps(18):
                run.log(loss=optimizer.step(closure))
    """
    assert_same(cell(code, tmp_path, detour, paused=True), cell(code, tmp_path))


TWO_LOOPS = """
    def train(run, steps, anchor):
        for step in run.steps(steps):
            run.log(loss=step_on(X + anchor, Y))

    with watch() as run:
        train(run, 3, 0)
        anchor = next(model.parameters()).detach().mean()
        train(run, 16, anchor)
"""


def test_what_is_made_between_two_loops_is_named_and_once_listed_resumes_exactly(tmp_path):
    def steer(run):
        detour(run), run.advance(5), copy_as_killed(run, tmp_path / "one", tmp_path / "two")

    assert cell(TWO_LOOPS, tmp_path, name="unlisted")["runs"][0].untracked == ("anchor",)
    plain, options = cell(TWO_LOOPS, tmp_path), {"state": ["anchor"], "if_exists": "resume"}
    home = tmp_path / "one"
    assert_same(cell(TWO_LOOPS, home, steer, paused=True, folder=home / "run", **options), plain)
    assert_same(cell(TWO_LOOPS, tmp_path, folder=tmp_path / "two/run", **options), plain)


@pytest.mark.parametrize("step", [2, 4, 7])
def test_after_the_end_a_rewind_reaches_either_of_two_loops(step):
    def start():
        model = network()
        optimizer = adam(model)

        def train(run):
            for _ in run.steps(4):
                run.log(loss=step_on(model, optimizer))
            for _ in run.steps(6):
                run.log(loss=step_on(model, optimizer, 2 * X))

        return model, tw.watch(optimizer, model=model).start(train).wait()

    (expected, _), (model, run) = start(), start()
    run.rewind(step)
    assert (run.state, run.progress.step) == ("paused", step)
    run.resume()
    assert run.wait().progress.step == 10
    assert_same_weights(model, expected)
