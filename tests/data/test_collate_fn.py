"""fit(collate_fn=), on sentences of different lengths."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import trainwidget as tw
from tests.support import adam, assert_same_weights

SENTENCES = [torch.arange(1, 2 + row % 7) for row in range(30)]
LABELS = [len(each) % 2 for each in SENTENCES]
SAMPLES = list(zip(SENTENCES, LABELS, strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def pad(samples):
    sentences, labels = zip(*samples, strict=True)
    return pad_sequence(sentences, batch_first=True), torch.tensor(labels)


def trainer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4, padding_idx=0), nn.Linear(4, 2))
    return tw.Trainer(model, adam(model), nn.CrossEntropyLoss())


@pytest.mark.parametrize("data", [SAMPLES, (SENTENCES, LABELS), Stream()], ids=type)
def test_it_makes_the_batches_that_a_loader_would(data, tmp_path):
    loader = DataLoader(SAMPLES, 8, collate_fn=pad)
    expected = (plain := trainer()).fit(loader, loader, epochs=2)
    options = {"batch_size": 8, "shuffle": False, "collate_fn": lambda samples: pad(samples)}
    options |= {"folder": tmp_path / "run", "if_exists": "resume", "views": [tw.views.Confusion()]}
    for epochs in (1, 2):
        run = (fitter := trainer()).fit(data, data, epochs=epochs, **options)
    assert_same_weights(fitter.model, plain.model)
    assert run.evaluate() == run.evaluate(SAMPLES) == expected.evaluate()
    assert torch.equal(run.predict(SAMPLES), expected.predict(loader))


def test_it_says_when_it_cannot_apply():
    with pytest.warns(RuntimeWarning, match="collate_fn has no effect"):
        trainer().fit(DataLoader(SAMPLES, 8, collate_fn=pad), steps=1, collate_fn=pad)
    with pytest.raises(ValueError, match="differ in length"):
        trainer().fit((SENTENCES, LABELS[1:]), steps=1, collate_fn=pad)
