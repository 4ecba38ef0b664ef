"""One notebook that the dashboard's tests share. Each starts its own run in the first cell."""

import re
import time

from playwright.sync_api import expect

from harness.jupyter import PATIENCE, Notebook

SETUP = """
import torch, trainwidget as tw
from dataclasses import replace
from harness.made_up import *
from trainwidget.core.run import record_of

def start(loss=None, **options):
    global model, optimizer, trainer
    torch.manual_seed(0)
    X = torch.randn(384, 8)
    y = (X[:, 0] + X[:, 1] > 0).long()
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 2)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    trainer = tw.Trainer(model, optimizer, loss or torch.nn.CrossEntropyLoss())
    if "phases" not in options:
        options.setdefault("epochs", 10_000)
    return trainer.start((X[:320], y[:320]), (X[320:], y[320:]), seed=0, **options)  # 10 steps

def weights():
    return [each.tolist() for each in model.parameters()]

def events(kind):
    return [event for event in run.events if event["kind"] == kind]
"""

INKED = """(canvas, color) => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const rows = [];
    for (let i = 0; i < data.length; i += 4) {
        const same = color.every((part, c) => Math.abs(data[i + c] - part) < 12);
        if (same && data[i + 3] > 100) rows.push(Math.floor(i / 4 / canvas.width) / canvas.height);
    }
    return rows;
}"""

WRITTEN = """canvas => new Promise(resolve => {
    const pen = canvas.getContext("2d"), texts = [];
    pen.fillText = (...call) => texts.push(call);
    canvas.dispatchEvent(new Event("pointerleave"));
    requestAnimationFrame(() => resolve(delete pen.fillText && texts));
})"""


class Desk(Notebook):
    def __init__(self, browser, server):
        super().__init__(browser, server, ["", ""])
        self.execute(SETUP)

    def show(self, source, state):
        """Run the first cell, and wait for its new dashboard to be in that state."""
        self.page.evaluate("document.querySelector('.tw-state')?.remove()")
        self.page.mouse.move(0, 0)
        self.run(0, source)
        assert not [each["evalue"] for each in self.outputs(0) if "evalue" in each]
        self.expect_state(state)

    def part(self, selector):
        return self.dashboard().locator(selector)

    def expect_state(self, state):
        shown = self.part(".tw-state")
        expect(shown).to_have_text(re.compile(f"{state}|Failed"))
        if state != "Failed":  # say why at once, in place of waiting for what cannot come
            assert shown.text_content() != "Failed", self.value("record_of(run).error_text")

    def expect_step(self, step):
        expect(self.part(".tw-position")).to_contain_text(f"step {step:,}")

    def click(self, name):
        self.button(name).click()

    def field(self, label):
        return self.part(".tw-field").filter(has=self.page.get_by_text(label, exact=True))

    def canvas(self, title="loss"):
        card = self.part(".tw-card").filter(has=self.page.get_by_title(title, exact=True))
        return card.locator("canvas")

    def point(self, share, title="loss"):
        """The place on the page at a share of a chart's width."""
        box = self.canvas(title).bounding_box()
        return box["x"] + share * box["width"], box["y"] + box["height"] / 2

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=5)
        self.page.mouse.up()

    def inked(self, color, title="loss"):
        """For each pixel of that colour, how far down the chart it is."""
        return self.canvas(title).evaluate(INKED, list(bytes.fromhex(color[1:])))

    def written(self, title="loss"):
        """Each text on a chart, with its place."""
        return self.canvas(title).evaluate(WRITTEN)

    def eventually(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "The page never met the condition."
            self.page.wait_for_timeout(30)
