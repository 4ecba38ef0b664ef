"""Small models, small data and the plain PyTorch loop that the tests compare with."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def blobs(count=100, seed=0):
    """Three classes in eight dimensions."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % 3
    return torch.randn(count, 8, generator=generator) + 2 * nn.functional.one_hot(y, 8), y


def loader(count=100, batch_size=16, **options):
    """Seven shuffled batches, the last one short."""
    return DataLoader(TensorDataset(*blobs(count)), batch_size, shuffle=True, **options)


def network(seed=0):
    """It has dropout and BatchNorm, and leaves the global generator seeded."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    )


def adam(model, lr=1e-2):
    return torch.optim.Adam(model.parameters(), lr)


def trainer(optimizer=adam, **options):
    model = network()
    return tw.Trainer(model, optimizer(model), nn.CrossEntropyLoss(), **options)


def plain_loop(data, epochs, *, optimizer=adam, before_step=None):
    """Train ``network()``. ``before_step(step, optimizer)`` runs after ``step`` updates."""
    model = network()
    opt, losses = optimizer(model), []
    for _ in range(epochs):
        for x, y in data:
            if before_step:
                before_step(len(losses), opt)
            opt.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            losses.append(loss.item())
    return model, losses


class Counted:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return enumerate(self.data)

    def __len__(self):
        return len(self.data)


class Unwatched:
    """Stands in for the run, in the same loop with nothing of ours."""

    epochs = steps = staticmethod(range)
    batches = phases = staticmethod(iter)
    in_trial = False

    def enumerate(self, data):
        return Counted(data)

    def log(self, *values, **named):
        pass


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_same_weights(one, other):
    """Bit for bit. Each is a model or its ``weights``."""
    one, other = (weights(each) if isinstance(each, nn.Module) else each for each in (one, other))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def hooks(**functions):
    """A callback from functions of the context: ``hooks(on_epoch_end=print)``."""
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return type("Hooks", (tw.Callback,), methods)()


def batches(count=96, size=16):
    """A list of batches, which is the same in every epoch."""
    x, y = blobs(count)
    return list(zip(x.clone().split(size), y.split(size), strict=True))


def rates(run):
    return run.history["lr"].values.tolist()


def kinds(run):
    return [event["kind"] for event in run.events]


def snapshots_of(run):
    (keeper,) = [each for each in run._link._loop.plugins.members if hasattr(each, "store")]
    return keeper.store.kept
