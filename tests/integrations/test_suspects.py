"""What the frameworks add to ranking and dropping: their checkpoints, texts and loaders."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import trainwidget as tw
from tests.contract.loops import HuggingFace, Lightning, has
from tests.contract.test_suspects import DROPPED, trained_rows
from trainwidget.core.commands import command
from trainwidget.core.run import send

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")


def test_a_drop_is_kept_in_the_trainers_own_checkpoint():
    options, loop = {"save_strategy": "steps", "save_steps": 8}, HuggingFace()
    tw.transformers.train(loop.made(**options), replay=[tw.at(2).drop_samples(DROPPED)])
    seen, saved = trained_rows(again := HuggingFace()), f"{loop.home.name}/checkpoint-8"
    tw.transformers.train(again.made(), resume_from_checkpoint=saved)
    assert {row for batch in seen for row in batch} == set(range(176)) - set(DROPPED)


def test_a_drop_is_kept_in_lightnings_own_checkpoint(tmp_path):
    watch = tw.lightning.Watch(replay=[tw.at(2).drop_samples(DROPPED)])
    trainer, *parts = Lightning().arguments(max_epochs=2, callbacks=[watch])
    trainer.fit(*parts), trainer.save_checkpoint(tmp_path / "own.ckpt")
    seen = trained_rows(again := Lightning())
    tw.lightning.fit(*again.arguments(), ckpt_path=tmp_path / "own.ckpt")
    assert {row for batch in seen for row in batch} == set(range(192)) - set(DROPPED)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_the_trainers_workers_drop_at_once(persistent):
    def train(**options):
        loop = HuggingFace()
        own = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent}
        trainer = loop.made(**own, eval_strategy="no")
        return loop, trained_rows(loop), tw.transformers.start(trainer, **options)

    loop, seen, run = train(paused=True)
    run.advance(2), run.drop_samples(DROPPED), run.advance(8), run.rewind(4), run.resume()
    run.wait()
    assert not set(DROPPED) & {row for batch in seen[4:] for row in batch}
    again, _, replayed = train(replay=run.events)
    assert replayed.wait() and has(again, loop.model.parameters())


def test_tokens_are_shown_as_their_text(tmp_path):
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "good": 1, "bad": 2, "film": 3}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    texts = ["good film", "bad"] * 20 + ["good good film"]
    rows = [{**tokenizer(text), "label": int(text != "good film")} for text in texts]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=4, intermediate_size=16, **sizes)
    )
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=1e-2, num_train_epochs=6, save_strategy="no", report_to=[]
    )
    trainer = transformers.Trainer(model, arguments, None, rows, processing_class=tokenizer)
    found = send(tw.transformers.train(trainer), command("suspects", "control", shown=1)).result()
    assert (found["index"][0], found["portraits"]) == (40, [{"text": "good good film"}])


def test_several_training_loaders_are_refused():
    trainer, module, loader, _ = Lightning().arguments()
    run = tw.lightning.start(trainer, module, [loader, loader], paused=True)
    with pytest.raises(tw.CommandError, match="several training loaders"):
        run.drop_samples([0])
