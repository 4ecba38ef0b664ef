"""What a class sees on a projector of 1280 × 720."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from harness.jupyter import REPO

# What lies outside the notebook's area, or is cut, once the dashboard is scrolled to its top.
OUT_OF_SIGHT = """box => {
    box.scrollIntoView({block: "start"});
    const area = box.closest(".jp-WindowedPanel-outer").getBoundingClientRect();
    const needed = ".tw-controls, .tw-first-view, .tw-card:first-child:not(.tw-strip)";
    const outside = [...box.querySelectorAll(needed)].filter(part => {
        const {top, bottom, right} = part.getBoundingClientRect();
        return top < area.top - 1 || bottom > area.bottom || right > area.right;
    });
    const cut = [...box.querySelectorAll(".tw-title, .tw-first-view .tw-view-body")].filter(
        part => part.scrollWidth > part.clientWidth + 1 || part.scrollHeight > part.clientHeight + 1
    );
    return [...outside, ...cut].map(part => part.className);
}"""
# For each knob, the distances from its label to its own control and to the knob before it.
GAPS = """knobs => knobs.map(knob => {
    const [label, own] = [...knob.children].map(part => part.getBoundingClientRect());
    const before = knob.previousSibling?.getBoundingClientRect();
    return [own.left - label.right, before?.right < label.left ? label.left - before.right : 99];
})"""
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


def digits(view):
    return f"""
X, y = torch.rand(200, 1, 8, 8), torch.arange(200) % 10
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
