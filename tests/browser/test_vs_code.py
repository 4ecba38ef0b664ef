"""The dashboard on a page that is built like VS Code's. VS Code itself is not run.

JupyterLab makes the widgets. They are then moved into the elements that VS Code puts around its
outputs, where JupyterLab's variables stay the light ones and a picture has only its plain text.
"""

import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from harness.jupyter import Notebook
from tests.browser.desk import SETUP

DARK = (31, 31, 31)
AS_IN_VS_CODE = """async ([selector, output]) => {
    const page = Object.assign(document.createElement("div"), {id: "vs-code"});
    page.innerHTML = `<style>
        #vs-code {position: fixed; inset: 0; z-index: 9999; overflow: auto}
        #vs-code {background: var(--vscode-editor-background)}
        body {--vscode-editor-background: #1f1f1f; --vscode-editor-foreground: #cccccc}
        .output_container {position: absolute; width: 1000px}
        .cell-output-ipywidget-background {background: white !important}
    </style>
    <div class="cell_container">
        <div class="output_container"><div class="cell-output-ipywidget-background">
            <div class="cell-output-ipywidget-background" id="widget"></div></div></div>
        <div class="output_container" style="left: 1010px"><div id="picture"></div></div>
        <div class="output_container" style="left: 1010px; top: 500px"><div id="other"></div></div>
    </div>`;
    const image = async (png, alt) => {
        const bytes = Uint8Array.from(atob(png), letter => letter.charCodeAt(0));
        const src = URL.createObjectURL(new Blob([bytes], {type: "image/png"}));
        return Object.assign(new Image(), {src, alt});
    };
    const png = output["image/png"] ?? output["text/html"].match(/base64,([^"]+)/)[1];
    const picture = page.querySelector("#picture");
    if (output["text/html"]) picture.innerHTML = output["text/html"];
    else picture.append(await image(png, output["text/plain"]));
    page.querySelector("#other").append(await image(png, "<Figure size 640x480 with 1 Axes>"));
    page.querySelector("#widget").append(document.querySelector(selector));
    document.body.append(page);
    document.body.classList.add("vscode-dark");
}"""


@pytest.fixture
def dress(desk):
    yield lambda selector: as_in_vs_code(desk, selector)
    desk.page.evaluate("""() => {
        document.querySelector("#vs-code")?.remove();
        document.body.classList.remove("vscode-dark");
    }""")


def as_in_vs_code(notebook, selector):
    def picture():
        data = [each.get("data", {}) for each in notebook.outputs(0)]
        return next((each for each in data if "base64" in str(each) or "image/png" in each), None)

    while not picture():
        notebook.page.wait_for_timeout(50)
    notebook.page.evaluate(AS_IN_VS_CODE, [selector, picture()])
    return notebook.page.locator("#vs-code")


def shares(part):
    """Of its pixels: those in the theme's background, and those that are nearly white."""
    colors = Image.open(io.BytesIO(part.screenshot())).convert("RGB").getcolors(1 << 24)
    total = sum(count for count, _ in colors)
    dark = sum(count for count, color in colors if color == DARK)
    return dark / total, sum(count for count, color in colors if min(color) > 230) / total


def test_a_live_dashboard_is_dark_and_hides_only_its_own_picture(desk, dress):
    desk.show("run = start(paused=True); run.advance(25); run.set_lr(0.01)", "Paused")
    page = dress(".tw-dashboard")
    expect(page.locator("#picture img")).to_have_attribute("alt", re.compile("Chart of a run"))
    expect(page.locator("#picture img")).to_be_hidden()
    expect(page.locator("#other img")).to_be_visible()
    desk.eventually(lambda: desk.inked("#1f1f1f") and not desk.inked("#ffffff"))
    expect(page.locator(".tw-position")).to_have_css("color", "rgb(204, 204, 204)")
    dark, white = shares(page.locator("#widget"))
    assert dark > 0.8 and white < 0.002
    expect(page.locator(".tw-fallback")).to_be_hidden()
    desk.click("Step")
    desk.expect_step(26)


def test_a_live_comparison_hides_its_saved_table_and_picture(desk, dress):
    desk.run(0, "tw.compare(start(epochs=1, show=False).wait())")
    expect(desk.part(".tw-runs tbody tr")).to_have_count(1)
    page = dress(".tw-comparison")
    assert page.locator("#picture table").count() == 1
    assert page.locator("#picture").bounding_box()["height"] == 0
    assert shares(page.locator("#widget"))[1] < 0.002


class WithoutAnywidget(Notebook):
    def open(self):
        self.context.route("**/extensions/anywidget/**", lambda route: route.abort())
        super().open()


@pytest.mark.slow
def test_without_anywidgets_script_the_controls_are_readable_and_say_what_to_do(browser, lab):
    with WithoutAnywidget(browser, lab, [SETUP + "run = start(paused=True)"]) as notebook:
        notebook.run(0)
        expect(notebook.button("Resume")).to_be_visible()
        page = as_in_vs_code(notebook, ".tw-dashboard")
        expect(page.get_by_text("jupyter.widgetScriptSources")).to_be_visible()
        expect(page.locator(".tw-state")).to_have_count(0)
        cut = "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.textContent)"
        assert page.locator("button, .tw-rate > .tw-label > *").evaluate_all(cut) == []
        expect(notebook.button("Stop")).to_have_css("color", "rgb(204, 204, 204)")
        notebook.button("Resume").click()
        notebook.button("Pause").click()
        expect(notebook.button("Resume")).to_be_visible()
        assert notebook.value("run.state") == "paused" and notebook.value("run.progress.step")
