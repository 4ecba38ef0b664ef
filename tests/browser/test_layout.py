"""What a class sees on a projector of 1280 × 720."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from harness.jupyter import REPO

# What lies outside the notebook's area, is cut or is blank, with the dashboard scrolled to its top.
OUT_OF_SIGHT = """box => {
    box.scrollIntoView({block: "start"});
    const area = box.closest(".jp-WindowedPanel-outer").getBoundingClientRect();
    const needed = ".tw-controls, .tw-first-view, .tw-card:first-child:not(.tw-strip)";
    const outside = [...box.querySelectorAll(needed)].filter(part => {
        const {top, bottom, right} = part.getBoundingClientRect();
        return top < area.top - 1 || bottom > area.bottom || right > area.right;
    });
    const words = ".tw-layer-cell, .tw-layers th, .tw-panel-words > *, .tw-tabs";
    const cut = [...box.querySelectorAll(".tw-title, .tw-view-body, " + words)].filter(
        part => part.scrollWidth > part.clientWidth + 1 || part.scrollHeight > part.clientHeight + 1
    );
    const blank = [...box.querySelectorAll(".tw-first-view canvas")].filter(canvas =>
        !canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)
    );
    return [...outside, ...cut, ...blank].map(part => part.className || part.tagName);
}"""
# For each knob, the distances from its label to its own control and to the knob before it.
GAPS = """knobs => knobs.map(knob => {
    const [label, own] = [...knob.children].map(part => part.getBoundingClientRect());
    const before = knob.previousSibling?.getBoundingClientRect();
    return [own.left - label.right, before?.right < label.left ? label.left - before.right : 99];
})"""
FORECAST = """
data, model = (torch.randn(200, 24), torch.randn(200, 6)), torch.nn.Linear(24, 6)
trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss())
options = dict(epochs=9, knobs=["momentum"], paused=True, show=tw.Display(large=True))
run = trainer.start(data, data, views=[tw.views.Forecast(count=3)], **options)
run.advance(10)"""
GONE_BACK = """
run.try_out("lr", [1e-3, 3e-3, 1e-2], steps=10)
run.undo()"""


def manuals_example():
    code = re.search(r"```python\n(.*?)```", (REPO / "docs/teaching.md").read_text(), re.DOTALL)
    return code[1].replace("run.stop()", "")


def playground():
    cells = nbformat.read(REPO / "notebooks/03-playground.ipynb", as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    code = code.replace("trainer.fit", "trainer.start").replace("views=", "paused=True, views=")
    return code.replace("tw.Display(", "tw.Display(large=True, ") + "\nrun.advance(10)"


def digits(view, shape=(1, 8, 8)):
    return f"""
X, y = torch.rand(200, *{shape}), torch.arange(200) % 10
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, 10))
trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss())
options = dict(epochs=9, knobs=["dropout"], paused=True, show=tw.Display(large=True))
run = trainer.start((X, y), (X, y), views=[{view}], **options)
run.advance(10)"""


@pytest.fixture
def projector(desk):
    size = desk.page.viewport_size
    desk.page.set_viewport_size({"width": 1280, "height": 720})
    yield desk
    desk.page.set_viewport_size(size)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(manuals_example(), id="manual"),
        pytest.param(playground(), id="playground"),
        pytest.param(playground() + GONE_BACK, id="with Redo", marks=pytest.mark.slow),
        *(
            pytest.param(digits(f"tw.views.{view}()"), id=view, marks=pytest.mark.slow)
            for view in ("Confusion", "Worst", "Layers")
        ),
        pytest.param(digits("tw.views.Worst(count=12)", (64,)), id="Worst of series"),
        pytest.param(FORECAST, id="Forecast", marks=pytest.mark.slow),
    ],
)
def test_the_controls_the_first_view_and_a_curve_fit_with_the_sidebar_open_or_closed(
    projector, source
):
    # A long cell would put the dashboard out of sight, where it asks for nothing.
    projector.execute(f"source = {source!r}")
    projector.show("exec(source)", "Paused")
    expect(projector.part(".tw-view-step").first).to_have_text(re.compile(r"step [1-9]"))
    for _ in range(2):
        width = projector.dashboard().bounding_box()["width"]
        projector.command("application:toggle-left-area")
        projector.eventually(lambda w=width: projector.dashboard().bounding_box()["width"] != w)
        projector.eventually(lambda: projector.dashboard().evaluate(OUT_OF_SIGHT) == [])
        gaps = projector.part(".tw-knobs > .tw-field").evaluate_all(GAPS)
        assert all(own < other / 1.5 for own, other in gaps)


def test_an_open_diagnosis_leaves_the_view_on_the_screen(projector):
    projector.execute(f"source = {playground()!r}")
    projector.show("exec(source)", "Paused")
    projector.execute("run.set_lr(1.5625e-9); run.advance(60); run.diagnose()")
    expect(projector.part(".tw-report .tw-findings p").first).to_be_visible()
    projector.eventually(lambda: projector.dashboard().evaluate(OUT_OF_SIGHT) == [])
    card, view = (projector.part(x).bounding_box() for x in (".tw-report", ".tw-first-view"))
    assert card["x"] + card["width"] <= view["x"]
    rate = projector.part(".tw-rate .tw-number input")
    expect(rate).to_have_value("1.5625e-9")
    assert rate.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_tabs_and_the_branches_figures_fit_a_narrow_window(projector):
    projector.page.set_viewport_size({"width": 700, "height": 720})
    projector.show("run = start(paused=True); run.advance(10)" + GONE_BACK, "Paused")
    projector.click("Branches")
    expect(projector.part(".tw-branches")).to_contain_text("%")
    for part in (".tw-footer", ".tw-branches"):
        assert projector.part(part).evaluate("part => part.scrollWidth - part.clientWidth") <= 1
