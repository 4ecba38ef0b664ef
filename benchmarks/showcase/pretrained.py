"""A pretrained Hugging Face encoder, head first and then whole, beside a plain loop."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import trainwidget as tw

from .result import Result

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("linalg", "ndimage", "signal", "stats")
# The phase's name, its epochs and its rate.
HEAD, WHOLE = ("head", 3, 1e-2), ("whole", 2, 5e-5)


def _samples() -> list[tuple[str, int]]:
    """Text that needs no download: a SciPy function's summary line, and its subpackage."""
    labels = {}
    for label, topic in enumerate(TOPICS):
        module = importlib.import_module(f"scipy.{topic}")
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if text := inspect.getdoc(function):
                labels[text.splitlines()[0]] = label
    return list(labels.items())


def _start(seed: int) -> tuple[Any, torch.optim.Optimizer]:
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=len(TOPICS))
    return model, torch.optim.AdamW(model.parameters())


def _plain_loop(model: Any, optimizer: torch.optim.Optimizer, train: Any) -> list[float]:
    losses = []
    model.train()
    for (_, epochs, lr), part in [(HEAD, model.classifier), (WHOLE, model)]:
        model.requires_grad_(False)
        part.requires_grad_(True)
        optimizer.param_groups[0]["lr"] = lr
        for _ in range(epochs):
            for batch in train:
                optimizer.zero_grad()
                loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
    return losses


def fine_tune(seeds: range) -> Iterator[Result]:
    """The first seed alone, since the claim is an equality and not a level."""
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()  # it would report the new head in the middle of the table
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)

    def collate(samples: list[tuple[str, int]]) -> Any:
        texts, labels = zip(*samples, strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    samples = _samples()
    kept = [sample for row, sample in enumerate(samples) if row % 5]
    train = DataLoader(kept, 16, shuffle=True, collate_fn=collate)
    valid = DataLoader(samples[::5], 32, collate_fn=collate)

    plain, optimizer = _start(seeds[0])
    expected = torch.tensor(_plain_loop(plain, optimizer, train))
    model, optimizer = _start(seeds[0])
    phases = [
        tw.Phase(name, epochs=epochs, lr=lr, trainable=part)
        for (name, epochs, lr), part in [(HEAD, model.classifier), (WHOLE, model)]
    ]
    run = tw.Trainer(model, optimizer).fit(train, valid, phases=phases, show=False)

    losses = torch.tensor(run.history["train/loss"].values, dtype=expected.dtype)
    gap = float((losses - expected).abs().max())
    same = all(map(torch.equal, model.parameters(), plain.parameters()))
    accuracy = run.history["valid/accuracy"].values
    yield Result(
        "MiniLM, head and then whole",
        f"{len(losses)} losses differ by at most {gap:g}; weights {'equal' if same else 'differ'}; "
        f"accuracy on {len(samples[::5])} of {len(samples)} lines {accuracy[HEAD[1] - 1]:.1%} "
        f"after the head, {accuracy[-1]:.1%} at the end",
        "the losses of a plain loop",
        gap == 0 and same,
    )
