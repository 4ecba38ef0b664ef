"""When things go wrong, the cause is named and the weights and the history are kept."""

import _thread
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    hooks,
    kinds,
    loader,
    network,
    plain_loop,
    trainer,
    wait_until,
)
from trainwidget.core.run import record_of

X, Y = blobs()


def start(train=(X, Y), valid=None, **options):
    return trainer().start(train, valid, **({} if "phases" in options else {"epochs": 1}) | options)


def phase(**options):
    return start(phases=[tw.Phase("a", **options)])


BAD_CALLS = {
    "epochs=0": lambda: start(epochs=0),
    "epochs=2.5": lambda: start(epochs=2.5),
    "one of epochs and phases": lambda: trainer().start((X, Y)),
    r"phases=\[\]": lambda: start(phases=[]),
    "name=''": lambda: tw.Phase(""),
    '"a": the name is repeated': lambda: start(phases=[tw.Phase("a"), tw.Phase("a")]),
    '"a": lr=-0.1': lambda: phase(lr=-0.1),
    '"a": lr=nan': lambda: phase(lr=float("nan")),
    "2 rates": lambda: phase(lr=[0.1, 0.2]),
    "train is empty": lambda: start((X[:0], Y[:0])),
    "valid is empty": lambda: start(valid=[]),
    "drop_last": lambda: start(DataLoader(TensorDataset(X, Y), 200, drop_last=True)),
    "different lengths, 100 and 99": lambda: start((X, Y[:99])),
    "train is NoneType": lambda: start(None),
    "not a regular array": lambda: start((X.numpy(), ["cat"] * 100)),
    "batch_size=0": lambda: start(batch_size=0),
    "none of the model's parameters": lambda: tw.Trainer(network(), adam(network()), nn.MSELoss()),
    "LBFGS": lambda: trainer(lambda model: torch.optim.LBFGS(model.parameters())),
    "loss is a class": lambda: tw.Trainer(model := network(), adam(model), nn.MSELoss),
    "accumulate=0": lambda: trainer(accumulate=0),
    "clip_norm=-1": lambda: trainer(clip_norm=-1),
    "precision='fp8'": lambda: trainer(precision="fp8"),
    "device='gpu'": lambda: trainer(device="gpu"),
    "metrics='f2'": lambda: trainer(metrics=["f2"]),
    "callbacks holds": lambda: trainer(callbacks=[print]),
    "Did you mean epochs": lambda: start(epoch=3),
    "validate_every=3": lambda: start(validate_every=3),
    "monitor='valid/accuracy' needs validation": lambda: start(monitor="valid/accuracy"),
    "monitor='f1' is not measured": lambda: start(monitor="f1"),
    "until='valid/loss' needs validation": lambda: start(until=tw.Plateau()),
    "scheduler belongs to a phase": lambda: start(phases=[tw.Phase("a")], scheduler="cosine"),
    "scheduler='square'": lambda: phase(scheduler="square"),
    "needs to know how long": lambda: phase(scheduler="cosine"),
    "warmup=5 is longer than its 4 steps": lambda: phase(epochs=1, warmup=5),
    "make 8 steps, but steps=9": lambda: phase(epochs=2, steps=9),
    "names 'head'": lambda: phase(trainable=["head"]),
    "not in the model": lambda: phase(trainable=[nn.Linear(1, 1)]),
    "no parameter is trainable": lambda: phase(trainable=[]),
    "replay holds 3": lambda: start(replay=[3]),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_argument_is_refused_at_the_call_by_name(words):
    with pytest.raises((TypeError, ValueError), match=words):
        BAD_CALLS[words]()
    assert tw.runs() == []


def test_an_error_in_the_model_fails_the_run_with_the_users_frames():
    expected, _ = plain_loop(batches()[:3], 1)
    steered, calls = trainer(), iter(range(3, -1, -1))

    def users_layer(module, inputs, output):
        1 / next(calls)

    steered.model[4].register_forward_hook(users_layer)
    with pytest.raises(ZeroDivisionError) as raised:
        steered.fit(batches(), phases=[tw.Phase("a", epochs=1, lr=1e-2)])
    run = steered.run
    assert (run.state, run.error, len(run.history["lr"])) == ("failed", raised.value, 3)
    assert_same_weights(run.model, expected)
    report = record_of(run).error_text
    assert ("users_layer" in report, report.count("File ")) == (True, 1)
    with pytest.raises(tw.CommandError, match="has failed"):
        run.add_epochs(1)


@pytest.mark.parametrize("fail", [lambda x: 1 / 0, lambda x: x.misspelt], ids=["any", "attribute"])
def test_a_failed_step_releases_its_graph_and_gradients(fail):
    outputs = []

    def forward(model, batch):
        output = model(batch[0])
        outputs.append(weakref.ref(output))
        return fail(output) if len(outputs) == 2 else output.sum()

    steered = trainer(forward=forward, accumulate=2)
    with pytest.raises((ZeroDivisionError, AttributeError)):
        steered.fit(batches(), epochs=1)
    gc.collect()
    assert [each() for each in outputs] == [None, None]
    assert all(each.grad is None for each in steered.model.parameters())


def poisoned():
    data = batches()
    data[2][0][0, 0] = float("nan")
    return data


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e9}], ids=["plain", "clipped"])
def test_a_nan_batch_fails_a_script_and_stays_out_of_weights_and_buffers(options):
    expected, _ = plain_loop(batches()[:2], 1)
    steered = trainer(**options)
    with pytest.raises(FloatingPointError, match=r"loss was not finite.*step 3"):
        steered.fit(poisoned(), epochs=1)
    assert_same_weights(steered.model, expected)


def test_a_nan_gradient_under_a_finite_loss_is_kept_out():
    def loss(output, target):
        return (output - output.detach()).abs().sqrt().sum()

    model = network()
    with pytest.raises(FloatingPointError, match="gradient was not finite"):
        tw.Trainer(model, adam(model), loss).fit(batches(), epochs=1)
    assert_same_weights(model, network())


@pytest.mark.parametrize("lr", [1e4, 1e10, 1e20, 1e30])
def test_an_absurd_rate_leaves_no_infinity_in_the_model(lr):
    steered = trainer(lambda model: torch.optim.SGD(model.parameters(), lr))
    with pytest.raises(FloatingPointError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loss exploded")
        steered.fit(blobs(), epochs=9)
    assert all(each.isfinite().all() for each in steered.model.state_dict().values())


def test_a_nan_batch_pauses_a_notebook_and_resume_leaves_it_out(attended):
    run = trainer().start(poisoned(), epochs=1)
    wait_until(lambda: run.state == "paused")
    assert (run.progress.step, kinds(run)) == (2, ["skip_batch"])
    assert "not finite" in run.summary()
    run.resume()
    assert run.wait().progress.step == 5
    assert all(each.isfinite().all() for each in run.model.state_dict().values())
    assert_same_weights(trainer().fit(poisoned(), epochs=1, replay=run.events).model, run.model)


def test_an_interrupt_pauses_fit_and_the_run_can_be_resumed():
    def interrupt(context):
        if context.progress.step == 3:
            _thread.interrupt_main()
            wait_until(lambda: context.run._link.mailbox.items)

    expected, _ = plain_loop(loader(), 2)
    steered = trainer(callbacks=[hooks(on_batch_end=interrupt)])
    with pytest.raises(KeyboardInterrupt):
        steered.fit(loader(), epochs=2)
    assert (steered.run.state, steered.run.progress.step) == ("paused", 3)
    steered.run.resume()
    assert_same_weights(steered.run.wait().model, expected)


def test_waiting_raises_where_it_could_never_return():
    endless = [tw.Phase("a", epochs=1), tw.Phase("b")]
    with pytest.raises(RuntimeError, match="no length"):
        trainer().fit(loader(), phases=endless)
    with pytest.raises(RuntimeError, match="paused=True"):
        trainer().fit(loader(), epochs=1, paused=True)
    assert tw.runs() == []
    run = trainer().start(loader(), phases=endless, paused=True)
    with pytest.raises(RuntimeError, match="is paused"):
        run.wait()
    run.resume()
    with pytest.raises(RuntimeError, match="no length"):
        run.wait()


@pytest.mark.parametrize("ending", ["finished", "stopped", "failed"])
def test_any_ending_puts_back_what_the_run_changed(ending):
    def end(context):
        if ending == "stopped":
            context.run.stop()
        assert ending != "failed"

    steered = trainer(callbacks=[hooks(on_epoch_end=end)])
    model, group = steered.model.eval(), dict(steered.optimizer.param_groups[0])
    model[0].bias.requires_grad_(False)
    head = tw.Phase("head", epochs=2, lr=0.1, scheduler="one_cycle", trainable=model[4])
    run = steered.start(loader(), phases=[head], replay=[tw.at(2).set_lr(0.01)])
    wait_until(lambda: run.state == ending)
    assert [each.requires_grad for each in model.parameters()] == [True, False, *[True] * 4]
    assert not any(each.training for each in model.modules())
    assert steered.optimizer.param_groups[0] == group
    assert steered.optimizer.state[model[4].bias]["step"] == run.progress.step
