"""What users of a GPU do, where the CPU shows it too."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainwidget as tw
from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.support import Unwatched, adam, assert_same_weights, batches, blobs, kinds, network
from trainwidget.core.run import record_of

X, Y = blobs(16)


def scaled_loop(model, optimizer, accumulate, overflows):
    scaler = torch.amp.GradScaler("cpu")

    def loop(run):
        for index in run.steps(1000 * accumulate):
            factor = float("inf") if index // accumulate in overflows else 1.0
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(X), Y)
            scaler.scale(loss * factor / 16).backward()
            if (index + 1) % accumulate == 0:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            run.log(loss=loss)

    return loop


@pytest.mark.parametrize("overflows", [range(5), [0, 1, 2, 4, 5]])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_steps_that_a_scaler_skips_are_no_accumulation(accumulate, overflows):
    optimizer = adam(model := network())
    loop = scaled_loop(model, optimizer, accumulate, overflows)
    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(1)
    assert record_of(run).plan[0].steps >= 995
    run.advance(3)
    is_usual = accumulate == 1 and overflows == range(5)
    assert record_of(run).plan[0].steps == (1000 if is_usual else 995)
    run.cool_down(100), run.stop()
    assert next(each["steps"] for each in run.events if each["kind"] == "cool_down") == 100


def test_the_accumulation_is_known_after_a_resume_in_the_middle_of_a_pass(tmp_path):
    def started():
        optimizer = adam(model := network())

        def loop(run):
            for _ in run.epochs(2):
                for index, (x, y) in run.enumerate(batches(16 * 23)):
                    (loss := F.cross_entropy(model(x), y)).backward()
                    if index % 2 or index == 22:
                        optimizer.step(), optimizer.zero_grad()
                    run.log(loss=loss)

        options = {"folder": tmp_path / "run", "if_exists": "resume", "paused": True}
        return tw.watch(optimizer, model=model, **options).start(loop)

    for steps in (1, 4, 9):
        (run := started()).advance(steps)
        assert (record_of(run).plan[0].steps, run._loop.batches_a_step) == (24, 2)
        run.stop(), run.wait()


@pytest.mark.parametrize("bad", [[0], [0, 1, 2, 3]])
def test_a_rescue_leaves_out_the_first_batch_of_a_pass_and_gives_up_after_three(bad):
    optimizer, passes = adam(model := network()), [batches(), batches(), batches(), batches()]
    for index in bad:
        passes[2][index][0][0, 0] = float("nan")

    def loop(run):
        for epoch in run.epochs(4):
            for x, y in run.batches(passes[epoch]):
                (loss := F.cross_entropy(model(x), y)).backward()
                optimizer.step(), optimizer.zero_grad(), run.log(loss=loss)

    start = partial(tw.watch(optimizer, model=model, rescue=True).start, loop)
    if len(bad) == 1:
        assert (run := start().wait()).progress.step == 23 and kinds(run).count("drop_batch") == 1
    else:
        with pytest.warns(RuntimeWarning, match="not finite"):
            assert start().wait().state == "finished"


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(lambda x: self[2](self[1](x)), self[0](x), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_costs_a_diagnosis_no_check():
    def report(kind):
        torch.manual_seed(0)
        model = kind(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        run = tw.Trainer(model, adam(model, 1e-7), F.cross_entropy).fit(batches(), epochs=6)
        found = run.diagnose()
        return [each.kind for each in found], found.checked

    assert (found := report(Recomputed)) == report(nn.Sequential)
    assert found[0] == ["rate_too_low"]


def test_a_loss_outside_autocast_is_replayed_outside_it(monkeypatch):
    def as_on_cuda(real, *args):
        assert not torch.is_autocast_enabled("cpu"), "BCELoss is unsafe to autocast"
        return real(*args)

    real = torch._C._nn.binary_cross_entropy
    monkeypatch.setattr(torch._C._nn, "binary_cross_entropy", partial(as_on_cuda, real))
    optimizer = adam(model := nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()))

    def loop(run):
        for x, y in run.batches(batches() * 2):
            with torch.autocast("cpu", torch.bfloat16):
                output = model(x)
            (loss := nn.BCELoss()(output.float(), (y == 0).float()[:, None])).backward()
            optimizer.step(), optimizer.zero_grad(), run.log(loss=loss)

    (run := tw.watch(optimizer, model=model, paused=True).start(loop)).advance(8)
    assert len(run.find_lr().losses) > 10


class Overwritten(torch.Tensor):
    """What torch's CUDA builds make of a tensor whose memory a CUDA graph has taken back."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ != "__get__":  # its shape and the like can still be read
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
        return super().__torch_function__(func, types, args, kwargs)


class Graphed(nn.Sequential):
    """As with mode="reduce-overhead", a call overwrites the last one's output and the gradients."""

    def forward(self, x):
        for each in [*self.handed_out, *(p.grad for p in self.parameters() if p.grad is not None)]:
            each.__class__ = Overwritten
        type(self).handed_out = [super().forward(x)]
        return self.handed_out[0]


@pytest.mark.parametrize("is_ours", [False, True])
def test_outputs_and_gradients_that_cuda_graphs_have_overwritten_are_not_read(is_ours, tmp_path):
    def made():
        Graphed.handed_out = []
        optimizer = adam(model := Graphed(*network()))

        def loop(run):
            for _ in run.epochs(3):
                for x, y in run.batches(batches()):
                    optimizer.zero_grad()
                    (loss := F.cross_entropy(scores := model(x), y)).backward()
                    optimizer.step(), run.log(loss=loss)
                with torch.no_grad():
                    run.log(val_loss=F.cross_entropy(model.eval()(X), Y), rows=scores.shape[0])
                model.train()

        return model, optimizer, loop

    expected, _, loop = made()
    loop(Unwatched())
    model, optimizer, loop = made()
    if is_ours:
        trainer = tw.Trainer(model, optimizer, F.cross_entropy)
        run = trainer.start(batches(), (X, Y), epochs=3, paused=True, folder=tmp_path / "run")
    else:
        run = tw.watch(optimizer, model=model, paused=True, folder=tmp_path / "run").start(loop)
    for steps in (6, 5, 1):
        run.advance(steps), run.predict(X), run.set_lr(1e-4), run.advance(2), run.undo()
        assert not record_of(run).irreversible
    run.resume()
    assert_same_weights(run.wait().model, expected)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, 8])
def test_undo_with_quantized_weights(bits):
    bnb = pytest.importorskip("bitsandbytes")

    def started(**options):
        torch.manual_seed(0)
        kind = (
            bnb.nn.Linear4bit if bits == 4 else partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)
        )
        model = nn.Sequential(nn.Linear(8, 16), kind(16, 64), nn.Linear(64, 3)).to("cpu")
        return tw.Trainer(model, adam(model), F.cross_entropy).start(batches(), epochs=1, **options)

    expected, run = started().wait().model, started(paused=True)
    run.advance(2), run.set_lr(1e-4), run.advance(2), run.undo(), run.resume()
    assert_same_weights(run.wait().model, expected)
