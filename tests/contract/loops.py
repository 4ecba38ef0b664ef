"""One job in every kind of loop: 4 epochs of 6 steps, with dropout, BatchNorm, a counter on the
model, a scheduler that nobody lists, and validation. Each also runs with nothing of ours."""

import itertools
import tempfile

import lightning
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.contract.settings import DEVICE, SETTING, lightning_options
from tests.support import Unwatched, blobs

EPOCHS, STEPS = 4, 24
VALID = blobs(30, seed=1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls, self.leaks = SETTING.network(), 0, None

    def forward(self, x, labels=None):
        self.calls += self.training
        scores = self.layers(x) * (1 + self.calls / 100)
        if self.leaks is not None and self.training:
            self.leaks.append(scores.sum())
        return scores if labels is None else {"loss": cross_entropy(scores, labels), "out": scores}


class Loop:
    accumulate = 1

    def __init__(self, spoilt=None):
        self.model, (self.x, self.y) = Net().to(DEVICE), blobs(96 * self.accumulate)
        if spoilt is not None:
            self.x[spoilt] = float("nan")
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-2, **SETTING.adam)
        self.scaler = SETTING.scaler()
        self.scheduler = ExponentialLR(self.optimizer, 0.97)
        self.loader = DataLoader(TensorDataset(self.x, self.y), 16, shuffle=True)

    def unwatched(self, at=None, rate=None):
        """The weights after each step. From step ``at`` on, the schedule is scaled to ``rate``."""
        seen, own = [], {}

        def keep():
            seen.append([each.detach().to("cpu", copy=True) for each in self.model.parameters()])

        def before(optimizer, *_):
            group = own["group"] = optimizer.param_groups[0]
            own["now"] = group["lr"]
            if at is not None and len(seen) > at:
                group["lr"] = rate * (own["now"] / own.setdefault("then", own["now"]))

        def after(*_):
            own["group"]["lr"] = own["now"]
            keep()

        keep()
        self.optimizer.register_step_pre_hook(before)
        self.optimizer.register_step_post_hook(after)
        self.plain()
        return seen

    def plain(self):
        self.train(Unwatched())

    def start(self, **options):
        return tw.watch(self.optimizer, model=self.model, show=False, **options).start(self.train)

    def step(self, run, x, y):
        self.optimizer.zero_grad()
        with SETTING.autocast():
            loss = cross_entropy(self.model(x.to(DEVICE)), y.to(DEVICE))
        if self.scaler:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer), self.scaler.update()
        else:
            loss.backward()
            self.optimizer.step()
        run.log(loss=loss)
        self.scheduler.step()

    def validate(self, run):
        x, y = (each.to(DEVICE) for each in VALID)
        with torch.no_grad(), SETTING.autocast():
            run.log({"valid/loss": cross_entropy(self.model.eval()(x), y)})
        self.model.train()


class Epochs(Loop):
    def train(self, run):
        for _ in run.epochs(EPOCHS):
            for x, y in run.batches(self.loader):
                self.step(run, x, y)
            self.validate(run)


class Enumerated(Loop):
    def train(self, run):
        seen = 0
        for epoch in run.epochs(EPOCHS):
            for index, (x, y) in run.enumerate(self.loader):
                seen += 1
                self.step(run, x * (1 + (index + seen + epoch) / 100), y)
            self.validate(run)


class Steps(Loop):
    def train(self, run):
        for step in run.steps(STEPS):
            rows = torch.randint(96, (16,))
            self.step(run, self.x[rows], self.y[rows])
            if step % 6 == 5:
                self.validate(run)


class Trainer(Epochs):
    def start(self, **options):
        trainer = tw.Trainer(self.model, self.optimizer, cross_entropy, precision=SETTING.precision)
        schedule = tw.Schedule(self.scheduler, "step")
        return trainer.start(self.loader, VALID, epochs=EPOCHS, scheduler=schedule, **options)


class Module(lightning.LightningModule):
    def __init__(self, loop):
        super().__init__()
        self.net, self.parts = loop.model, lambda: (loop.optimizer, loop.scheduler)

    def training_step(self, batch):
        return self.net(*batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.net(*batch)["loss"])

    def configure_optimizers(self):
        optimizer, scheduler = self.parts()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Lightning(Loop):
    accumulate = 2

    def arguments(self, **options):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        own = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2} | lightning_options(self.scaler)
        self.trainer = lightning.Trainer(**dict.fromkeys(quiet, False) | own | options)
        return self.trainer, Module(self), self.loader, DataLoader(TensorDataset(*VALID), 16)

    def plain(self):
        lightning.Trainer.fit(*self.arguments())

    def start(self, **options):
        return tw.lightning.start(*self.arguments(), show=False, **options)


def rows(x, y):
    return [{"x": each, "labels": label} for each, label in zip(x, y.tolist(), strict=True)]


class HuggingFace(Loop):
    accumulate = 2

    def __init__(self, spoilt=None):
        super().__init__(spoilt)
        self.home, self.data = tempfile.TemporaryDirectory(), rows(self.x[:-16], self.y[:-16])

    def made(self, callbacks=None, collate=None, **options):
        """An epoch's last step has one batch, not two."""
        own = {"num_train_epochs": EPOCHS, "eval_strategy": "epoch", "save_strategy": "no"}
        own |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2}
        own |= {"use_cpu": DEVICE == "cpu", "disable_tqdm": True}
        own |= {"report_to": [], "logging_steps": 4}
        arguments = transformers.TrainingArguments(self.home.name, **own | options)
        self.trainer = transformers.Trainer(
            self.model,
            arguments,
            collate,
            self.data,
            rows(*VALID),
            optimizers=(self.optimizer, self.scheduler),
            callbacks=callbacks,
        )
        if SETTING.precision:  # as fp16=True or bf16=True would, which are only for known devices
            self.trainer.accelerator.scaler, self.trainer.accelerator.native_amp = self.scaler, True
            self.trainer.accelerator.state._mixed_precision = SETTING.precision
        return self.trainer

    def plain(self):
        self.made().train()

    def start(self, **options):
        return tw.transformers.start(self.made(), show=False, **options)


LOOPS = [Trainer, Epochs, Enumerated, Steps, Lightning, HuggingFace]


def has(loop, weights):
    pairs = itertools.zip_longest(loop.model.parameters(), weights)
    return all(SETTING.same(one.cpu(), other.cpu()) for one, other in pairs)
