"""Comparisons and overlays in JupyterLab, and saved pages with the network off."""

import re
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect

import trainwidget as tw
from tests.browser.desk import INKED
from tests.support import adam, blobs, loader, trainer
from trainwidget.core.present.charts import PALETTE
from trainwidget.core.present.charts import UNDER_COLORS as COLORS

MARKUP = "</script><img src=x onerror=alert(1)>"


@contextmanager
def offline(browser, file):
    with browser.new_context(offline=True) as context:
        page, heard = context.new_page(), []
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or heard.append(r.url))
        page.on("pageerror", lambda error: heard.append(error))
        page.on("console", lambda message: message.type == "error" and heard.append(message.text))
        page.goto(file.as_uri())
        yield page
        assert heard == []
        assert page.locator('img[src="x"]').count() == 0


def wait_for_ink(page, color, present=True):
    inked = (
        f"({INKED})(document.querySelector('.tw-card canvas'), {list(bytes.fromhex(color[1:7]))})"
    )
    page.wait_for_function(f"() => {inked}.length > 0 === {str(present).lower()}")


def start(lr=1e-2, **options):
    made = trainer(lambda model: adam(model, lr))
    return made.start(loader(), blobs(), epochs=3, show=False, **options)


def test_a_runs_page_has_it_all_and_keeps_text_as_text(browser, tmp_path):
    options = {"name": MARKUP, "config": {MARKUP: MARKUP}, "views": [tw.views.Confusion()]}
    run = start(paused=True, folder=tmp_path / "run", **options)
    run.advance(2), run.log_text("story", "first"), run.set_lr(3e-3), run.advance(2)
    run.log_text("story", MARKUP), run.log_images("digits", torch.rand(4, 1, 8, 8))
    run.set_lr(1.0), run.advance(2), run.undo(), run.resume(), run.wait()
    tw.open_run(tmp_path / "run", show=False).to_html(tmp_path / "run.html")
    with offline(browser, tmp_path / "run.html") as page:
        expect(page.locator(".tw-state")).to_have_text("Finished")
        wait_for_ink(page, PALETTE[0])
        for selector in ("h1", "dt", "dd", ".tw-sample-text"):
            expect(page.locator(selector).first).to_have_text(MARKUP)
        expect(page.locator('.tw-view[data-kind="matrix"]')).to_be_visible()
        page.wait_for_function("() => document.querySelector('.tw-sample img').naturalWidth")
        page.get_by_label("Step of story").press("Home")
        expect(page.locator(".tw-sample-text")).to_have_text("first")
        page.get_by_role("button", name="Events").click()
        expect(page.locator(".tw-events")).to_contain_text("learning rate 1e-2 → 3e-3")
        page.get_by_role("button", name="Branches").click()
        expect(page.locator(".tw-branches")).to_contain_text("lr 1 at step 4")


def test_a_comparisons_rows_sort_and_hide_their_curves(browser, tmp_path):
    names = {"b": 1e-2, MARKUP: 1e-4, "a": 3e-3}
    runs = [start(lr, name=name).wait() for name, lr in names.items()]
    tw.compare(runs, show=False).to_html(tmp_path / "runs.html")
    with offline(browser, tmp_path / "runs.html") as page:
        rows = page.locator(".tw-runs td:first-child")
        expect(rows).to_have_text(list(names))
        page.get_by_role("button", name="lr", exact=True).click()
        expect(rows).to_have_text([MARKUP, "a", "b"])
        page.get_by_role("button", name="lr", exact=True).click()
        expect(rows).to_have_text(["b", "a", MARKUP])
        wait_for_ink(page, PALETTE[0])
        rows.first.click()
        wait_for_ink(page, PALETTE[0], present=False)
        wait_for_ink(page, PALETTE[1])
        page.locator("canvas").first.hover()
        expect(page.locator(".tw-tip").first.locator(".tw-key")).to_have_count(2)
        page.set_viewport_size({"width": 400, "height": 700})
        expect(page.locator(".tw-cue")).to_contain_text("more columns →")


def test_a_page_of_groups_has_a_band_on_every_axis(browser, tmp_path):
    runs = [start(lr, config={"width": 8}).wait() for lr in (3e-3, 3e-2)]
    tw.compare(runs, group_by="width", show=False).to_html(tmp_path / "runs.html")
    pale = """() => {
        const canvas = document.querySelector(".tw-card canvas");
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((x, i) => i % 4 === 3 && x === 46 && data[i - 1] > 180).length > 1000;
    }"""
    with offline(browser, tmp_path / "runs.html") as page:
        expect(page.locator(".tw-runs tbody tr")).to_have_text(re.compile(r"width 8.* ± "))
        expect(page.locator(".tw-shared")).to_contain_text("standard deviation over lr")
        for x, place in [("step", r"step \d"), ("epoch", r"epoch \d"), ("time", r"\d s")]:
            page.get_by_label("Horizontal axis").select_option(x)
            page.locator("canvas").first.hover()
            expect(page.locator(".tw-tip").first).to_have_text(re.compile(f"{place}.*± "))
            if x != "time":  # which depends on the machine's load
                page.wait_for_function(pale)


@pytest.mark.slow
def test_a_comparison_follows_a_live_run(desk):
    desk.execute("run = start(paused=True, show=False, name='live')")
    desk.run(0, "tw.compare(run, start(epochs=1, show=False).wait())")
    expect(desk.page.locator(".tw-comparison")).to_have_count(1)
    desk.execute("run.advance(123)")
    expect(desk.part(".tw-runs tbody tr").first).to_contain_text("123")
    wait_for_ink(desk.page, PALETTE[0])


def test_an_earlier_run_lies_under_a_live_one(desk):
    desk.execute("old = start(epochs=9, show=False, name='yesterday', batch_size=64).wait()")
    desk.show("run = start(paused=True, show=tw.Display(compare=[old]))", "Paused")
    expect(desk.part(".tw-card-head").first).to_contain_text("yesterday train")
    desk.execute("run.advance(12)")
    expect(desk.part(".tw-card-head").first).to_contain_text("yesterday valid")
    wait_for_ink(desk.page, COLORS[0])
