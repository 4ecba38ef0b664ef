from dataclasses import replace

import pytest

from harness.made_up import add_points, blank_record, steered_record
from tests.support import loader, trainer
from trainwidget.core import branches, history
from trainwidget.core.commands import CALLED_OFF, CommandError
from trainwidget.core.display import Display
from trainwidget.core.facts import KnobStatus, Notice, PhaseStatus, Progress, Times
from trainwidget.core.present import charts
from trainwidget.core.present.table import figures_of
from trainwidget.core.run import record_of

TYPED = {"step": 120, "kind": "set_lr", "source": "control", "lr": 1.0, "previous": 0.1}


def go_back(record, step, cut):
    branches.fork(record, step, cut)
    kept, ahead = record.history["train/loss"].values[:step], record.progress.step
    record.history, record.events = history.History(), record.events[:cut]
    add_points(record, "train/loss", kept)
    record.note("undo", "control", from_step=ahead)
    record.state = "paused"


def undone():
    record = blank_record()
    add_points(record, "train/loss", range(200))
    history.extend(record.history, "valid/loss", [200], [0.25])
    record.events = [TYPED]
    go_back(record, 120, 0)
    return record


def test_try_3_sends_three_rates_for_the_chosen_length_once(show):
    record = blank_record()
    record.lr, record.display = 0.05, Display(controls=["try_out"])
    page = show(record)
    (length,) = [widget for widget in page.shown() if "tw-menu" in widget._dom_classes]
    length.value = "2 epochs"
    page.buttons()["Try 3"].click()
    page.buttons()["Try 3"].click()
    wanted = {"name": "lr", "values": [0.0167, 0.05, 0.15], "epochs": 2}
    assert page.link.sent == [("try_out", wanted)]
    record.lr = 0.0
    page.poll()
    assert page.buttons()["Try 3"].disabled


def test_a_loop_that_rolls_back_has_no_control_that_needs_a_rewind(show):
    record = blank_record()
    record.way_back, record.display = "roll back", Display(controls=["undo", "reset", "try_out"])
    page = show(record)
    assert list(page.buttons()) == ["Undo"]
    assert "rewind" not in page.poll()["obstacles"]


@pytest.mark.parametrize(
    ("way", "snapshots", "words"),
    [
        ("rewind", (0, 120), "Rewind to step 120, before: learning rate 0.1 → 1."),
        ("rewind", (0, 20, 150), "It retrains 100 steps, in about 0:50."),
        ("roll back", (0, 110), "Roll the weights back to step 110,"),
    ],
)
def test_undo_says_where_it_will_go(show, way, snapshots, words):
    record = blank_record()
    record.undo_to, record.way_back, record.snapshots = TYPED, way, snapshots
    record.times, record.speed, record.speed_limit = Times(batch=0.5), 1.0, 1.0
    page = show(record)
    assert words in page.buttons()["Undo"].tooltip == page.poll()["undo"]["text"]


def test_redo_returns_to_the_branch_just_left_until_the_run_goes_on(show):
    page = show(record := undone())
    page.buttons()["Redo"].click()
    assert page.link.sent == [("switch", {"name": "lr 1 at step 120"})]
    add_points(record, "train/loss", [1.0])
    page.poll()
    assert "Redo" not in page.buttons()


def test_branches_are_named_coloured_and_listed(show):
    record = undone()
    record.events.append(TYPED | {"lr": 0.5})
    add_points(record, "train/loss", range(30))
    go_back(record, 120, 1)
    go_back(record, 120, 1)  # which leaves a branch with no steps
    page = show(record)
    frame = page.poll(pane="Branches")
    first, second, current = frame["branches"]
    assert [each["name"] for each in frame["ghosts"]] == [second["name"], first["name"]]
    assert len({first["color"], second["color"], *charts.COLORS[:2]}) == 4
    assert first["cells"] == {
        "parent": current["name"],
        "from step": "120",
        "to step": "200",
        "valid/loss": "0.25",
    }
    page.say(type="switch", name=first["name"])
    assert page.link.sent == [("switch", {"name": "lr 1 at step 120"})]


def test_a_branch_of_which_only_curves_were_saved_cannot_be_switched_to(show):
    record = steered_record()
    record.branches = (replace(record.branches[0], number=-1),)
    old, _ = show(record).poll(pane="Branches")["branches"]
    assert old["obstacle"] == "Only its curves were saved."


def test_retraining_shows_its_progress_and_calling_it_off_is_no_error(show):
    page = show(record := blank_record())
    page.buttons()["Reset"].click()
    record.retraining, record.activity = (100, 500), "retraining"
    record.progress, record.speed = Progress(200), 10.0
    frame = page.poll()
    assert frame["position"] == "step 200 · retraining to step 500, 25% done…"
    assert frame["pace"] == "0:30 left · Pause calls it off"
    page.link.answers[0].set_exception(CommandError(f"Nothing is lost. {CALLED_OFF}"))
    page.poll()
    assert not any(CALLED_OFF in text for text in page.texts())


def test_that_a_change_cannot_be_undone_is_said_once_beforehand(show):
    record = blank_record()
    record.irreversible = "A change made now cannot be undone."
    record.notice = Notice("info", record.irreversible)
    page = show(record)
    assert page.texts().count(record.irreversible) == 1
    record.notice = None
    page.poll()
    assert record.irreversible in page.texts()


@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_a_knob_turned_after_the_finish_trains_on(show, state):
    record = blank_record()
    record.state, record.commands["set_knob"] = state, "The run has ended."
    record.plan = (PhaseStatus("main", 24, 240, 0.1, 9, start=0, over=True),)
    record.events = [{"step": 120, "kind": "add_epochs", "source": "control", "epochs": 12}]
    record.knobs = (KnobStatus("augment", "switch", False),)
    page = show(record)
    (switch,) = page.field("augment")
    assert switch.disabled == (state == "stopped")
    if not switch.disabled:
        switch.value = True
        turn = ("set_knob", {"name": "augment", "value": True})
        assert page.link.sent == [("add_epochs", {"epochs": 12}), turn]


def test_the_new_events_have_words_and_marks(show):
    record = blank_record()
    record.note("roll_back", "control", to=40, after=0, undid=1)
    record.note("switch", "control", name="main", from_step=3)
    record.note("drop_batch", "rescue")
    assert [(e["text"], e["symbol"], e["to"]) for e in show(record).poll()["events"]["rows"]] == [
        ("rolled the weights back to step 40", "↺", 40),
        ("switched to “main”", "↺", None),
        ("rescued: left out a batch", "⚠", None),
    ]


def test_a_branch_has_no_figure_from_before_its_last_change(show):
    record = blank_record()
    add_points(record, "train/loss", range(200))
    history.extend(record.history, "valid/accuracy", [100], [0.99])
    record.events = [TYPED]
    assert branches.current(record).valid == {}
    go_back(record, 120, 0)
    history.extend(record.history, "valid/accuracy", [100], [0.99])
    rows = show(record).poll(pane="Branches")["branches"]
    assert [row["cells"].get("valid/accuracy") for row in rows] == [None, "99.0%"]


def test_a_reset_clears_the_charts_and_keeps_the_branches(show):
    run = trainer().start(loader(), epochs=3, paused=True, show=False)
    run.advance(9), run.set_lr(0.1), run.advance(3), run.undo(), run.rewind(0)
    frame = show(record_of(run)).poll()
    assert (frame["ghosts"], frame["forked"]) == ([], True)
    run.set_lr(0.2), run.advance(3), run.undo()
    assert [each.name for each in charts.ghosts_of(record_of(run))] == ["lr 0.2 at step 0"]
    run.advance(2), run.rewind(0)
    assert charts.ghosts_of(record_of(run)) == ()
    run.stop()


def test_the_number_above_a_chart_starts_afresh_after_a_roll_back(show):
    add_points(record := blank_record(), "train/loss", [9.0] * 400)
    record.note("roll_back", "control", to=300, undid=0)
    add_points(record, "train/loss", [1.0] * 3)
    assert show(record).poll(window=[0, 50])["latest"]["train/loss"] == ["1.0", "1.0"]
    assert figures_of(record)["train/loss"] == 1
