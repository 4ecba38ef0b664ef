"""Undo, reset, a click on the chart, the rescue offer and the rate sweep."""

import re

from playwright.sync_api import expect

from trainwidget.ui.bundle import script

EXPLODING = """
def loss(out, y):
    return torch.nn.functional.mse_loss(out, torch.nn.functional.one_hot(y, 2).float())
run = start(loss, paused=True, epochs=30)
run.advance(100)
run.set_lr(1000.0)
run.resume()
"""


def test_undo_and_reset_go_back_and_leave_a_ghost(desk):
    desk.show("run = start(paused=True); first = weights(); run.advance(12)", "Paused")
    expect(desk.button("Undo")).to_be_disabled()
    before = desk.value("weights()")
    desk.click("×2")
    desk.until("run.lr == 0.1")
    desk.execute("run.advance(20)")
    desk.expect_step(32)
    desk.click("Undo")
    desk.expect_step(12)
    expect(desk.part("[aria-live]")).to_contain_text(re.compile(r"Paused.*step 12\."))
    assert desk.value("[run.lr, weights()]") == [0.05, before]
    expect(desk.part(".tw-ghost:visible")).to_have_text("lr 0.1 at step 12")
    desk.page.mouse.move(*desk.point(0.22))
    expect(desk.part(".tw-tip:visible")).to_contain_text("lr 0.1 at step 12")
    desk.click("More")
    expect(desk.part(".tw-facts")).to_contain_text("can go back exactly, as far as its start")
    desk.click("Reset")
    desk.expect_step(0)
    assert desk.value("weights() == first")


def test_a_click_on_the_chart_rewinds_only_once_it_is_confirmed(desk):
    desk.show("run = start(epochs=8)", "Finished")
    dialog = desk.dashboard().get_by_role("dialog", name="Rewind")
    desk.eventually(lambda: desk.inked("#f5c518"))
    desk.page.mouse.click(*desk.point(0.5))
    desk.click("Cancel")
    desk.page.mouse.dblclick(*desk.point(0.5))
    expect(dialog).to_have_count(0)
    assert desk.value("[run.state, run.progress.step]") == ["finished", 80]
    desk.page.mouse.click(*desk.point(0.3))
    step = int(re.search(r"step (\d+)", dialog.text_content())[1])
    assert 5 < step < 30
    desk.click("Rewind")
    desk.expect_state("Paused")
    assert desk.value("[run.progress.step, len(run.history['lr'])]") == [step, step]


def test_the_offer_after_an_explosion_rescues_the_run(desk):
    desk.show(EXPLODING, "Paused")
    offer = desk.part(".tw-notice.tw-alarm").get_by_role("button", name="Rescue")
    expect(offer).to_be_enabled()
    expect(desk.part("[aria-live]")).to_contain_text(desk.value("record_of(run).notice.text"))
    offer.click()
    desk.expect_state("Finished")
    assert desk.value("[e['source'] for e in events('rescue')]") == ["control"]
    assert desk.value("run.history['train/loss'].values.max()") < 10


def test_the_sweeps_axis_holds_a_noisy_curve_up_to_where_it_breaks_down(browser):
    rates = [10.0**power for power in range(-6, 2)]
    losses = [0.10, 0.09, 0.30, 0.25, 0.20, 0.35, 2.0, 90.0]
    with browser.new_page() as page:
        code = f"(args) => {{ {script('sweep.js')} return sweepRange(...args); }}"
        low, high = page.evaluate(code, [rates, losses, 1e-2])
    assert low < 0.09 and 0.35 < high < 1


def test_find_rate_plots_its_sweep_and_offers_a_rate(desk):
    desk.show("run = start(paused=True); first = weights()", "Paused")
    desk.click("More")
    desk.click("Find rate")
    use = desk.part(".tw-sweep").get_by_role("button", name="Use")
    expect(use).to_be_visible()
    found = desk.value("float(f'{record_of(run).sweep.lr:.3g}')")
    expect(desk.part(".tw-card:visible")).to_have_count(1)  # no empty charts
    assert float(use.text_content().removeprefix("Use ")) == found
    use.dblclick()
    desk.until(f"run.lr == {found}")
    assert desk.value("len(events('set_lr'))") == 1
    assert desk.value("weights() == first")
    desk.click("Close")
    expect(desk.part(".tw-sweep")).to_be_hidden()


def test_under_a_schedule_the_offer_says_that_it_is_the_peak(desk):
    phases = "[tw.Phase('a', epochs=9, lr=1e-3, scheduler='one_cycle')]"
    desk.show(f"run = start(paused=True, phases={phases}); run.find_lr()", "Paused")
    head = desk.part(".tw-sweep .tw-card-head")
    expect(head).to_contain_text(re.compile(r"rising from \S+Use \S+ as the peak"))


def test_a_run_that_finishes_in_ruins_offers_the_rescue(desk):
    desk.show(EXPLODING.replace("advance(100)", "advance(299)"), "Finished")
    banner = desk.part(".tw-notice.tw-alarm")
    expect(banner).to_contain_text("The rate was raised at step 299")
    banner.get_by_role("button", name="Rescue: back to step 299").click()
    expect(banner).to_have_count(0)
    desk.expect_state("Finished")
    assert desk.value("[run.progress.step, run.lr, len(events('rescue'))]") == [300, 0.05, 1]
