import threading

import numpy as np

from harness.made_up import add_points, blank_record, steered_record
from tests.support import wait_until
from trainwidget.core.facts import Best, Branch, KnobStatus, Sweep
from trainwidget.core.history import History
from trainwidget.core.record import WAITING_FOR_CELL
from trainwidget.ui import publisher


def no_thread_is_sending():
    return all(thread.name != "trainwidget-frames" for thread in threading.enumerate())


def test_a_first_frame_has_everything_and_the_next_only_what_is_new(show):
    page = show(record := steered_record())
    first = page.poll()
    assert [chart["title"] for chart in first["charts"]] == ["loss", "accuracy", "learning rate"]
    assert [row["mark"] for row in first["events"]["rows"]] == ["change", "back"]
    assert page.curves["train/loss", 1][0, 0] == 300
    assert page.poll() == {"view": "a", "number": 1, "answer": True}
    add_points(record, "train/loss", [0.5, np.nan])
    assert [curve["count"] for curve in page.poll()["curves"]] == [2]
    np.testing.assert_equal(page.curves["train/loss", 0][:, 1], record.history["train/loss"].values)


def test_a_frame_is_no_larger_after_ten_million_steps_and_a_zoom_has_every_point(show):
    sizes = []
    for length in (10_000, 10_000_000):
        page, random = show(record := blank_record()), np.random.default_rng(0)
        add_points(record, "train/loss", random.random(length))
        page.poll()
        add_points(record, "train/loss", random.random(100))
        page.poll()
        sizes.append(np.array([len(buffer) for buffer in page.buffers]))
    assert (sizes[1] <= 1.2 * sizes[0]).all()
    page.poll(window=[7_000_000, 7_001_000])
    assert page.curves["train/loss", 0][:, 0].tolist() == list(range(7_000_000, 7_001_002))


def test_a_new_branch_replaces_curves_events_and_epochs(show):
    page = show(record := steered_record())
    assert len(page.poll(pane="Epochs")["epochs"]["rows"]) == 14
    record.history, record.events = History(), []
    frame = page.poll(pane="Epochs")
    assert frame["events"] == frame["epochs"] == {"reset": True, "rows": []}
    assert list(page.curves) == [("train/loss", 1)]


def test_branches_that_took_no_step_do_not_push_out_a_ghost(show):
    page = show(record := steered_record())
    record.branches += tuple(Branch(0, History(), []) for _ in range(4))
    page.poll()
    assert ("train/loss", 1) in page.curves


def test_a_paused_run_gives_the_rates_of_its_next_step(show):
    page = show(record := steered_record())
    record.knobs = (KnobStatus("lr/critic", "rate", 0.5),)
    assert page.poll()["latest"] == {}
    record.state, record.lr = "paused", 0.25
    assert page.poll()["latest"] == {"lr": ["0.25"] * 2, "lr/critic": ["0.5"] * 2}


def test_frames_are_spaced_by_how_far_the_curves_move(show):
    page = show(record := blank_record())
    record.speed, gaps = 1000.0, []
    for steps in (1, 75, 10_000):
        page.say(type="ask", poll=True, credit=2, stepsAPixel=steps)
        wait_until(no_thread_is_sending)
        gaps.append(page.dashboard._publisher._gap())
    assert gaps == [publisher.SHORTEST_GAP, 0.15, publisher.LONGEST_GAP]


def test_a_pane_is_sent_only_while_it_is_open(show):
    page = show(record := steered_record())
    record.output.write("hello")
    assert not {"output", "epochs", "code"} & page.poll().keys()
    assert page.poll(pane="Output")["output"] == "hello"
    assert "tw.at(210).set_lr(0.0003)" in page.poll(pane="More")["code"]


def test_non_finite_numbers_do_not_break_the_json(show):
    page = show(record := steered_record())
    record.best, record.lr_ahead = Best(1, 45, np.inf), ((700, np.nan),)
    record.sweep = Sweep(0, None, (1e-3, 1.0), (2.0, np.nan))
    frame = page.poll()
    assert (frame["best"]["value"], frame["ahead"]) == (None, [])
    assert frame["sweep"]["losses"] == [2.0, None]


def test_a_view_gets_no_more_frames_than_it_gave_credit_for(show):
    page = show(record := blank_record())
    page.say(type="ask", credit=3)
    for count in (1, 2, 3):
        wait_until(lambda count=count: len(page.frames) == count)
        add_points(record, "train/loss", [1.0])
        record.announce()
    wait_until(no_thread_is_sending)
    assert len(page.frames) == 3
    page.say(type="ask", credit=3)
    wait_until(lambda: len(page.frames) == 4)
    assert len(page.curves["train/loss", 0]) == 3


def test_a_hidden_view_gets_nothing_and_costs_no_thread(show):
    page = show(record := blank_record())
    page.say(type="ask", credit=40)
    wait_until(lambda: page.frames)
    page.say(type="sleep")
    wait_until(no_thread_is_sending)
    add_points(record, "train/loss", [1.0])
    record.announce()
    assert no_thread_is_sending() and len(page.frames) == 1


def test_two_views_each_get_the_whole_run(show):
    page = show(steered_record())
    first, second = page.poll(view="a"), page.poll(view="b")
    assert {**first, "view": "b"} == second
    assert page.poll(view="a", fresh=True) == first


def test_a_fault_in_a_frame_is_shown_and_not_raised(show):
    page = show(record := blank_record())
    record.events.append({"step": 1, "kind": "set_lr", "source": "code"})
    page.say(type="ask", poll=True)
    assert any("could not be updated" in text for text in page.texts())


def test_a_pause_within_a_validation_does_not_say_that_it_is_validating(show):
    record = steered_record()
    record.state, record.activity = "paused", "validating"
    assert show(record).poll()["position"].endswith("step 630 · partway through validation")


def test_a_run_that_waits_for_a_cell_is_shown_as_waiting(show):
    record = blank_record()
    record.activity = WAITING_FOR_CELL
    frame = show(record).poll()
    assert frame["halting"] == "waiting" and frame["position"].endswith("waiting for a cell…")
