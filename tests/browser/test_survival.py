"""Reloading, closing, saving and restarting, in real JupyterLab."""

import base64
import io
import json

import pytest
from nbconvert import HTMLExporter
from PIL import Image
from playwright.sync_api import expect

from tests.jupyter.client import SETUP
from tests.support import wait_until

START = "run = make().start(data, data, epochs=FOREVER, paused=True)"
# The share of the first chart's columns that hold a coloured pixel, which only a curve has.
CURVE_WIDTH = """() => {
    const canvas = document.querySelector(".tw-card canvas");
    if (!canvas?.width) return 0;
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const columns = new Set();
    for (let i = 0; i < data.length; i += 4) {
        const rgb = [data[i], data[i + 1], data[i + 2]];
        const coloured = data[i + 3] > 128 && Math.max(...rgb) - Math.min(...rgb) > 80;
        if (coloured) columns.add((i / 4) % canvas.width);
    }
    return columns.size / canvas.width;
}"""
# The server keeps all that the kernel sends while no page is open. This counts it over 150 frames.
COUNT_MESSAGES = """
from pathlib import Path
session, sent, frames = get_ipython().kernel.session, [], []

def counted(*args, send=session.send, **options):
    sent.append(args[1])
    return send(*args, **options)

def count_once_closed():
    until(Path("closed").exists)
    session.send = counted
    run._record.subscribe(lambda: frames.append(None))
    until(lambda: len(frames) > 150)
    count = len(sent)
    run.next_phase()
    Path("sent.tmp").write_text(str(count))
    Path("sent.tmp").rename("sent.json")

run.add_epochs(FOREVER)
threading.Thread(target=count_once_closed).start()
"""
LOSE_A_REQUEST = """
import time
from trainwidget.ui.publisher import Publisher
asked, request = [], Publisher.request

def lossy(self, message):
    if message.get("fresh"):
        asked.append(time.monotonic())
        if len(asked) == 1:
            return
        Publisher.request = request
    request(self, message)

Publisher.request = lossy
"""


def wait_for_whole_chart(notebook):
    notebook.page.wait_for_function(f"({CURVE_WIDTH})() > 0.6")


def state(notebook, index=0):
    return notebook.dashboard(index).locator(".tw-state")


def position(notebook, index=0):
    return notebook.dashboard(index).locator(".tw-position")


def pictures(notebook):
    return notebook.page.locator(".jp-OutputArea-output img[src^='data:image/png']")


def test_the_whole_chart_returns_after_a_reload_and_after_a_closed_page(open_notebook):
    notebook = open_notebook(SETUP + "run = make().start(data, data, epochs=100, paused=True)")
    notebook.run(0)
    notebook.execute("run.advance(steps=190)")
    wait_for_whole_chart(notebook)
    notebook.save()

    notebook.reload()
    expect(position(notebook)).to_contain_text("step 190")
    wait_for_whole_chart(notebook)

    notebook.execute(COUNT_MESSAGES)
    notebook.button("Resume").click()
    expect(state(notebook)).to_contain_text("Running")
    notebook.page.close()
    report = notebook.server.root / "sent.json"
    (notebook.server.root / "closed").touch()
    wait_until(report.exists)
    assert json.loads(report.read_text()) < 50

    notebook.open()
    expect(state(notebook)).to_contain_text("Finished")
    step = notebook.value("run.progress.step")
    expect(position(notebook)).to_contain_text(f"step {step:,}")
    wait_for_whole_chart(notebook)
    wait_until(lambda: notebook.outputs(0)[2]["data"]["text/plain"].endswith(f"{step:,} steps"))
    assert "image/png" in notebook.save().cells[0].outputs[2].data
    expect(pictures(notebook)).to_be_hidden()


def test_the_controls_return_after_a_reload_while_fit_blocks(open_notebook):
    notebook = open_notebook(SETUP + "run = make().fit(data, data, epochs=FOREVER, paused=True)")
    notebook.run(0, wait=False)
    notebook.button("Step").click()
    expect(position(notebook)).to_contain_text("step 1")
    notebook.save()

    notebook.reload()
    notebook.button("Step").click()
    expect(position(notebook)).to_contain_text("step 2")
    notebook.button("Stop").click()
    expect(state(notebook)).to_contain_text("Stopped")
    assert notebook.value("run.progress.step") == 2


@pytest.mark.slow
def test_a_run_shown_twice_and_a_second_run_stay_in_step(open_notebook):
    notebook = open_notebook(SETUP + START, "run", START.replace("run =", "other ="))
    notebook.page.set_viewport_size({"width": 1400, "height": 4000})
    notebook.command("notebook:run-all-cells")
    notebook.button("Step", 1).click()
    notebook.execute("other.advance(steps=7)")
    for index, step in enumerate([1, 1, 7]):
        expect(position(notebook, index)).to_contain_text(f"step {step}")

    notebook.button("Resume", 0).click()
    notebook.button("Resume", 2).click()
    notebook.until("run.progress.step > 20 and other.progress.step > 20")
    notebook.button("Pause", 1).click()
    expect(state(notebook, 0)).to_contain_text("Paused")
    expect(state(notebook, 2)).to_contain_text("Running")
    step = notebook.value("run.progress.step")
    for index in (0, 1):
        expect(position(notebook, index)).to_contain_text(f"step {step:,}")


def test_one_current_picture_is_saved_and_shows_once_the_kernel_is_gone(open_notebook):
    notebook = open_notebook(SETUP + START, "run.advance(steps=30); run.set_lr(0.01)")
    notebook.run(0)
    notebook.run(1)
    expect(position(notebook)).to_contain_text("step 30")
    expect(pictures(notebook)).to_have_count(1)
    expect(pictures(notebook)).to_be_hidden()

    saved = notebook.save()
    _style, _widget, picture = saved.cells[0].outputs
    assert picture.data["text/plain"].endswith("30 steps")
    assert saved.cells[1].outputs == []
    assert len(json.dumps(saved)) < 200_000
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(saved)
    assert html.count(picture.data["image/png"].strip()) == 1

    # As a shutdown does, though there the page may or may not hear of it.
    notebook.execute("run.stop()")
    expect(state(notebook)).to_contain_text("Stopped")
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(notebook.dashboard().locator(".tw-lost")).to_be_visible()
    notebook.reload()
    expect(pictures(notebook)).to_be_visible()


def test_a_young_run_and_a_comparison_are_saved_with_their_charts(desk):
    desk.execute("from trainwidget.hosts import picture; picture.FIRST_AFTER_SECONDS += 1000")
    try:
        desk.show("run = start(name='young', show=tw.Display(speed_limit=50))", "Running")
    finally:
        desk.execute("picture.FIRST_AFTER_SECONDS -= 1000")
    is_painted = """canvas => canvas.width && canvas.getContext("2d")
        .getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"""
    desk.page.wait_for_function(is_painted, arg=desk.part("canvas").first.element_handle())
    desk.run(1, "tw.compare(run)")
    expect(desk.page.locator(".tw-runs")).to_contain_text("young")
    young, compared = (cell.outputs[2].data for cell in desk.save().cells[:2])
    assert Image.open(io.BytesIO(base64.b64decode(young["image/png"]))).getcolors(9) is None
    assert "<th>young</th>" in compared["text/html"] and "image/png" in compared["text/html"]
    expect(pictures(desk)).to_have_count(2)
    expect(pictures(desk).locator("visible=true")).to_have_count(0)
    desk.run(1, "pass")


def test_a_page_whose_first_request_is_lost_asks_again_at_once(desk):
    desk.execute(LOSE_A_REQUEST)
    desk.show("run = start(paused=True)", "Paused")
    assert desk.value("asked[1] - asked[0]") < 10


def test_an_opened_run_that_is_resumed_goes_on_with_a_true_footer(desk, tmp_path):
    options = f"paused=True, show=False, folder={str(tmp_path / 'a')!r}"
    desk.execute(f"run = start({options}); run.advance(3); run.stop()")
    desk.show(f"tw.open_run({str(tmp_path / 'a')!r})", "Stopped")
    desk.execute(f"run = start({options}, if_exists='resume'); run.resume()")
    desk.expect_state("Running")
    expect(desk.part(".tw-latest")).to_have_text("step 3 · resumed from its folder")
