"""The System pane, and the title of a hidden tab."""

import re

from playwright.sync_api import expect

# Playwright keeps every page visible.
HIDE = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_an_attached_notebook_shows_the_figures_that_the_job_could_read(desk, tmp_path):
    folder = repr(str(tmp_path / "run"))
    desk.show(f"job = start(folder={folder}, show=False)\nrun = tw.open_run({folder})", "Running")
    desk.part(".tw-tab-system").click()
    gauges = desk.part(".tw-gauge:visible")
    texts = [r"steps/s [\d,.]+", r"data wait \d+%", r"CPU \d+%", r"memory [\d.]+ [MG]B"]
    expect(gauges).to_have_text(list(map(re.compile, texts)))
    expect(gauges.first.locator("polyline")).to_have_attribute("points", re.compile(r"(\S+ ){3}"))


def test_a_hidden_tab_says_that_the_run_wants_attention_or_has_ended(desk):
    desk.show("run = start(paused=True)", "Paused")
    page, title = desk.page, desk.page.title()
    page.evaluate(HIDE, True)
    try:
        desk.execute("run.advance(30); run.set_lr(1e9); run.resume()")
        expect(page).to_have_title(f"(Needs attention) {title}")
        desk.execute("run.stop()")
        expect(page).to_have_title(f"(Stopped) {title}")
    finally:
        page.evaluate(HIDE, False)
    expect(page).to_have_title(title)
