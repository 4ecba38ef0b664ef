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
from pydoc_data.topics import topics

name = "distilbert/distilgpt2"
text = " ".join(topics["specialnames"].split())[:8000]
tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
rows = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, 12, 12)]

def made(*callbacks):
    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=160, per_device_train_batch_size=2, learning_rate=3e-4,
        dataloader_pin_memory=False,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))

run = tw.transformers.start(made())
"""

UNWATCHED = """
class Steer(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **parts):
        self.now = optimizer.param_groups[0]["lr"]
        if kept and state.global_step >= kept[0]["step"]:
            self.then = getattr(self, "then", self.now)
            for group in optimizer.param_groups:
                group["lr"] = kept[0]["lr"] * (self.now / self.then)

kept = [each for each in run.events if each["kind"] == "set_lr"]
(plain := made(Steer())).train()
same = all(map(torch.equal, plain.model.parameters(), run.model.parameters()))
print("compared", plain.state.global_step)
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
    offer = notebook.dashboard().locator(".tw-notice.tw-alarm").get_by_role("button", name="Rescue")
    expect(offer).to_have_text(re.compile("Rescue"), timeout=300_000)
    offer.click()
    expect(offer).to_be_hidden()
    go_on_and_stop(notebook)
    (rescue,) = notebook.value("[e for e in run.events if e['kind'] == 'rescue']")
    losses = notebook.value("run.history['train/loss'].values.tolist()")
    ruined = notebook.value("float(run.branches[0].history['train/loss'].values[-1])")
    assert not ruined < 2 and max(losses[rescue["step"] :]) < losses[0]
    rate, notice = notebook.value("[run.lr, record_of(run).notice.text]")
    assert rate == 5e-5 and f"Rescued: back to step {rescue['step']}" in notice


def test_distilgpt2_with_lora_under_hugging_faces_trainer(open_notebook, tmp_path):
    notebook = open_notebook(TEXTS, LORA, UNWATCHED)
    state = lambda: notebook.dashboard().locator(".tw-state")  # noqa: E731
    ruin(notebook, 20)
    expect(notebook.dashboard().locator(".tw-notice.tw-alarm")).to_be_visible(timeout=300_000)
    expect(state()).to_have_text("Paused")
    notebook.page.screenshot(path=tmp_path / "alarm.png")
    notebook.button("Undo").click()
    expect(notebook.dashboard().locator(".tw-notice.tw-alarm")).to_be_hidden()
    notebook.button("More").click()
    notebook.button("Try 3").click()
    expect(notebook.dashboard().locator(".tw-notice")).to_contain_text("Kept", timeout=600_000)
    notebook.page.screenshot(path=tmp_path / "tried.png")
    notebook.button("Resume").click()
    expect(state()).to_have_text("Finished", timeout=300_000)
    notebook.page.screenshot(path=tmp_path / "finished.png")
    notebook.run(2, wait=False)
    notebook.page.get_by_text("compared 160").wait_for(timeout=300_000)
    assert notebook.value("[same, len(run.branches)]") == [True, 3]
