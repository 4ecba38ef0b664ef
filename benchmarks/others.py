"""The same training and the same metrics in other libraries, with their progress output off."""

import logging
import warnings

import lightning
from ignite import engine, metrics
from torch import nn

from .cases import Case, loaders, plain


def with_ignite(case: Case) -> None:
    (model, optimizer), (train, valid), loss = case.start(), loaders(), nn.CrossEntropyLoss()
    trainer = engine.create_supervised_trainer(
        model, optimizer, loss, output_transform=lambda x, y, out, value: (out, y, value.item())
    )
    metrics.Accuracy(output_transform=lambda output: output[:2]).attach(trainer, "accuracy")
    curve = []
    trainer.on(engine.Events.ITERATION_COMPLETED)(lambda: curve.append(trainer.state.output[2]))
    measures = {"loss": metrics.Loss(loss), "accuracy": metrics.Accuracy()}
    evaluator = engine.create_supervised_evaluator(model, measures)
    trainer.on(engine.Events.EPOCH_COMPLETED)(lambda: evaluator.run(valid))
    trainer.run(train, case.epochs)


class _Module(lightning.LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self.optimizer = case.start()

    def _measure(self, split: str, batch):
        x, y = batch
        output = self.model(x)
        loss = nn.functional.cross_entropy(output, y)
        accuracy = (output.argmax(1) == y).float().mean()
        self.log_dict({f"{split}_loss": loss, f"{split}_accuracy": accuracy}, on_epoch=True)
        return loss

    def training_step(self, batch):
        return self._measure("train", batch)

    def validation_step(self, batch):
        return self._measure("valid", batch)

    def configure_optimizers(self):
        return self.optimizer


def with_lightning(case: Case) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger")
    quiet = dict.fromkeys(off, False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=case.epochs, num_sanity_val_steps=0, **quiet
        )
        trainer.fit(_Module(case), *loaders())


def with_livelossplot(case: Case) -> None:
    """It redraws after each epoch. Call it in a notebook."""
    from livelossplot import PlotLosses

    plots = PlotLosses()

    def draw(row: dict) -> None:
        plots.update(row)
        plots.send()

    plain(case, draw)
