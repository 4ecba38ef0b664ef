import trainwidget as tw
from trainwidget.core.commands import CHANGES


def test_every_change_can_be_sent_and_written_in_a_replay():
    assert all(hasattr(tw.Run, kind) and hasattr(tw.at, kind) for kind in CHANGES)
