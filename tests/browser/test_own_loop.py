"""The user's own loop blocks its cell, and the controls still reach it."""

import pytest
from playwright.sync_api import expect

TWO_OPTIMIZERS = """
first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
optimizers = {
    "first": torch.optim.SGD(first.parameters(), 0.01),
    "second": torch.optim.SGD(second.parameters(), 0.02),
}
with tw.watch(optimizers, paused=True, show=tw.Display(speed_limit=50)) as run:
    for phase in run.phases(["early", "late"]):
        for batch in run.batches(range(10**9)):
            loss = second(first(torch.randn(8, 2))).square().mean()
            loss.backward()
            for optimizer in optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            run.log(loss=loss)
ended = run.state
"""


def test_the_controls_steer_a_loop_that_blocks_its_cell(desk):
    desk.page.evaluate("document.querySelector('.tw-state')?.remove()")
    desk.run(0, TWO_OPTIMIZERS, wait=False)
    desk.expect_state("Paused")
    expect(desk.button("Undo")).to_be_hidden()
    desk.click("Step")
    desk.expect_step(1)
    desk.field("lr/second").get_by_role("button", name="×2").click()
    desk.field("Learning rate").get_by_role("button", name="÷2").click()
    desk.click("Next phase")
    expect(desk.button("Next phase")).to_be_disabled()
    desk.click("Resume")
    expect(desk.part(".tw-position")).to_contain_text("late")
    desk.eventually(lambda: desk.inked("#1f83c9"))
    desk.click("Pause")
    desk.expect_state("Paused")
    desk.click("Stop")
    desk.expect_state("Stopped")
    assert desk.value("ended") == "stopped"
    rates = desk.value("[run.history[name].values[:2].tolist() for name in ('lr', 'lr/second')]")
    assert rates == [[0.01, 0.005], [0.02, 0.04]]
    assert desk.value("[phase.start for phase in run.plan]") == [0, 1]


def test_a_pause_that_has_to_wait_is_seen_to_be_heard(desk):
    pytest.importorskip("ipykernel", minversion="7")  # before it, the loop itself reads the clicks
    source = """
import pathlib, time
gate = pathlib.Path("validated")
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
with tw.watch(optimizer) as run:
    for batch in run.batches(range(1000)):
        optimizer.step()
        while not gate.exists():  # as in a long validation
            time.sleep(0.01)
"""
    desk.page.evaluate("document.querySelector('.tw-state')?.remove()")
    desk.run(0, source, wait=False)
    try:
        desk.expect_state("Running")
        desk.click("Pause")
        desk.expect_state("Pausing…")
    finally:
        (desk.server.root / "validated").touch()
    desk.expect_state("Paused")
    desk.click("Stop")
    desk.expect_state("Stopped")


def test_what_undo_leaves_takes_one_line_of_plain_text(desk):
    desk.show("run = start(paused=True)", "Paused")
    line = desk.part(".tw-untracked")
    expect(line).to_be_hidden()

    def leave(names):
        desk.execute(f"record_of(run).untracked = {names!r}; record_of(run).announce()")

    leave(("buffer", "<b>losses"))
    expect(line).to_have_text(
        "Undo leaves the variables buffer and <b>losses as they are. "
        'To take them back too: state=["buffer", "<b>losses"]'
    )
    height = line.bounding_box()["height"]
    leave(tuple(f"variable_{each}" for each in range(30)))
    expect(line).to_contain_text("variable_1 and 28 more")
    assert line.bounding_box()["height"] == height
    line.locator("code").click(position={"x": 5, "y": 5})
    assert desk.page.evaluate("String(getSelection())").endswith('"variable_29"]')
