"""What watching costs a plain loop, Lightning and transformers.Trainer. The target is 1.05×.

The plain loop and Lightning train the digits MLP, where overhead shows most. transformers.Trainer
trains a two-layer BERT of width 32 and logs every step. No page is attached. Every run of a loop,
watched or not, must end with the same weights.
"""

import gc
import logging
import tempfile
import warnings

import torch
from torch.nn.functional import cross_entropy

import trainwidget as tw

from .cases import digits, loaders, mlp
from .pairing import compare, report, spread, timed


def mlp_and_loader():
    torch.manual_seed(0)
    return mlp(), loaders()[0]


def plain(watched, length):
    """Each of these functions returns the model, and the call that trains it."""
    model, loader = mlp_and_loader()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def loop(run=None):
        for _ in run.epochs(5 * length) if run else range(5 * length):
            for inputs, labels in run.batches(loader) if run else loader:
                optimizer.zero_grad()
                loss = cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                if run:
                    run.log(loss=loss)

    def watched_loop():
        with tw.watch(optimizer, model=model, show=False) as run:
            loop(run)

    return model, watched_loop if watched else loop


def with_lightning(watched, length):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            loss = cross_entropy(self.network(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    module.network, loader = mlp_and_loader()
    trainer = lightning.Trainer(
        max_epochs=3 * length,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[tw.lightning.Watch(show=False)] if watched else [],
    )
    return module, lambda: trainer.fit(module, loader)


def with_transformers(watched, length):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=17, num_hidden_layers=2, num_labels=10, **sizes)
    model = transformers.BertForSequenceClassification(config)
    (pixels, labels), _ = digits()
    data = [{"input_ids": (16 * pixels[i, 24:40]).long(), "labels": labels[i]} for i in range(320)]
    options = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), num_train_epochs=length, warmup_steps=5, use_cpu=True, **options
    )
    callbacks = [tw.transformers.Watch(show=False)] if watched else []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return model, trainer.train


def ratios(case, rounds, length):
    expected = {}

    def seconds(watched):
        model, train = case(watched, length)
        taken, weights = timed(train)(), model.state_dict()
        torch.testing.assert_close(weights, expected.setdefault("weights", weights), rtol=0, atol=0)
        return taken

    seconds(False)
    gc.freeze()  # so that collecting before each run does not walk the libraries
    return compare(lambda: seconds(False), {"watched": lambda: seconds(True)}, rounds)["watched"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    loops = {"a plain loop in tw.watch": plain, "Lightning": with_lightning}
    loops["transformers.Trainer"] = with_transformers
    # The first steps of a run are recorded for the diagnosis, which a short run shows most.
    for title, length, rounds in (("A short run", 1, 15), ("Ten times as long", 10, 5)):
        spreads = {name: spread(ratios(loop, rounds, length), "×") for name, loop in loops.items()}
        report(f"{title}, watched against unwatched", spreads)
