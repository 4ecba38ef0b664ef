"""What each loop costs against itself with nothing of ours, in a script or with the dashboard live.

`python -m benchmarks.watching live` runs in JupyterLab in Chromium. All train on a dataset of the
user's own, which is read row by row, without validation. A small step is the digits MLP's, or under
transformers.Trainer that of a two-layer BERT of width 32. Every run must end with the same weights.
"""

import gc
import logging
import sys
import tempfile
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trainwidget as tw

from .cases import BATCH, digits, mlp, row_loaders
from .pairing import compare, report, spread, timed


def mlp_and_loader(is_slow):
    """A slow one takes about 10 ms a step."""
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Linear(64, 1408), nn.ReLU(), nn.Linear(1408, 1408), nn.Linear(1408, 10))
    return wide if is_slow else mlp(), row_loaders()[0]


def plain(watched, epochs, is_slow, show):
    """Each of these functions returns the model, and the call that trains it."""
    model, loader = mlp_and_loader(is_slow)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def loop(run=None):
        for _ in run.epochs(epochs) if run else range(epochs):
            for inputs, labels in run.batches(loader) if run else loader:
                optimizer.zero_grad()
                loss = cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                if run:
                    run.log(loss=loss)

    def watched_loop():
        with tw.watch(optimizer, model=model, show=show) as run:
            loop(run)

    return model, watched_loop if watched else loop


def with_trainer(watched, epochs, is_slow, show, data=None):
    if not watched:
        return plain(False, epochs, is_slow, show)
    model, loader = mlp_and_loader(is_slow)
    trainer = tw.Trainer(model, torch.optim.Adam(model.parameters(), 1e-3), cross_entropy)
    return model, lambda: trainer.fit(data or loader, epochs=epochs, batch_size=BATCH, show=show)


def with_trainer_on_a_pair(*arguments):
    """It shuffles in its own way, so its weights are others."""
    return None, with_trainer(*arguments, data=digits()[0])[1]


def with_lightning(watched, epochs, is_slow, show):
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
    module.network, loader = mlp_and_loader(is_slow)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[tw.lightning.Watch(show=show)] if watched else [],
    )
    return module, lambda: trainer.fit(module, loader)


def with_transformers(watched, epochs, is_slow, show):
    import transformers

    torch.manual_seed(0)
    width = 192 if is_slow else 32
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=17, num_hidden_layers=2, num_labels=10, **sizes)
    model = transformers.BertForSequenceClassification(config)
    (pixels, labels), _ = digits()
    data = [{"input_ids": (16 * pixels[i, 24:40]).long(), "labels": labels[i]} for i in range(360)]
    options = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), num_train_epochs=epochs, warmup_steps=5, use_cpu=True, **options
    )
    callbacks = [tw.transformers.Watch(show=show)] if watched else []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return model, trainer.train


LOOPS = {
    "tw.watch": plain,
    "Trainer": with_trainer,
    "Trainer on (X, y)": with_trainer_on_a_pair,
    "Lightning": with_lightning,
    "transformers.Trainer": with_transformers,
}
# The epochs, whether a step is slow, the rounds, and the loops.
TABLES = {
    "5,715 small steps": (127, False, 5, list(LOOPS)[:3]),
    "990 steps of about 10 ms": (22, True, 2, [x for x in LOOPS if "(X, y)" not in x]),
}
_weights = {}


def seconds(name, watched, epochs, is_slow, show):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # Once a block this large has been freed, glibc keeps smaller ones. Until then it may hand the
    # wide model's gradients back to the system at each step or not, as the heap happens to lie.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    model, train = LOOPS[name](watched, epochs, is_slow, show)
    taken, weights = timed(train)(), model and model.state_dict()
    if weights:
        expected = _weights.setdefault((name, epochs, is_slow), weights)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    gc.freeze()  # so that collecting before each run does not walk the libraries
    return taken


def main(measure, where):
    for title, (epochs, is_slow, rounds, names) in TABLES.items():
        figures = {}
        for name in names:
            measure(name, True, 1, is_slow)  # the imports
            bare, watched = (partial(measure, name, x, epochs, is_slow) for x in (False, True))
            ratios = compare(bare, {name: watched}, rounds, warm_up=False)[name]
            figures[name] = spread(ratios, "×")
        report(f"{title}, {where}", figures)


def main_live():
    from playwright.sync_api import sync_playwright

    from harness.jupyter import Notebook, Server, launch_chromium

    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        Server(folder) as server,
        Notebook(
            launch_chromium(playwright), server, ["from benchmarks import watching", ""]
        ) as page,
    ):

        def measure(*arguments):
            page.run(1, f"seconds = watching.seconds(*{arguments!r}, show=True)")
            return page.value("seconds")

        page.run(0)
        main(measure, "with the dashboard live")


if __name__ == "__main__":
    if sys.argv[1:] == ["live"]:
        main_live()
    else:
        main(partial(seconds, show=False), "in a script")
