"""An interrupt of a loop that blocks its cell loses nothing, if the run has a folder."""

import signal

import pytest

from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.integrations.cells import assert_same, can_be_reached, cell  # noqa: F401
from tests.support import kinds

LOOP = """
    import signal
    steps, asked = 0, False
    with watch() as run:
        try:
            for epoch in run.epochs(4):
                for x, y in run.batches(data):
                    optimizer.zero_grad()
                    (loss := F.cross_entropy(model(x), y)).backward()
                    for _ in range(interrupts * (steps == 14)):
                        signal.raise_signal(signal.SIGINT)
                    optimizer.step()
                    steps += 1
                    run.log(loss=loss)
        except caught:
            pass
    result = [steps]
"""


def run_cell(home, interrupts=0, caught=(), steer=None, **options):
    return cell(LOOP, home, steer, {"interrupts": interrupts, "caught": caught}, **options)


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A job that a shell has put in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("caught", [(), KeyboardInterrupt])
def test_the_cell_goes_on_from_the_very_step_with_its_changes_and_their_undo(caught, tmp_path):
    def undo(run):
        assert run.progress.step == 15
        run.undo()
        assert run.progress.step == 3

    def steer(run):
        run.advance(3), run.set_lr(1e-3)

    options = {"folder": tmp_path / "run", "if_exists": "resume", "paused": True}
    if caught:
        assert run_cell(tmp_path, 1, caught, steer, **options)["run"].state == "stopped"
    else:
        with pytest.raises(KeyboardInterrupt):
            run_cell(tmp_path, 1, caught, steer, **options)
    resumed = run_cell(tmp_path, steer=undo, **options)
    assert_same(resumed, run_cell(tmp_path))
    assert [each.name for each in resumed["run"].branches] == ["lr 1e-3 at step 3"]


def test_a_second_interrupt_stops_at_once_and_the_resume_is_still_exact(tmp_path):
    options = {"folder": tmp_path / "run", "if_exists": "resume"}
    with pytest.raises(KeyboardInterrupt):
        run_cell(tmp_path, 2, **options)
    resumed = run_cell(tmp_path, **options)
    assert_same(resumed, run_cell(tmp_path))
    assert "reopen" in kinds(resumed["run"])
