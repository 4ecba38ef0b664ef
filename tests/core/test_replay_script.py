"""From a journal to cues and to code."""

import pytest

import trainwidget as tw
from trainwidget.core.journal import Undoable
from trainwidget.core.replay import as_code, read_replay


def event(step, kind, source="code", **details):
    return {"step": step, "kind": kind, "source": source, **details}


def plain(replay):
    return [(cue.step, cue.command.kind, cue.command.args) for cue in read_replay(replay)]


@pytest.mark.parametrize("name", ["<i>a</i>", 'it\'s "so"', "$x$", "=1", "学习", "a\n)]; 1/0 #\\"])
def test_names_stay_text_in_code(name):
    phase = tw.Phase(name, epochs=2, trainable=[name], until=tw.Plateau(name, mode="max"))
    events = [
        event(1, "set_knob", name=name, value=name),
        event(2, "add_phase", phase=phase._describe()),
        event(3, "set_lr", lr=[0.1 / 3, 1e-7]),
        event(3, "stop"),
    ]
    assert plain(eval(f"dict({as_code(events)})")["replay"]) == plain(events)


def test_only_what_changed_the_training_by_hand_is_repeated():
    events = [
        event(1, "pause"),
        event(1, "advance", steps=2),
        event(3, "set_lr", "callback", lr=0.1),
        event(3, "set_lr", "control", lr=0.2, previous=0.1),
        event(4, "next_phase", "until"),
        event(4, "stop"),
        event(4, "rewind", from_step=9),
        event(5, "stop"),
        event(5, "add_epochs", epochs=1),
    ]
    expected = [(3, "set_lr", {"lr": 0.2}), (5, "stop", {}), (5, "add_epochs", {"epochs": 1})]
    assert plain(events) == expected


def test_cues_are_sorted_by_step_and_keep_their_order_within_one():
    cues = [tw.at(9).stop(), tw.at(2).next_phase(), tw.at(2).add_epochs(1)]
    assert [kind for _, kind, _ in plain(cues)] == ["next_phase", "add_epochs", "stop"]


@pytest.mark.parametrize(
    ("replay", "words"),
    [
        (lambda: [tw.at(-1).stop()], "step=-1"),
        (lambda: [tw.at(1).set_lr(-1)], "lr=-1"),
        (lambda: [tw.at(1)], "replay holds"),
        (lambda: [event(1, "explode")], "'explode' is unknown"),
        (lambda: [event(1, "set_lr")], r"set_lr takes \['lr'"),
        (lambda: "replay=[]", "as_code"),
    ],
)
def test_a_bad_replay_is_refused_by_name(replay, words):
    with pytest.raises((TypeError, ValueError), match=words):
        read_replay(replay())


def test_the_last_undoable_event_is_followed_as_the_journal_grows_and_branches():
    finder, events = Undoable(), [event(1, "pause")]
    assert finder.last_in(events) is None
    events += [event(1, "next_phase"), event(2, "set_lr", "callback")]
    assert finder.last_in(events) == 1
    events.append(event(3, "resume"))
    assert (finder.last_in(events), finder.last_in(events[:1])) == (1, None)
