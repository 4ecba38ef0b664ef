"""Why? opens a card, whose button cures the run."""

from playwright.sync_api import expect


def test_why_names_the_cause_and_its_button_sets_the_rate(desk):
    desk.show("run = start(paused=True, epochs=20); run.set_lr(1e-7); run.advance(40)", "Paused")
    before = desk.value("weights()")
    desk.click("Why?")
    card = desk.part(".tw-report")
    expect(card).to_contain_text("rate_too_low")
    assert desk.value("weights()") == before
    card.get_by_role("button", name="Use").click()
    desk.until("run.lr > 1e-3")
    expect(card).to_be_hidden()
    desk.execute("run.advance(100)")
    desk.click("Why?")
    expect(card).to_contain_text("Nothing found")
    expect(card.get_by_text("Checked: not_in_optimizer")).to_be_visible()
    card.get_by_role("button", name="Close").click()
    expect(card).to_be_hidden()
