"""A job in each kind of loop. Each returns a run that is paused at its start."""

import logging
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import trainwidget as tw


class Slow(Dataset):
    def __init__(self, job):
        self.x, self.y, self.delay = *job.train, job.delay

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        time.sleep(self.delay)
        return self.x[row], self.y[row]


def samples(job):
    return Slow(job) if job.delay else TensorDataset(*job.train)


def loaders(job):
    valid = DataLoader(TensorDataset(*job.valid), 128)
    return DataLoader(samples(job), job.batch, shuffle=job.shuffle), valid


def steps_of(job):
    return job.epochs * (len(job.train[0]) // job.batch) // job.accumulate


def trainer(job):
    optimizer, scheduler = job.ready()
    made = tw.Trainer(job.model, optimizer, job.loss, accumulate=job.accumulate, clip_norm=job.clip)
    schedule = scheduler and tw.Schedule(scheduler, "step")
    options = {"epochs": job.epochs, "scheduler": schedule, "paused": True, "show": False}
    return made.start(*loaders(job), **options)


def _watched(job, batches_of):
    (optimizer, scheduler), model = job.ready(), job.model
    train_loader, valid_loader = loaders(job)

    def validate(run):
        model.train(model.training and not job.validates_in_eval)
        with torch.no_grad():
            for x, y in valid_loader:
                run.log({"valid/loss": job.loss(model(x), y)}, count=len(x))
        if job.trains_again:
            model.train()

    def learn(run, index, x, y):
        if job.clears == "first" and index % job.accumulate == 0:
            optimizer.zero_grad()
        loss = job.loss(model(x), y)
        (loss / job.accumulate).backward()
        if (index + 1) % job.accumulate == 0:
            if job.clears == "between":
                optimizer.zero_grad()
            if job.clip:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            optimizer.step()
            if job.clears == "last":
                optimizer.zero_grad(set_to_none=False)
            if scheduler:
                scheduler.step()
        run.log(loss=loss)

    loop = batches_of(job, train_loader, learn, validate)
    return tw.watch(optimizer, model=model, paused=True, show=False).start(loop)


def _by_batches(job, train_loader, learn, validate):
    def loop(run):
        for _ in run.epochs(job.epochs):
            for index, (x, y) in enumerate(run.batches(train_loader)):
                learn(run, index, x, y)
            validate(run)

    return loop


def _by_itself(job, train_loader, learn, validate):
    def loop(run):
        for _ in range(job.epochs):
            for index, (x, y) in enumerate(train_loader):
                learn(run, index, x, y)
            validate(run)

    return loop


def _by_steps(job, train_loader, learn, validate):
    (x_train, y_train), each = job.train, len(job.train[0]) // job.batch

    def loop(run):
        for step in run.steps(job.epochs * each):
            in_order = torch.arange(job.batch) + step % each * job.batch
            rows = torch.randint(len(x_train), (job.batch,)) if job.shuffle else in_order
            if job.delay:  # even sleep(0) gives the core away
                time.sleep(job.delay * job.batch)
            learn(run, step, x_train[rows], y_train[rows])
            if step % each == each - 1:
                validate(run)

    return loop


def lightning(job):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    optimizer, scheduler = job.ready()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.model

        def training_step(self, batch):
            return job.loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}] * bool(scheduler)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    made = lightning.Trainer(
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.clip,
        accelerator="cpu",
        **dict.fromkeys(quiet, False),
    )
    return tw.lightning.start(made, Module(), *loaders(job), paused=True, show=False)


def hugging_face(job):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = job.model

        def forward(self, x, labels):
            return {"loss": job.loss(scores := self.net(x), labels), "logits": scores}

    def collate(pairs):
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(pairs), strict=True))

    optimizer, scheduler = job.ready()
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        num_train_epochs=job.epochs,
        per_device_train_batch_size=job.batch,
        per_device_eval_batch_size=128,
        gradient_accumulation_steps=job.accumulate,
        max_grad_norm=job.clip or 0,
        lr_scheduler_type="constant",
        eval_strategy="epoch",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    parts = Model(), arguments, collate, samples(job), TensorDataset(*job.valid)
    made = transformers.Trainer(*parts, optimizers=(optimizer, scheduler))
    made.remove_callback(transformers.PrinterCallback)
    return tw.transformers.start(made, paused=True, show=False)


OWN = {
    "run.batches": lambda job: _watched(job, _by_batches),
    "run.steps": lambda job: _watched(job, _by_steps),
    "run.log alone": lambda job: _watched(job, _by_itself),
}
LOOPS = {"Trainer": trainer, **OWN, "Lightning": lightning, "Hugging Face": hugging_face}


def trained(job, loop, *, ends):
    """To its end, or to a pause shortly before. An alarm may pause it sooner."""
    run = LOOPS[loop](job)
    run.advance(steps_of(job) * 9 // 10)
    while ends and run.state == "paused":
        run.advance(10**6)
    return run
