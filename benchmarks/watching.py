"""What watching costs a plain loop, Lightning and transformers.Trainer.

Each pair trains the same model from the same seed, unwatched and watched, in alternating order and
on one torch thread. The figure is the median of the pairs' ratios, with its quartiles. The plain
loop and Lightning train a 64-128-10 MLP on digits (batch 32, Adam), where overhead shows most.
transformers.Trainer trains a two-layer BERT of width 32 and logs every step. No page is attached.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
import warnings

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw

TARGET = 1.05
digits = load_digits()
X, y = torch.tensor(digits.data, dtype=torch.float32), torch.tensor(digits.target)


def mlp_and_loader():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, DataLoader(TensorDataset(X / 16, y), 32, shuffle=True)


def plain(watched):
    """Each of these functions returns the model, and the call that trains it."""
    model, loader = mlp_and_loader()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def loop(run=None):
        for _ in run.epochs(5) if run else range(5):
            for inputs, labels in loader:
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


def with_lightning(watched):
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
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[tw.lightning.Watch(show=False)] if watched else [],
    )
    return module, lambda: trainer.fit(module, loader)


def with_transformers(watched):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=17, num_hidden_layers=2, num_labels=10, **sizes)
    model = transformers.BertForSequenceClassification(config)
    data = [{"input_ids": X[i, 24:40].long(), "labels": y[i]} for i in range(320)]
    options = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), num_train_epochs=1, warmup_steps=5, use_cpu=True, **options
    )
    callbacks = [tw.transformers.Watch(show=False)] if watched else []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return model, trainer.train


def pair(case, watched_first):
    seconds, weights = {}, {}
    for watched in (watched_first, not watched_first):
        model, train = case(watched)
        gc.collect()
        began = time.perf_counter()
        train()
        seconds[watched], weights[watched] = time.perf_counter() - began, model.state_dict()
    torch.testing.assert_close(weights[True], weights[False], rtol=0, atol=0)
    return seconds[False], seconds[True]


def main():
    cases = {"plain": plain, "lightning": with_lightning, "transformers": with_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=18, help="for each loop")
    parser.add_argument("--only", choices=list(cases))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(f"{'loop':<14}{'pairs':>6}{'unwatched':>11}{'ratio':>8}  quartiles    at most {TARGET}")
    for name in [options.only] if options.only else cases:
        pair(cases[name], True)  # imports and first calls
        gc.collect()
        gc.freeze()  # so that collecting between runs does not walk the libraries
        pairs, deadline = [], time.monotonic() + options.seconds
        while len(pairs) < 4 or time.monotonic() < deadline:
            pairs.append(pair(cases[name], len(pairs) % 2 == 0))
        low, median, high = statistics.quantiles(watched / alone for alone, watched in pairs)
        alone = statistics.median(alone for alone, _ in pairs)
        print(
            f"{name:<14}{len(pairs):>6}{alone * 1000:>8.0f} ms{median:>8.3f}"
            f"  {low:.3f}-{high:.3f}  {'met' if median <= TARGET else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
