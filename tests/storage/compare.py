"""Runs as plain data, for comparing."""

from trainwidget.core.run import record_of


def curves(history):
    rows = [{k: v for k, v in row.items() if k != "seconds"} for row in history.epochs]
    return {n: (s.steps.tolist(), s.values.tolist()) for n, s in history.items()}, rows


def assert_same_record(one, other):
    one, other = record_of(one), record_of(other)
    names = "name state progress plan lr lr_ahead knobs display monitor best sweep earliest events"
    for name in [*names.split(), "error_text", "memory", "speed_limit"]:
        assert getattr(one, name) == getattr(other, name), name
    assert curves(one.history) == curves(other.history)
    assert one.output.since(0)[0] == other.output.since(0)[0]
    ghosts = [[(b.step, curves(b.history), b.events) for b in r.branches] for r in (one, other)]
    assert ghosts[0] == ghosts[1]
