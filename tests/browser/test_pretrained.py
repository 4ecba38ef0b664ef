"""Real pretrained models, ruined by a typed rate and recovered with one click, at the defaults."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TEXTS = """
import itertools, tempfile, torch, transformers, trainwidget as tw
from trainwidget.core.run import record_of

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
things = ["film", "book", "meal", "song", "room", "trip", "game", "show"]
words = [["bad", "awful", "dull", "poor"], ["good", "great", "fine", "lovely"]]
texts, labels = zip(*[
    (f"the {thing} was {word}", label)
    for thing, label in itertools.product(things, (0, 1))
    for word in words[label]
])
"""

DISTILBERT = """
name = "distilbert/distilbert-base-uncased"
ids = transformers.AutoTokenizer.from_pretrained(name)(list(texts))["input_ids"]
rows = [{"input_ids": torch.tensor(each), "labels": label} for each, label in zip(ids, labels)]
model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
run = tw.Trainer(model, torch.optim.AdamW(model.parameters(), 5e-5)).fit(loader, epochs=100)
"""

LORA = """
import peft

name = "distilbert/distilgpt2"
ids = transformers.AutoTokenizer.from_pretrained(name)(list(texts))["input_ids"]
lora = peft.LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
arguments = transformers.TrainingArguments(
    tempfile.mkdtemp(), num_train_epochs=100, per_device_train_batch_size=4, learning_rate=3e-3,
    save_strategy="no", disable_tqdm=True, report_to=[], dataloader_pin_memory=False,
)
rows = [{"input_ids": each, "labels": each} for each in ids]
watch = tw.transformers.Watch()
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[watch]).train()
run = watch.run
"""


def reach(notebook, step):
    script = """step => {
        const found = document.querySelector(".tw-position")?.textContent.match(/· step (\\d+)/);
        return found && Number(found[1]) >= step && Number(found[1]);
    }"""
    return notebook.page.wait_for_function(script, arg=step, timeout=600_000).json_value()


def ruin(notebook, healthy_steps):
    notebook.run(0)
    notebook.run(1, wait=False)
    reach(notebook, healthy_steps)
    box = notebook.dashboard().get_by_role("textbox", name="Learning rate")
    box.fill("1")
    box.press("Enter")


def go_on_and_stop(notebook):
    reach(notebook, reach(notebook, 0) + 8)
    notebook.button("Stop").click()
    expect(notebook.dashboard().locator(".tw-state")).to_have_text("Stopped")


def test_distilbert_under_our_trainer(open_notebook):
    notebook = open_notebook(TEXTS, DISTILBERT)
    ruin(notebook, 16)
    offer = notebook.dashboard().locator(".tw-notice.tw-alarm").get_by_role("button")
    expect(offer).to_have_text(re.compile("Rescue"), timeout=300_000)
    offer.click()
    expect(offer).to_be_hidden()
    go_on_and_stop(notebook)
    (rescue,) = notebook.value("[e for e in run.events if e['kind'] == 'rescue']")
    losses = notebook.value("run.history['train/loss'].values.tolist()")
    ruined = notebook.value("float(run.branches[0].history['train/loss'].values[-1])")
    assert not ruined < 2 and max(losses[rescue["step"] :]) < losses[0]
    assert notebook.value("[run.lr, record_of(run).notice]") == [5e-5, None]


def test_distilgpt2_with_lora_under_hugging_faces_trainer(open_notebook):
    notebook = open_notebook(TEXTS, LORA)
    ruin(notebook, 30)
    # Adapters cannot lift the loss far above where it began, so no alarm is certain.
    expect(notebook.button("Undo")).to_be_enabled()
    reach(notebook, reach(notebook, 0) + 8)
    notebook.button("Undo").click()
    notebook.page.mouse.move(0, 0)
    expect(notebook.dashboard().locator(".tw-taken-back:visible")).to_have_text("rolled back")
    go_on_and_stop(notebook)
    (back,) = notebook.value("[e for e in run.events if e['kind'] == 'roll_back']")
    losses = notebook.value("run.history['train/loss'].values.tolist()")
    before, ruined = losses[back["to"] - 5 : back["to"]], max(losses[back["to"] : back["step"]])
    assert max(losses[-5:]) < 1.2 * max(before) and ruined > 2 * max(before)
    assert notebook.value("run.lr") <= 3e-3
