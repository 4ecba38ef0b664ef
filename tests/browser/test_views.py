import shutil

import pytest
from playwright.sync_api import expect

from harness.jupyter import REPO, Notebook, Server

MARKUP = "<img src=x onerror=alert(1)>$a$"
PLANE = f"""
def plane(**options):
    X = torch.cartesian_prod(*[torch.linspace(-1, 1, 10)] * 2)
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[0.0, -3.0], [0.0, 3.0]])  # the second class is above
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = tw.Trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    return trainer.start((X, (X[:, 1] < 0).long()), epochs=10**6, **options)  # and belongs below

names = ["{MARKUP}", "other"]
"""
# Whether the plane's tint is warm, as the second class's is, a quarter from its top and bottom.
WARM = """(canvas) => [0.22, 0.7].map((down) => {
    const [x, y] = [canvas.width * 0.3, canvas.height * down];
    const {data} = canvas.getContext("2d").getImageData(x, y, 40, 20);
    let warmth = 0;
    for (let i = 0; i < data.length; i += 4) if (data[i + 3] < 130) warmth += data[i] - data[i + 2];
    return warmth > 0;
})"""


def expect_views_at(desk, step):
    for label in desk.part(".tw-view-step").all():
        expect(label).to_have_text(f"step {step}")


def test_the_boundary_moves_while_it_is_watched_and_follows_a_step_and_a_reset(desk):
    desk.execute(PLANE)
    options = "paused=True, show=tw.Display(controls=['pause', 'step', 'reset'], speed_limit=50)"
    desk.show(f"run = plane(views=[tw.views.Boundary(), tw.views.Layers()], {options})", "Paused")
    canvas = desk.part(".tw-plane canvas")
    desk.eventually(lambda: canvas.evaluate(WARM) == [True, False])
    desk.click("Step")
    expect_views_at(desk, 1)
    expect(desk.part(".tw-layers tbody td").nth(1)).to_contain_text("e-")
    desk.click("Resume")
    desk.eventually(lambda: canvas.evaluate(WARM) == [False, True])
    desk.expect_state("Running")
    desk.click("Reset")
    expect_views_at(desk, 0)
    desk.eventually(lambda: canvas.evaluate(WARM) == [True, False])


def test_names_and_errors_stay_text_and_each_kind_is_drawn(desk):
    desk.execute(PLANE + "def broken(axes, model): raise KeyError(names[0])")
    views = (
        "[kind(classes=names) for kind in (tw.views.Boundary, tw.views.Confusion, tw.views.Worst)]"
        " + [tw.views.Worst(shape=(1, 2)), broken, lambda axes, model: axes.plot(model.weight)]"
    )
    desk.show(f"run = plane(views={views}, paused=True)", "Paused")
    for part in (".tw-view-keys", ".tw-matrix", ".tw-panel-words", ".tw-view-error"):
        expect(desk.part(part).filter(has_text=MARKUP).first).to_be_attached()
    expect(desk.part(".tw-matrix tbody td")).to_have_text(["", "50", "50", ""])
    expect(desk.part("canvas.tw-pixels")).to_have_count(8)
    expect(desk.part(".tw-view img")).to_have_count(1)
    expect(desk.part(".tw-view img")).to_have_js_property("naturalWidth", 630)


def test_a_knob_turned_by_hand_is_journalled_and_undone(desk):
    desk.show("run = start(knobs=['batch_size'], paused=True)", "Paused")
    menu = desk.field("batch_size").locator("select")
    menu.select_option(label="8")
    desk.until("run.knobs == {'batch_size': 8} and events('set_knob')[0]['source'] == 'control'")
    desk.click("Undo")
    expect(menu.locator("option:checked")).to_have_text("32")


@pytest.mark.slow
def test_the_playground_is_a_voila_app(browser, tmp_path):
    with Server(tmp_path, "voila") as server:
        shutil.copy(REPO / "notebooks/03-playground.ipynb", server.root)
        with Notebook(browser, server, name="03-playground.ipynb") as app:
            step, state = (app.dashboard().locator(part) for part in (".tw-view-step", ".tw-state"))
            expect(app.dashboard().locator(".tw-plane canvas")).to_be_visible()
            app.button("Reset").click()
            expect(step).to_have_text("step 0")
            app.dashboard().locator("select:has(option:text-is('moons'))").select_option("moons")
            expect(app.dashboard().locator(".tw-latest")).to_contain_text("spirals → moons")
            app.button("Resume").click()
            expect(state).not_to_have_text("Paused")
            expect(step).not_to_have_text("step 0")
