"""Try 3, the Branches pane, Redo, a retraining that is called off, and a roll-back."""

import re

from playwright.sync_api import expect

from trainwidget.core.present.charts import BRANCH_COLORS, COLORS

HELD_UP = """
import threading
free = threading.Event()
free.set()
def loss(out, y):
    free.wait(0.05)
    return torch.nn.functional.cross_entropy(out, y)
batches = [(torch.randn(4, 2), torch.arange(4) % 2) for _ in range(200)]  # a single epoch
model = torch.nn.Linear(2, 2)
trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss)
run = trainer.start(batches, epochs=1, paused=True)
run.advance(190)
"""

OWN_LOOP = """
torch.manual_seed(0)
X, model = torch.randn(64, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with tw.watch(optimizer, model=model, show=tw.Display(speed_limit=40)) as run:
    for _ in range(10_000):
        optimizer.zero_grad()
        (loss := (model(X) - X[:, :1]).abs().mean()).backward()
        optimizer.step()
        run.log(loss=loss)
"""


def test_try_3_fans_out_and_a_click_switches_to_a_loser_and_back(desk):
    desk.show("run = start(paused=True); run.advance(10)", "Paused")
    expect(desk.button("Branches")).to_be_hidden()
    desk.click("More")
    desk.dashboard().get_by_label("Length of each try").select_option(label="20 steps")
    desk.button("Try 3").dblclick()
    expect(desk.part(".tw-notice")).to_contain_text("Kept lr 0.15")
    names = ["lr 1.67e-2 at step 10", "lr 5e-2 at step 10"]
    expect(desk.part(".tw-ghost:visible")).to_have_text(names)
    desk.eventually(lambda: all(map(desk.inked, BRANCH_COLORS[:2])))
    best = desk.value("weights()")
    desk.click("Branches")
    rows, current = desk.part(".tw-branch"), desk.part('.tw-branch[aria-current="true"]')
    expect(rows).to_have_text([*names, "lr 0.15 at step 10"])
    rows.first.click()
    expect(current).to_have_text(names[0])
    assert desk.value("[run.lr, run.progress.step]") == [0.0167, 30]
    rows.last.press("Enter")
    expect(current).to_have_text("lr 0.15 at step 10")
    assert desk.value("weights()") == best


def test_the_star_says_that_a_trials_lower_point_does_not_count(desk):
    desk.show("run = start(paused=True); run.advance(epochs=1)", "Paused")
    expect(desk.part(".tw-best:visible")).not_to_have_class(re.compile("tw-beaten"))
    desk.execute("run.try_out('lr', [run.lr, 2 * run.lr], steps=3)")
    assert desk.value("bool(run.history['valid/loss'].values[-1] < run.best.value)")
    expect(desk.part(".tw-best:visible")).to_have_class(re.compile("tw-beaten"))


def test_undo_says_where_it_goes_and_redo_comes_back(desk):
    desk.show(
        "run = start(paused=True); run.advance(7); run.set_lr(0.2); run.advance(20)", "Paused"
    )
    desk.execute("run.stop()")
    desk.expect_state("Stopped")
    last = desk.value("weights()")
    desk.button("Undo").hover()
    expect(desk.part(".tw-position")).to_contain_text("Rewind to step 7, before: learning rate")
    desk.click("Undo")
    expect(desk.part(".tw-position")).to_have_text(re.compile("step 7$"))
    desk.click("Redo")
    desk.expect_step(27)
    expect(desk.button("Redo")).to_be_hidden()
    assert desk.value("weights()") == last


def test_a_retraining_is_foretold_and_pause_calls_it_off(desk):
    desk.show(HELD_UP, "Paused")
    last = desk.value("weights()")
    desk.execute("free.clear()")
    desk.eventually(lambda: desk.inked(COLORS[0]))
    desk.page.mouse.click(*desk.point(0.8))
    expect(desk.part(".tw-confirm")).to_contain_text(re.compile(r"It retrains 1\d\d steps, in "))
    desk.click("Rewind")
    expect(desk.part(".tw-position")).to_contain_text(re.compile(r"retraining to step 1\d\d, \d+%"))
    desk.click("Pause")
    desk.expect_state("Paused")
    desk.expect_step(190)
    expect(desk.part(".tw-message:visible")).to_have_count(0)
    assert desk.value("weights()") == last


def test_a_knob_turned_after_the_finish_trains_on(desk):
    desk.show("run = start(epochs=2, knobs=[tw.Knob('augment', False)])", "Finished")
    desk.field("augment").get_by_role("checkbox").check()
    desk.expect_step(40)
    assert desk.value("run.knobs['augment']") is True


def test_undo_in_a_loop_of_ones_own_rolls_back_and_shades_the_stretch(desk):
    desk.page.evaluate("document.querySelector('.tw-state')?.remove()")
    desk.run(0, OWN_LOOP, wait=False)
    desk.expect_state("Running")
    desk.click("×2")
    expect(desk.button("Undo")).to_have_attribute("title", re.compile("Roll the weights back"))
    desk.click("Undo")
    expect(desk.part(".tw-taken-back:visible")).to_have_text("rolled back")
    desk.click("More")
    for name in ("Redo", "Reset", "Try 3"):
        expect(desk.button(name)).to_be_hidden()
    desk.click("Stop")
    desk.expect_state("Stopped")
    assert desk.value("[run.lr, len(events('roll_back'))]") == [0.01, 1]
