import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.integrations.loops import Script, halving, hooks_of
from tests.support import adam, assert_same_weights, blobs, loader, network, plain_loop


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=18)


def two_groups(model):
    groups = [{"params": model[0].parameters(), "lr": 0.025}, {"params": model[1:].parameters()}]
    return torch.optim.SGD(groups, 0.1)


@pytest.mark.parametrize("scheduler", [None, halving, one_cycle])
def test_untouched_it_ends_with_the_weights_and_random_state_of_the_unwatched_loop(scheduler):
    plain = Script(scheduler=scheduler)()
    drawn = torch.rand(3)
    watched = Script(scheduler=scheduler).watched(knobs=["dropout", "momentum"])
    assert torch.equal(torch.rand(3), drawn)
    assert_same_weights(watched.model, plain.model)
    assert watched.run.history["train/loss"].values.tolist() == plain.losses
    assert watched.run.state == "finished"


def test_a_rate_set_at_step_n_equals_a_plain_loop_that_sets_it_there():
    def by_hand(step, optimizer):
        if step == 5:
            optimizer.param_groups[0]["lr"] = 3e-3

    plain, _ = plain_loop(loader(96), 3, before_step=by_hand)
    watched = Script().watched(replay=[tw.at(5).set_lr(3e-3)])
    assert_same_weights(watched.model, plain)
    assert watched.optimizer.param_groups[0]["lr"] == 1e-2


def test_a_typed_rate_is_exact_and_follows_a_scheduler_that_never_sees_it():
    # The scheduler halves its rate after the log of step 4, at which the rate is typed.
    watched = Script(scheduler=halving).watched(replay=[tw.at(4).set_lr(0.3)])
    assert watched.run.history["lr"].values.tolist() == [0.01] * 4 + [
        0.3 / 2 ** (step // 4) for step in range(14)
    ]
    assert watched.scheduler.state_dict() == Script(scheduler=halving)().scheduler.state_dict()


def test_groups_keep_their_ratios_or_take_a_rate_each():
    script, used = Script(1, optimizer=two_groups), []
    replay = [tw.at(1).set_lr(0.4), tw.at(2).set_lr([0.5, 0.2])]
    with script.watch(replay=replay) as run:
        script.optimizer.register_step_pre_hook(
            lambda optimizer, *_: used.append([group["lr"] for group in optimizer.param_groups])
        )
        with pytest.raises(ValueError, match="2 parameter groups"):
            run.set_lr([1, 2, 3])
        script(run)
    assert used[:3] == [[0.025, 0.1], [0.1, 0.4], [0.5, 0.2]]


def test_a_rate_set_from_the_loop_applies_to_the_very_next_step():
    def each(run, batch):
        if batch == 2:
            run.set_lr(0.5)
            assert run.lr == 0.5

    run = Script(1, each=each).watched().run
    assert run.history["lr"].values.tolist() == [0.01, 0.01, 0.5, 0.5, 0.5, 0.5]
    assert run.as_code() == "replay=[]"  # the loop's own code will do it again


def test_a_tensor_rate_is_steered_in_place():
    rate = torch.tensor(0.25)
    watched = Script(1, optimizer=lambda model: adam(model, rate))
    watched.watched(replay=[tw.at(0).set_lr(0.125)])
    assert watched.optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.25
    plain = Script(1, optimizer=lambda model: adam(model, torch.tensor(0.125)))()
    assert_same_weights(watched.model, plain.model)


def scaled(run, model, optimizer, scaler):
    for index, (x, y) in enumerate(loader(96)):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        scaler.scale(loss * (float("inf") if index == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if run:
            run.log(loss=loss)


@pytest.mark.parametrize("fused", [False, True])
def test_it_composes_with_a_gradient_scaler_that_skips_a_step(fused):
    def train(lr, **options):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), lr, fused=fused)
        if not options:
            scaled(None, model, optimizer, scaler)
            return model, None
        with tw.watch(optimizer, show=False, **options) as run:
            scaled(run, model, optimizer, scaler)
        if run.state == "stopped":
            scaled(None, model, optimizer, scaler)  # the scaler is still usable
        return model, run

    model, run = train(1.0, replay=[tw.at(0).set_lr(0.01)])
    assert_same_weights(model, train(0.01)[0])
    assert run.progress.step == (6 if fused else 5)
    assert train(0.01, replay=[tw.at(4).stop()])[1].progress.step == 4


def test_lbfgs_is_steered_through_its_closure():
    def train(lr, replay):
        torch.manual_seed(0)
        model, (x, y) = nn.Linear(8, 3), blobs()
        optimizer = torch.optim.LBFGS(model.parameters(), lr, max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            return loss

        with tw.watch(optimizer, show=False, replay=replay) as run:
            for _ in range(3):
                run.log(loss=optimizer.step(closure))
        assert run.progress.step == 3
        return model

    assert_same_weights(train(1.0, [tw.at(0).set_lr(0.1)]), train(0.1, None))


def test_a_step_that_calls_its_parents_counts_once():
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    two_groups(network())  # from now on the parent's step has hooks too
    watched = Script(1, optimizer=lambda model: Mine(model.parameters(), 1.0))
    watched.watched(replay=[tw.at(0).set_lr(0.1)])
    assert watched.run.history["lr"].values.tolist() == [0.1] * 6
    assert watched.optimizer.param_groups[0]["lr"] == 1.0


def test_an_error_inside_a_steered_step_leaves_the_optimizer_as_it_was():
    script = Script()
    with pytest.raises(ZeroDivisionError), script.watch() as run:
        run.set_lr(0.5)
        script.optimizer.step(lambda: 1 / 0)
    assert script.optimizer.param_groups[0]["lr"] == 0.01
    assert hooks_of(script.optimizer) == []


@pytest.mark.slow
def test_a_compiled_step_is_steered_and_is_not_compiled_again_and_again():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, script = [], Script(optimizer=lambda model: adam(model, torch.tensor(1.0)))
    script.optimizer.step = torch.compile(script.optimizer.step, backend=backend)
    run = script.watched(replay=[tw.at(0).set_lr(2**-6)]).run
    assert run.history["lr"].values.tolist() == [2**-6] * 18
    assert len(graphs) == 1
    plain = Script(optimizer=lambda model: adam(model, 2**-6))()
    assert script.losses == pytest.approx(plain.losses, rel=1e-3)


def test_a_watched_optimizer_can_be_copied():
    script = Script()
    with script.watch() as run:
        script(run)
        assert hooks_of(copy.deepcopy(script.optimizer)) == []


def gan(generator_lr, **options):
    """The critic takes two updates for each of the generator's."""
    torch.manual_seed(0)
    critic, generator = nn.Linear(2, 1), nn.Linear(2, 2)
    optimizers = {"critic": adam(critic), "generator": adam(generator, generator_lr)}
    with tw.watch(optimizers, show=False, **options) as run:
        for _ in range(3):
            for name, sign in (("critic", 1), ("critic", 1), ("generator", -1)):
                optimizers[name].zero_grad()
                (loss := sign * critic(generator(torch.randn(4, 2))).mean()).backward()
                optimizers[name].step()
                run.log({name: loss})
    return nn.ModuleList([critic, generator]), run


def test_each_of_several_optimizers_has_a_rate_of_its_own():
    models, run = gan(0.5, replay=[tw.at(0).set_knob("lr/generator", 0.02)])
    assert_same_weights(models, gan(0.02)[0])
    assert run.knobs == {"lr/generator": 0.02}
    assert run.history["lr"].values.tolist() == [0.01] * 6
    assert run.history["lr/generator"].values.tolist() == [0.02] * 3
    assert run.history["lr/generator"].steps.tolist() == [2, 4, 6]
    assert run.history["train/generator"].steps.tolist() == [2, 4, 6]
