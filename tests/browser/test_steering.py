"""Each control is used as a person would use it, and the training is asked what happened."""

import re

import pytest
from playwright.sync_api import expect

SLOW = "show=tw.Display(speed_limit=50)"


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_pause_step_resume_and_stop(desk):
    desk.show(f"run = start({SLOW})", "Running")
    expect(desk.part(".tw-pace")).to_have_text(re.compile(r"[\d.]+ steps/s · [\d:]+ left"))
    desk.click("Pause")
    desk.expect_state("Paused")
    expect(desk.part("[aria-live]")).to_contain_text("Paused")
    step, before = desk.value("run.progress.step"), desk.value("weights()")
    desk.click("Step")
    desk.expect_step(step + 1)
    desk.until("run.state == 'paused'")
    assert desk.value("run.progress.step") == step + 1 and desk.value("weights()") != before
    desk.dashboard().get_by_label("Step by").select_option("epoch")
    desk.click("Step")
    desk.until(f"run.state == 'paused' and run.progress.step == {(step + 1) // 10 * 10 + 10}")
    desk.click("Resume")
    desk.until(f"run.state == 'running' and run.progress.step > {step + 12}")
    desk.click("Stop")
    desk.expect_state("Stopped")
    assert desk.value("[e['source'] for e in run.events]") == ["control"] * 5
    expect(desk.button("Pause")).to_be_disabled()
    expect(desk.button("Pause")).to_have_attribute("title", re.compile("The run has stopped"))


def test_the_rate_is_typed_halved_and_doubled(desk):
    desk.show("run = start(paused=True)", "Paused")
    box = desk.dashboard().get_by_role("textbox", name="Learning rate")
    box.fill("0.0123")
    box.press("Enter")
    desk.until("run.lr == 0.0123")
    desk.click("÷2")
    expect(box).to_have_value("6.15e-3")
    desk.button("×2").dblclick()
    desk.until("run.lr == 0.0246")
    desk.click("Step")
    desk.until("'lr' in run.history")
    assert desk.value("run.history['lr'].values.tolist()") == [0.0246]
    box.fill("quick")
    box.press("Enter")
    expect(desk.part(".tw-refusal")).to_contain_text("“quick” is not a rate")
    desk.run(1, "run.set_lr(3e-4)")
    box.blur()
    expect(box).to_have_value("3e-4")
    expect(desk.part(".tw-latest")).to_have_text("step 1 · learning rate 2.46e-2 → 3e-4")


def test_the_slider_stays_under_the_hand_and_one_drag_is_one_intervention(desk):
    swing = "tw.Schedule.by_epoch(lambda epoch: 1e-2 if epoch % 2 else 1e-5)"
    desk.show(f"run = start(paused=True, scheduler={swing})", "Paused")
    handle = desk.dashboard().get_by_role("slider", name="Learning rate")
    box = desk.dashboard().get_by_role("textbox", name="Learning rate")
    expect(box).to_have_value("1e-5")
    x, y = centre(handle)
    desk.page.mouse.move(x, y)
    desk.page.mouse.down()
    desk.page.mouse.move(x + 30, y, steps=6)
    held = handle.get_attribute("aria-valuenow")
    desk.execute("run.advance(steps=11)")
    expect(box).to_have_value("1e-2")
    assert handle.get_attribute("aria-valuenow") == held
    assert desk.value("events('set_lr')") == []
    desk.page.mouse.up()
    desk.until("events('set_lr')")
    assert desk.value("[e['lr'] for e in events('set_lr')]") == [
        pytest.approx(10 ** float(held), rel=0.15)
    ]
    desk.page.mouse.move(0, 0)
    desk.execute("run.set_lr(0.1)")
    expect(handle).to_have_attribute("aria-valuenow", "-1.0")


def test_next_phase_and_add_epochs(desk):
    phases = "[tw.Phase('<i>head</i>', epochs=50), tw.Phase('$all$', epochs=1, lr=0.01)]"
    desk.show(f"run = start(paused=True, phases={phases})", "Paused")
    expect(desk.part(".tw-phase")).to_have_text(["<i>head</i>", "$all$"])
    desk.button("Next phase").dblclick(delay=60)  # it counts once
    expect(desk.part(".tw-phase[aria-current]")).to_have_text("$all$")
    assert desk.value("[run.progress.phase, run.lr]") == ["$all$", 0.01]
    desk.click("Resume")
    desk.expect_state("Finished")
    desk.click("More")
    desk.dashboard().get_by_label("Epochs to add").fill("2")
    desk.click("Add epochs")
    desk.expect_step(30)
    desk.until("run.state == 'finished' and run.progress.step == 30")


def test_the_speed_limit(desk):
    desk.show(f"run = start({SLOW})", "Running")
    menu = desk.dashboard().get_by_label("Speed limit")
    menu.select_option(index=3)
    desk.until("record_of(run).speed_limit == 5")
    menu.select_option(index=0)
    desk.until("record_of(run).speed_limit is None")


def test_knobs_reach_the_model_and_the_users_function(desk):
    flip = "tw.Knob('$flip$', False, on_change=seen.append)"
    knobs = f"['dropout', 'batch_size', {flip}]"
    desk.show(f"seen = []; run = start(paused=True, knobs={knobs})", "Paused")
    x, y = centre(desk.dashboard().get_by_role("slider", name="dropout"))
    desk.drag((x, y), (x + 40, y))
    desk.until("model[2].p > 0.1")
    desk.dashboard().get_by_role("checkbox", name="$flip$").check()
    desk.until("seen[-1:] == [True]")
    desk.dashboard().get_by_role("combobox", name=re.compile("batch.size")).select_option("64")
    desk.until("len(events('set_knob')) == 3")
    desk.execute("run.advance(epochs=1)")
    assert desk.value("run.progress.step") == 5
    desk.execute("run.set_knob('$flip$', False)")
    expect(desk.dashboard().get_by_role("checkbox")).not_to_be_checked()


def test_the_controls_work_by_keyboard(desk):
    desk.show("run = start(paused=True)", "Paused")
    keys = desk.page.keyboard
    desk.button("Resume").focus()
    keys.press("Tab")
    keys.press("Enter")
    desk.expect_step(1)
    keys.press("Space")
    desk.expect_step(2)
    desk.dashboard().get_by_role("slider", name="Learning rate").focus()
    keys.press("ArrowUp")
    desk.until("run.lr > 0.05")
    desk.canvas().focus()
    keys.press("End")
    expect(desk.part("[aria-live]")).to_contain_text(re.compile(r"step 2\s+train"))


def test_the_panes_and_copy_as_python(desk):
    loss = "lambda out, y: print('<b>seen</b>') or torch.nn.functional.cross_entropy(out, y)"
    source = f"run = start({loss}, epochs=3, paused=True); run.advance(4); run.set_lr(0.02)"
    desk.show(f"{source}; run.resume()", "Finished")
    desk.click("Events")
    expect(desk.part(".tw-events tbody tr").nth(1)).to_contain_text("learning rate 5e-2 → 2e-2")
    desk.click("Epochs")
    expect(desk.part(".tw-epochs tbody tr")).to_have_count(3)
    epoch, best = desk.value("[run.best.epoch, run.best.value]")
    expect(desk.part(".tw-starred td").first).to_have_text(str(epoch))
    expect(desk.part(".tw-starred")).to_contain_text(f"{best:.4g}")
    desk.part(".tw-tab-output.tw-unread").click()
    expect(desk.part(".tw-output")).to_contain_text("<b>seen</b>")
    desk.click("More")
    desk.click("Copy as Python")
    expect(desk.part(".tw-copy")).to_contain_text("Copied")
    copied = desk.page.evaluate("navigator.clipboard.readText()")
    assert copied == "replay=[\n    tw.at(4).set_lr(0.02),\n]"


def test_an_error_shows_with_the_users_own_frames(desk):
    source = "def my_loss(out, y):\n    raise ValueError('<no good>')\nrun = start(my_loss)"
    desk.show(source, "Failed")
    expect(desk.part(".tw-error")).to_contain_text(re.compile("my_loss.*<no good>", re.DOTALL))
    expect(desk.part(".tw-error")).not_to_contain_text("stepper")
