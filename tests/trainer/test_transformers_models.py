"""A Hugging Face model that returns its own loss needs no forward and no loss."""

import pytest
import torch
import transformers
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, assert_same_weights

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.randint(20, (12, 6), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(6) < 3 + torch.arange(12)[:, None] % 4).long()


def bert(kind, labels):
    config = transformers.BertConfig(**SIZES, intermediate_size=8, num_labels=labels)
    return getattr(transformers, f"BertFor{kind}Classification")(config)


def gpt():
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


TASKS = {
    "sentences": (lambda: bert("Sequence", 2), IDS[:, 0] % 2),
    "scores": (lambda: bert("Sequence", 1), IDS[:, 0] / 20),
    "tokens": (lambda: bert("Token", 3), (IDS % 3).where(MASK > 0, -100)),
    "next token": (gpt, IDS.where(MASK > 0, -100)),
}


@pytest.mark.parametrize("task", TASKS)
def test_mapping_batches_train_as_in_a_plain_loop_and_are_measured_per_target(task):
    make, labels = TASKS[task]
    whole = {"input_ids": IDS, "attention_mask": MASK, "labels": labels}
    data = [
        transformers.BatchEncoding({key: value[rows] for key, value in whole.items()})
        for rows in torch.arange(12).split(5)
    ]
    torch.manual_seed(0)
    optimizer = adam(expected := make())
    for batch in data:
        optimizer.zero_grad(), expected(**batch).loss.backward(), optimizer.step()
    torch.manual_seed(0)
    model = make().eval()  # as from_pretrained leaves it
    run = tw.Trainer(model, adam(model)).fit(data, data, epochs=1)
    assert_same_weights(model, expected)

    with torch.no_grad():
        output = model(**whole)
    logits, means = output.logits, {"loss": output.loss.item()}
    torch.testing.assert_close(run.predict({"input_ids": IDS, "attention_mask": MASK}), logits)
    torch.testing.assert_close(run.predict(data), logits)
    if task == "next token":
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    if task != "scores":
        means["accuracy"] = (logits.argmax(-1) == labels)[labels >= 0].double().mean().item()
    assert run.evaluate(data) == pytest.approx(means, rel=1e-5)
    assert run.evaluate(whole) == pytest.approx(means, rel=1e-5)
