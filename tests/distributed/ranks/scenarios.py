"""Runs on two ranks under torchrun. Each scenario leaves what it saw for the tests to judge."""

import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchmetrics
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainwidget as tw
from tests.support import blobs, loader, network, wait_until, weights
from trainwidget.loop.ranks import peers

SHORT_TIMEOUT = 4


def smooth_network():
    """Without dropout or BatchNorm, which see only one rank's batch."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def trainer_of(model, loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return tw.Trainer(model, optimizer, loss or nn.CrossEntropyLoss(), **options)


def outcome(run):
    curves = {name: torch.tensor(series.values) for name, series in run.history.items()}
    return {"weights": weights(run.model), "curves": curves, "events": run.events}


def shuffled_loader(count, size):
    return DataLoader(TensorDataset(*blobs(count)), size, shuffle=True)


# 99 samples leave rank 1 without a last batch; 107 leave it a short one.
FORMS = {
    "pair": lambda size: blobs(99),
    "uneven pair": lambda size: blobs(107),
    "loader": lambda size: shuffled_loader(99, size),
    "list": lambda size: list(DataLoader(TensorDataset(*blobs(99)), size)),
}
VARIANTS = {
    **{form: (form, {}) for form in FORMS},
    "accumulating": ("uneven pair", {"accumulate": 3, "clip_norm": 0.5}),
    "summed": ("pair", {"loss": nn.CrossEntropyLoss(reduction="sum"), "clip_norm": 1.0}),
}


def steered(variant, batch_size):
    form, options = VARIANTS[variant]
    model = smooth_network()
    metrics = {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
    phases = [tw.Phase("head", epochs=2, trainable=[model[2]]), tw.Phase("all", epochs=2)]
    run = trainer_of(model, metrics=metrics, **options).fit(
        FORMS[form](batch_size),
        blobs(37, seed=1),
        phases=phases,
        batch_size=batch_size,
        replay=[tw.at(2).set_lr(0.03), tw.at(5).next_phase()],
        show=False,
    )
    return {**outcome(run), "epochs": run.history.epochs}


def doubled_batch(folder, rank):
    return {variant: steered(variant, 8) for variant in VARIANTS}


def plain_ddp(folder, rank):
    x, y = blobs(96)
    model = network()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        for inputs, targets in list(zip(x.split(8), y.split(8), strict=True))[rank::2]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(wrapped(inputs), targets).backward()
            optimizer.step()
    run = trainer_of(network()).fit((x, y), epochs=2, batch_size=8, shuffle=False, show=False)
    return {"plain": weights(model), "ours": weights(run.model)}


def coverage(folder, rank):
    seen = []

    def forward(model, batch):
        seen.append(batch[2].tolist())
        return {"output": model(batch[0]), "target": batch[1]}

    dataset = TensorDataset(*blobs(33), torch.arange(33))
    data = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))
    run = trainer_of(smooth_network(), forward=forward).fit(data, epochs=2, show=False)
    return {"seen": seen, "steps": run.progress.step}


def by_hand(folder, rank):
    model = network()
    phases = [tw.Phase("head", epochs=50, trainable=[model[4]]), tw.Phase("all", epochs=3)]
    run = trainer_of(model).start(loader(), blobs(30), phases=phases, paused=True, show=False)
    if rank == 0:
        run.advance(3)
        run.set_lr(0.05)
        run.find_lr()
        run.advance(2)
        run.next_phase()
        run.advance(3)
        run.set_lr(0.7)
        run.advance(2)
        run.undo()
        run.rewind(7)
        run.predict(blobs(5)[0])
        run.add_phase(tw.Phase("more", epochs=1, trainable=[model[0]]))
        run.resume()
    run.wait()
    model = network()
    phases = [tw.Phase("head", epochs=50, trainable=[model[4]]), tw.Phase("all", epochs=3)]
    again = trainer_of(model).fit(loader(), blobs(30), phases=phases, replay=run.events, show=False)
    return {"steered": outcome(run), "replayed": outcome(again)}


def while_running(folder, rank):
    run = trainer_of(network()).start(blobs(), phases=[tw.Phase("on")], seed=0, show=False)
    if rank == 0:
        for lr in (0.01, 0.02, 0.03):
            step = run.progress.step
            wait_until(lambda: run.progress.step > step)  # noqa: B023
            run.set_lr(lr)
        run.stop()
    return outcome(run.wait())


def callback_on_one_rank(folder, rank):
    class Stop(tw.Callback):
        def on_batch_end(self, context):
            if context.progress.step == 5:
                context.run.stop()

    trainer = trainer_of(network(), callbacks=[] if rank else [Stop()])
    run = trainer.fit(blobs(), epochs=50, show=False)
    return run.state, run.progress.step


def rescued(folder, rank):
    wreck = [tw.at(12).set_lr(1e4)]
    run = trainer_of(network()).fit(blobs(), epochs=15, rescue=True, replay=wreck, show=False)
    return outcome(run)


def resumed(folder, rank):
    def fit(**options):
        run = trainer_of(network()).fit(
            loader(), blobs(30), epochs=3, seed=3, show=False, **options
        )
        return outcome(run)

    fit(folder=folder / "run", replay=[tw.at(6).stop()])
    return {"resumed": fit(folder=folder / "run", if_exists="resume"), "unbroken": fit()}


def unused_parameters(folder, rank):
    model = smooth_network()
    model.register_parameter("spare", nn.Parameter(torch.ones(2)))
    trainer = tw.Trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss())
    return outcome(trainer.fit(blobs(), epochs=12, show=False))


def nan_on_one_rank(folder, rank):
    x, y = blobs(64)
    x[27] = torch.nan  # in rank 1's second batch
    run = trainer_of(network()).start((x, y), epochs=1, batch_size=8, shuffle=False, show=False)
    wait_until(lambda: run.state == "failed")
    return type(run.error).__name__, run.progress.step, weights(run.model)


def error_on_one_rank(folder, rank):
    def forward(model, batch):
        if rank == 1 and trainer.run.progress.step == 3:
            raise KeyError("only here")
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    trainer = trainer_of(network(), forward=forward)
    run = trainer.start(blobs(), epochs=9, show=False)
    wait_until(lambda: run.state == "failed")
    dist.barrier()  # both processes are still there
    return type(run.error).__name__


def long_pause(folder, rank):
    dist.barrier()
    peers.TIMEOUT = timedelta(seconds=SHORT_TIMEOUT)
    run = trainer_of(network()).start(blobs(), epochs=2, paused=True, show=False)
    if rank == 0:
        paused_at = time.monotonic()
        wait_until(lambda: time.monotonic() - paused_at > SHORT_TIMEOUT * 1.2)
        run.resume()
    return run.wait().state


SCENARIOS = [
    doubled_batch,
    plain_ddp,
    coverage,
    by_hand,
    while_running,
    callback_on_one_rank,
    rescued,
    resumed,
    unused_parameters,
    nan_on_one_rank,
    error_on_one_rank,
    long_pause,
]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for scenario in SCENARIOS:
        rank = dist.get_rank() if dist.is_initialized() else None
        result = scenario(folder, rank)
        torch.save(result, folder / f"{scenario.__name__}-{dist.get_rank()}.pt")
