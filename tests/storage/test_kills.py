import pytest

import trainwidget as tw
from harness import kills


@pytest.mark.slow
def test_a_kill_loses_at_most_the_interval_and_the_run_ends_as_if_unbroken(tmp_path):
    tally = kills.measure(tmp_path, kills=15, seed=0)
    assert len(tally.lost) == 15
    assert 0 < max(tally.lost) <= kills.INTERVAL
    assert tally.runs_exact and all(tally.runs_exact)
    for folder in tmp_path.glob("run-*"):
        assert len(tw.open_run(folder, show=False).branches) <= 1
