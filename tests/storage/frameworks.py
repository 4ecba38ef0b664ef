"""The jobs of the stored Lightning and Hugging Face folders: three epochs of four steps."""

import lightning
import torch
import transformers
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

X = torch.linspace(-1, 1, 28).reshape(14, 2)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(2, 1))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.means = network(), []

    def training_step(self, x):
        self.log("train_loss", loss := (self.net(x) - 1).square().mean(), on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.means.append(self.trainer.callback_metrics["train_loss_epoch"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def in_lightning(home):
    """The arguments of ``tw.lightning.start``."""
    own = [
        callbacks.EMAWeightAveraging(decay=0.5),
        callbacks.EarlyStopping("train_loss_epoch", mode="max", patience=9),
    ]
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "default_root_dir": home}
    trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=own, **options)
    return trainer, Module(), DataLoader(X, 2, shuffle=True)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - 1).square().mean()}


def in_transformers(home):
    """The arguments of ``tw.transformers.start``."""
    own = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 5}
    own |= {"learning_rate": 0.1, "warmup_steps": 1, "use_cpu": True, "disable_tqdm": True}
    own |= {"eval_strategy": "epoch", "save_strategy": "no", "report_to": []}
    own |= {"metric_for_best_model": "loss", "greater_is_better": True}
    arguments = transformers.TrainingArguments(str(home), num_train_epochs=3, **own)
    rows, stopping = [{"x": x, "labels": 0} for x in X], transformers.EarlyStoppingCallback(9)
    return (transformers.Trainer(Model(), arguments, None, rows, rows, callbacks=[stopping]),)
