import gc
import weakref
from dataclasses import replace

import pytest

import trainwidget as tw
from harness.made_up import add_points, blank_record, run_of
from tests.support import adam, network, wait_until
from trainwidget.core.commands import CommandError, command
from trainwidget.core.display import Display
from trainwidget.core.facts import KnobStatus, Notice, PhaseStatus
from trainwidget.core.run import record_of
from trainwidget.ui import Dashboard


def hand_on(widget):
    return [name for name in widget._dom_classes if name.startswith("tw-hand-")]


def test_only_supported_commands_have_controls(show):
    record = blank_record()
    record.commands = dict.fromkeys(["pause", "resume", "stop"])
    assert list(show(record).buttons()) == ["Pause", "Stop"]


def test_the_display_picks_the_controls(show):
    record = blank_record()
    record.display = Display(controls=["reset", "pause", "speed"])
    page = show(record)
    assert list(page.buttons()) == ["Pause", "Reset"]
    assert page.texts() == ["Speed limit"]


@pytest.mark.parametrize("chosen", [[], ["why"], ["stop"], ["undo"], ["lr", "more"]])
def test_no_choice_of_controls_leaves_a_pause_without_a_way_out(show, chosen):
    record = blank_record()
    record.display = Display(controls=chosen)
    page = show(record)
    running = set(page.buttons())
    assert "Pause" not in running and ("Stop" in running) == ("stop" in chosen)
    record.set_state("paused")
    page.poll()
    page.buttons()["Resume"].click(), page.buttons()["Stop"].click()
    assert page.link.sent == [("resume", {}), ("stop", {})]
    record.set_state("running")
    page.poll()
    assert set(page.buttons()) == running


def test_a_control_that_cannot_apply_is_disabled_with_the_reason(show):
    record = blank_record()
    record.commands["undo"], record.earliest = "Nothing to undo.", 1200
    buttons = show(record).buttons()
    assert (buttons["Undo"].disabled, buttons["Undo"].tooltip) == (True, "Nothing to undo.")
    assert buttons["Reset"].disabled and "step 1,200" in buttons["Reset"].tooltip
    assert not buttons["Stop"].disabled


def test_pause_becomes_resume_with_no_browser_there(show):
    page = show(record := blank_record())
    record.set_state("paused")
    record.announce()
    wait_until(lambda: "Resume" in page.buttons())
    page.buttons()["Resume"].click()
    assert page.link.sent == [("resume", {})]


def test_steady_frames_leave_the_controls_alone_but_a_notice_shows_at_once(show, monkeypatch):
    monkeypatch.setattr("trainwidget.ui.dashboard.FOLLOW_SECONDS", 3600)
    page = show(record := blank_record())
    _, box, *_ = page.field("Learning rate")
    page.say(type="ask", credit=40)
    wait_until(lambda: page.frames)
    record.lr = 0.5
    add_points(record, "train/loss", [1.0])
    record.announce()
    wait_until(lambda: page.curves)
    assert box.value == "1e-3"
    record.notice = Notice("warning", "Look here.")
    record.announce()
    wait_until(lambda: "Look here." in page.texts())
    assert box.value == "0.5"


def test_following_the_run_sends_no_command(show):
    page = show(record := blank_record())
    slider, box, *_ = page.field("Learning rate")
    for rate, text in [(1e-9, "1e-9"), (0.0, "0"), (35.0, "35"), (1 / 3, "0.333")]:
        record.lr = record.speed_limit = rate
        page.poll()
        assert box.value == text
    assert slider.value == pytest.approx(1 / 3, rel=0.06)
    assert page.link.sent == []


def test_a_typed_rate_is_exact_and_stays_as_typed(show):
    page = show(record := blank_record())
    page.poll()
    _, box, *_ = page.field("Learning rate")
    box.value = " 0.00012345 "
    page.poll()
    assert box.value == " 0.00012345 "  # not put back while the command is on its way
    assert page.link.sent == [("set_lr", {"lr": 0.00012345})]
    record.lr = 0.00012345
    page.link.answer_all()
    page.poll()
    assert box.value == "1.2345e-4"


@pytest.mark.parametrize("typed", ["fast", "", "-1", "nan", "inf", "<b>1</b>"])
def test_a_bad_typed_rate_is_explained_and_put_back(show, typed):
    page = show(blank_record())
    page.poll()
    _, box, *_ = page.field("Learning rate")
    box.value = typed
    page.poll()
    assert (page.link.sent, box.value) == ([], "1e-3")
    (complaint,) = [text for text in page.texts() if "number" in text]
    assert "<" not in complaint


def test_quick_clicks_on_double_all_count(show):
    page = show(blank_record())
    for name in ("×2", "×2", "÷2"):
        page.buttons()[name].click()
    assert [args["lr"] for _, args in page.link.sent] == [2e-3, 4e-3, 2e-3]


def test_the_slider_is_left_alone_under_the_hand(show):
    page = show(record := blank_record())
    slider, box, *_ = page.field("Learning rate")
    record.lr = 1e-8
    page.poll(hands=hand_on(slider))
    assert (slider.value, slider.min, box.value) == (pytest.approx(1e-3), -6, "1e-8")
    page.poll()
    assert slider.value == pytest.approx(1e-8)


def test_each_kind_of_knob_sends_its_value_and_follows_the_run(show):
    record = blank_record()
    record.knobs = (
        KnobStatus("decay", "slider", 0.0, 1e-5, 0.1, log=True),
        KnobStatus("layers", "slider", 2, 1, 8),
        KnobStatus("flip", "switch", False),
        KnobStatus("batch", "menu", 32, options=(16, 32)),
        KnobStatus("critic", "rate", 1e-4),
    )
    page = show(record)
    page.poll()
    inputs = [page.field(knob.name)[0] for knob in record.knobs]
    for widget, value in zip(inputs, [0.0100001, 3.0, True, 0, 0.0031623], strict=True):
        widget.value = value
    values = [args["value"] for _, args in page.link.sent]
    assert values == [0.01, 3, True, 16, 0.003] and type(values[1]) is int
    page.link.answer_all()
    record.knobs = (*record.knobs[:3], replace(record.knobs[3], value=48), record.knobs[4])
    page.poll()
    assert (inputs[2].value, inputs[3].label, len(page.link.sent)) == (False, "48", 5)


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [(0.0, 0.9, 0.8), (0.0, 0.99, 0.9), (0.013, 0.5, 0.3), (-2.5, 7.0, 0.0), (1, 1000, 500)],
)
def test_a_slider_has_a_notch_at_a_round_value_and_keeps_to_its_range(show, low, high, wanted):
    record = blank_record()
    record.knobs = (KnobStatus("knob", "slider", high, low, high),)
    page = show(record)
    slider, _ = page.field("knob")
    assert (slider.max - slider.min) / slider.step <= 127
    slider.value = slider.min + round((wanted - slider.min) / slider.step) * slider.step
    slider.value = slider.min
    assert [args["value"] for _, args in page.link.sent] == [wanted, low]


def test_a_typed_knob_is_exact_or_else_refused_and_a_finished_run_stays_so(show):
    record = blank_record()
    record.state, record.plan = "finished", (PhaseStatus("main", 60, 600, 1e-3, 1, start=0),)
    record.knobs = (
        KnobStatus("decay", "slider", 1e-3, 1e-5, 0.1, log=True),
        KnobStatus("width", "slider", 1, 1, 1000),
        KnobStatus("critic", "rate", 1e-4),
    )
    page = show(record)
    decay, width, critic = (page.field(knob.name)[1] for knob in record.knobs)
    for box, typed in [(decay, "-1"), (decay, "x"), (width, "2.5"), (critic, "-1")]:
        box.value = typed
        page.poll()
        assert any(f"“{typed}”" in text for text in page.texts())
    assert (page.link.sent, decay.value, width.value) == ([], "1e-3", "1")
    decay.value = "7e-3"
    assert page.link.sent[-1] == ("set_knob", {"name": "decay", "value": 7e-3})


def test_a_loop_without_epochs_steps_only_by_batch(show):
    optimizer = adam(network())
    with tw.watch(optimizer, show=False) as run:
        page = show(record_of(run))
        (menu,) = [each for each in page.shown() if "batch" in getattr(each, "options", ())]
        menu.value = "epoch"
        optimizer.step(), run.log(loss=1.0)
    page.poll()
    assert (menu.options, menu.value) == (("batch",), "batch")


def test_the_rates_slider_sends_round_rates_and_gets_its_range_back(show):
    page = show(record := blank_record())
    slider, *_ = page.field("Learning rate")
    for record.lr in (1e30, 1e-30, 0.05):
        page.poll()
    assert (slider.min, slider.max, page.link.sent) == (-6, 0, [])
    for notch in range(20, 31):
        slider.value = 10 ** (slider.min + notch * slider.step)
    assert {1e-4, 2e-4, 3e-4, 5e-4, 1e-3} <= {args["lr"] for _, args in page.link.sent}


def test_a_click_on_next_phase_is_not_repeated_while_the_loop_is_busy(show):
    page = show(blank_record())
    for _ in range(2):
        page.buttons()["Next phase"].click()
        page.buttons()["Next phase"].click()
        page.link.answer_all()
    assert page.link.sent == [("next_phase", {})] * 2


def test_a_notice_has_its_one_offer_and_a_refusal_is_shown(show):
    page = show(record := blank_record())
    offer = command("rescue", "guard")
    record.notice = Notice("alarm", "It <exploded>.", offer, "Go back")
    page.poll()
    page.buttons()["Go back"].click(), page.buttons()["Go back"].click()
    assert page.link.sent == [("rescue", {})]
    page.link.answers[0].set_exception(CommandError("Too late."))
    page.poll()
    assert {"It &lt;exploded&gt;.", "Too late."} <= set(page.texts())


def test_a_closed_dashboard_leaves_no_comm_and_lets_go_of_the_run():
    pytest.importorskip("ipykernel", minversion="6.19", reason="it has comms of its own")
    import comm

    before = set(comm.get_comm_manager().comms)
    record = blank_record()
    record.knobs = (KnobStatus("dropout", "slider", 0.1),)
    dashboard = Dashboard(run_of(record)[0])
    assert set(comm.get_comm_manager().comms) > before
    dashboard.close()
    assert set(comm.get_comm_manager().comms) == before
    watched = weakref.ref(record)
    del record, dashboard
    gc.collect()
    assert watched() is None
