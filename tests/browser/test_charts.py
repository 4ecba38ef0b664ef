"""What the canvas draws, and what it asks of the kernel."""

import base64
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from harness.made_up import add_points, blank_record
from harness.page import Page
from trainwidget.core.present.charts import COLORS
from trainwidget.core.present.curves import calm_range
from trainwidget.core.present.thinning import smoothed
from trainwidget.ui import bundle

TRAIN, VALID = COLORS[:2]
SHOW = "from trainwidget.ui import Dashboard; run, link = run_of(record); Dashboard(run).widget"
LONG = f"""
record = blank_record()
values = 1 + np.arange(1, 1_000_001) % 7 / 10
values[499_999], values[749_999] = 1e6, np.nan
add_points(record, "train/loss", values)
record.state = "finished"
{SHOW}"""

COUNT_FRAMES = """() => {
    window.frames_seen = 0;
    const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    window.count ??= (_, {content}) => window.frames_seen += !!content.data?.content?.step;
    kernel.iopubMessage.connect(window.count);
}"""


def read_at(desk, share):
    """Hover, and return the step and the training loss that the chart gives."""
    desk.page.mouse.move(0, 0)
    tip = desk.part(".tw-tip").first
    expect(tip).to_be_hidden()
    desk.page.mouse.move(*desk.point(share))
    expect(tip).to_be_visible()
    step = tip.locator(".tw-tip-step").text_content().removeprefix("step ").replace(",", "")
    return int(step), float(tip.locator(".tw-value").first.text_content())


def test_the_curves_are_drawn_and_hover_reads_the_history(desk):
    desk.show("run = start(epochs=8)", "Finished")
    expect(desk.part(".tw-card:visible .tw-title")).to_have_text(
        ["loss", "accuracy", "learning rate"]
    )
    desk.eventually(lambda: len(desk.inked(TRAIN)) > 200 and len(desk.inked(VALID)) > 100)
    assert desk.inked("#f5c518")  # the star
    step, loss = read_at(desk, 0.6)
    assert 30 < step < 60
    truth = desk.value(f"run.history['train/loss'].values[{step - 1}]")
    assert loss == pytest.approx(truth, rel=0.005)


def test_the_strip_shows_where_a_rate_typed_in_a_warm_up_will_lead(desk):
    desk.show("run = start(epochs=15, scheduler='one_cycle', paused=True)", "Paused")
    expect(desk.part(".tw-peak:visible")).to_contain_text("will rise to")
    desk.execute("run.set_lr(0.02)")
    peak = lambda: float(desk.part(".tw-peak:visible").text_content().split()[-1])  # noqa: E731
    desk.eventually(lambda: peak() == pytest.approx(0.05, rel=0.02))
    assert min(desk.inked(COLORS[2], "learning rate")) < 0.3
    desk.execute("run.advance(100)")
    expect(desk.part(".tw-peak:visible")).to_have_count(0)


def test_the_numbers_are_the_present_ones_under_a_zoom_and_in_a_pause(desk):
    desk.show("run = start(paused=True); run.advance(150)", "Paused")
    desk.expect_step(150)
    values = desk.part(".tw-card-head .tw-value")
    whole = values.all_text_contents()
    desk.drag(desk.point(0.12), desk.point(0.25))
    desk.eventually(lambda: read_at(desk, 0.9)[0] < 50)
    desk.click("×2")
    expect(values).to_have_text([*whole[:-1], "0.1"])


def test_signs_and_names_on_a_chart_do_not_cover_each_other(desk):
    alarm = "record.events.insert(0, dict(step=210, kind='alarm', source='guard', reason='Up.'))"
    desk.show(f"record = steered_record(); {alarm}; {SHOW}", "Running")
    desk.eventually(lambda: desk.inked(TRAIN))
    places = {text: y for text, _, y in desk.written()}
    assert places["◆"] - places["⚠"] > 11
    assert places["▲"] - places["fine-tune"] > 11  # the sign for a spike marks the plot's top
    expect(desk.part(".tw-card:has(.tw-best:visible) .tw-title")).to_have_text("loss")


def test_an_axis_has_two_labels_however_short_it_is(desk):
    spans = np.sort(10 ** np.random.default_rng(0).uniform(-2, 1, (300, 2))).tolist()
    script = f"""spans => {{ {bundle.script("scale.js")}
        const both = span => [true, false].map(log => ticksOf(axisOf(span, [0, 1], log), 2));
        return spans.flatMap(both);
    }}"""
    assert min(map(len, desk.page.evaluate(script, spans))) == 2


def test_the_axis_switches_and_a_click_still_finds_its_step(desk):
    desk.show("run = start(paused=True, epochs=8, show=tw.Display(x='epoch'))", "Paused")
    desk.execute("run.advance(60)")
    desk.expect_step(60)
    desk.eventually(lambda: {"epoch", "8"} <= {text for text, _, _ in desk.written()})
    box, ticks = desk.canvas().bounding_box(), {text: x for text, x, _ in desk.written()}
    desk.page.mouse.click(box["x"] + ticks["4"], box["y"] + 50)
    expect(desk.part(".tw-confirm")).to_contain_text("Rewind to step 40?")
    desk.dashboard().get_by_label("Horizontal axis").select_option("time")
    desk.eventually(lambda: "0 s" in [text for text, _, _ in desk.written()])
    desk.dashboard().get_by_label("Horizontal axis").select_option("step")
    desk.eventually(lambda: "80" in [text for text, _, _ in desk.written()])


def test_chosen_series_share_a_chart_and_a_mistyped_one_is_named(desk):
    charts = {"held out": ["valid/loss", "valid/accuracy", "valid/f1"]}
    desk.show(f"run = start(epochs=2, show=tw.Display(charts={charts}))", "Finished")
    expect(desk.part(".tw-card-head").nth(1)).to_have_text(re.compile("held out.*loss.*accuracy"))
    expect(desk.part(".tw-undrawn")).to_have_text(re.compile("'valid/f1'.*train/loss"))


def test_a_ruin_that_was_undone_does_not_stretch_the_axis(desk):
    def labels():
        return [text for text, _, _ in desk.written() if "." in text]

    desk.show("run = start(paused=True); run.advance(60)", "Paused")
    desk.expect_step(60)
    desk.eventually(labels)
    before = labels()
    desk.execute("run.set_lr(30); run.advance(20); run.undo()")
    expect(desk.part(".tw-ghost")).to_have_count(1)
    assert labels() == before


def test_in_a_narrow_chart_the_values_leave_the_curves_free(desk):
    desk.show("run = start(epochs=3)", "Finished")
    desk.dashboard().evaluate("box => box.style.width = '600px'")
    desk.eventually(lambda: desk.canvas().bounding_box()["width"] < 320)
    read_at(desk, 0.5)
    chart, tip = desk.canvas().bounding_box(), desk.part(".tw-tip").first.bounding_box()
    assert tip["y"] >= chart["y"] + chart["height"] - 1


def test_log_scale_and_smoothing_change_the_drawing(desk):
    desk.show(f"record = steered_record(); {SHOW}", "Running")
    desk.eventually(lambda: desk.inked(TRAIN))
    smooth, depth = len(desk.inked(TRAIN)), np.median(desk.inked(VALID))
    desk.click("Smooth")
    desk.eventually(lambda: len(desk.inked(TRAIN)) > 1.5 * smooth)
    desk.click("Log scale")
    desk.eventually(lambda: np.median(desk.inked(VALID)) < depth - 0.05)


def test_a_long_curve_shows_its_spike_and_nan_and_zooms_to_every_point(desk):
    desk.show(LONG, "Finished")
    desk.click("Smooth")
    desk.eventually(lambda: len(desk.inked(TRAIN)) > 5000)  # not flattened by the spike
    assert desk.inked("#d32f2f")  # the cross for the NaN
    for _ in range(4):
        desk.drag(desk.point(0.3), desk.point(0.35))
    desk.eventually(lambda: 0 < read_at(desk, 0.9)[0] - read_at(desk, 0.2)[0] < 30)
    readings = lambda: [read_at(desk, share) for share in (0.3, 0.5, 0.7)]  # noqa: E731
    desk.eventually(lambda: all(v == pytest.approx(1 + s % 7 / 10) for s, v in readings()))
    desk.click("Show all")
    desk.eventually(lambda: read_at(desk, 0.9)[0] > 800_000)


def test_the_canvas_and_matplotlib_choose_the_same_range(desk):
    random, cases = np.random.default_rng(0), []
    for _ in range(60):
        lengths = random.integers(1, 200, random.integers(1, 4))
        cases.append([random.standard_cauchy(length) for length in lengths])
    script = f"cases => {{ {bundle.script('scale.js')}; return cases.map(calmRange) }}"
    drawn = desk.page.evaluate(script, [[curve.tolist() for curve in case] for case in cases])
    np.testing.assert_allclose(drawn, [calm_range(case) for case in cases])


def test_a_curve_that_streams_in_stays_small_and_true_to_the_history(desk):
    page, random = Page(record := blank_record()), np.random.default_rng(0)
    for piece in range(750):
        values = random.normal(size=40)
        if piece == 700:
            values[10], values[30] = 1e9, np.nan
        add_points(record, "train/loss", values)
        page.poll()
    page.dashboard.close()
    script = f"""text => {{
        const [frames, buffers] = JSON.parse(text);
        {bundle.script("store.js")}
        const store = new Store();
        return frames.map((frame, i) => {{
            const bytes = Uint8Array.from(atob(buffers[i]), letter => letter.charCodeAt(0));
            store.apply(frame, new Uint8Array([0, ...bytes]).subarray(1));
            const curve = store.curve("train/loss");
            return i === 20 || i === 749 ? structuredClone(curve) : null;
        }}).filter(Boolean);
    }}"""
    buffers = [base64.b64encode(buffer).decode() for buffer in page.buffers]
    early, late = desk.page.evaluate(script, json.dumps([page.frames, buffers]))
    assert early["steps"] == list(range(1, 841))
    assert len(late["steps"]) < 4000 and {28_011, 28_031, 30_000} <= set(late["steps"])
    values = record.history["train/loss"].values
    for curve in (early, late):
        at = np.array(curve["steps"]) - 1
        np.testing.assert_equal(curve["values"], values[at])
        np.testing.assert_allclose(curve["smooth"], smoothed(values, at), atol=1e-12)


def test_no_frames_come_while_the_dashboard_is_out_of_sight(desk):
    desk.show("run = start(show=tw.Display(speed_limit=200))", "Running")
    desk.page.evaluate(COUNT_FRAMES)
    desk.page.wait_for_function("window.frames_seen > 45")  # more than one grant of credit

    def frames_during_steps():
        before = desk.page.evaluate("window.frames_seen")
        desk.until(f"run.progress.step > {desk.value('run.progress.step') + 100}")
        return desk.page.evaluate("window.frames_seen") - before

    desk.dashboard().evaluate("box => box.parentElement.style.display = 'none'")
    desk.eventually(lambda: frames_during_steps() == 0)
    desk.execute("run.pause()")
    desk.dashboard().evaluate("box => box.parentElement.style.display = ''")
    desk.expect_step(desk.value("run.progress.step"))


def test_a_display_gives_large_type_chosen_controls_and_a_reference_line(desk):
    reference = "{'accuracy': {'chance': 0.5}}"
    display = f"tw.Display(large=True, controls=['pause', 'step'], reference={reference})"
    desk.show(f"run = start(paused=True, show={display}); run.advance(20)", "Paused")
    expect(desk.part(".jupyter-button:visible")).to_have_text(["Resume", "Step"])
    expect(desk.button("Step")).to_have_css("font-size", "19px")
    assert "chance" in [text for text, _, _ in desk.written("accuracy")]


def test_everything_fits_in_500_pixels(desk):
    desk.show("run = start(epochs=3)", "Finished")
    desk.dashboard().evaluate("box => box.style.width = '500px'")
    desk.click("More")
    expect(desk.part(".tw-code")).to_have_text(re.compile("replay"))
    overhanging = """box => [...box.querySelectorAll("button, input, select, canvas, pre, .tw-key")]
        .filter(part => part.getBoundingClientRect().right > box.getBoundingClientRect().right)
        .map(part => part.outerHTML)"""
    assert desk.dashboard().evaluate(overhanging) == []


def test_the_canvas_follows_the_theme(desk):
    desk.show(f"record = steered_record(); {SHOW}", "Running")
    desk.eventually(lambda: desk.inked("#ffffff"))  # the paper behind a mark
    desk.command("apputils:change-theme", {"theme": "JupyterLab Dark"})
    try:
        desk.eventually(lambda: desk.inked("#111111") and not desk.inked("#000000"))
    finally:
        desk.command("apputils:change-theme", {"theme": "JupyterLab Light"})
        expect(desk.page.locator("body")).to_have_attribute("data-jp-theme-light", "true")
        desk.page.locator("#jupyterlab-splash").wait_for(state="detached")


def test_where_only_answers_arrive_the_page_asks_for_each_frame(desk):
    desk.page.evaluate("window.google = {colab: {}}")
    try:
        desk.show("run = start(show=tw.Display(speed_limit=50))", "Running")
    finally:
        desk.page.evaluate("delete window.google")
    desk.eventually(lambda: desk.inked(VALID))
    threads = "[thread.name for thread in __import__('threading').enumerate()]"
    desk.until(f"'trainwidget-frames' not in {threads}")
    desk.click("Pause")
    desk.expect_state("Paused")
    desk.expect_step(desk.value("run.progress.step"))
    expect(desk.button("Resume")).to_be_enabled()

    # The asking ends with the run, and begins again if the run goes on.
    desk.click("Stop")
    desk.expect_state("Stopped")
    desk.page.mouse.move(0, 0)
    desk.until("record_of(run).watched_until - __import__('time').monotonic() < 3")
    desk.execute("run.add_epochs(10_000)")
    desk.expect_state("Running")
    desk.click("Pause")
    desk.expect_state("Paused")
