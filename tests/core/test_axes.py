"""Where a run's steps lie in epochs and in time. The clock moves only when a test moves it."""

from pathlib import Path

import numpy as np
import pytest

import trainwidget as tw
from tests.support import blobs, hooks, loader, trainer
from trainwidget.core import timing
from trainwidget.core.history import SECONDS
from trainwidget.core.present.axes import scale_of
from trainwidget.core.run import record_of

STORAGE = Path(__file__).parents[1] / "storage"


class Watch:
    def __init__(self):
        self.now, self.step = 0.0, 1.0

    def start(self, **options):
        """A run whose steps take ``step`` seconds each."""

        def tick(_):
            self.now += self.step

        options = {"epochs": 3, "show": False, **options}
        return trainer(callbacks=[hooks(on_step_end=tick)]).start(loader(), blobs(), **options)


@pytest.fixture
def watch(monkeypatch):
    made = Watch()
    monkeypatch.setattr(timing, "perf_counter", lambda: made.now)
    return made


def seconds(run, steps, branch=None):
    return scale_of(record_of(run), "time", branch).at(steps).tolist()


def test_time_leaves_out_pauses_sweeps_and_what_was_undone(watch):
    run = watch.start(paused=True)
    run.advance(5)
    watch.now += 1000
    run.find_lr(), run.advance(5)
    watch.step = 100
    run.rewind(8)  # which retrains, far more slowly
    watch.step = 2
    run.advance(4)
    assert seconds(run, [5, 8, 12]) == [5, 8, 16]
    assert seconds(run, [8, 10], run.branches[0].whole) == [8, 10]
    run.switch(run.branches[0].name), run.advance(1)
    assert seconds(run, [10, 11]) == [10, 12]
    run.stop()


def test_a_folder_keeps_the_times_and_a_resume_goes_on_from_them(watch, tmp_path):
    run = watch.start(folder=tmp_path, paused=True)
    run.advance(10), run.rewind(4), run.advance(2), run.stop()
    watch.now, watch.step = 5000, 3
    watch.start(folder=tmp_path, if_exists="resume").wait()
    assert seconds(tw.open_run(tmp_path, show=False), [4, 6, 21]) == [4, 6, 51]


def test_a_long_run_keeps_few_times():
    record, clock = record_of(trainer().fit(loader(), epochs=1, show=False)), timing.Timing()
    for step in range(8, 50_000):
        clock.clock.add(1)
        record.progress = type(record.progress)(step)
        clock.note_time(record)
    assert len(record.history[SECONDS]) < 3000 and len(scale_of(record, "time").steps) < 520
    assert scale_of(record, "time").at(30_000) == pytest.approx(30_000, abs=10)


def test_epochs_are_placed_from_the_first_step_and_across_batch_sizes():
    phases = [tw.Phase("small", epochs=2), tw.Phase("large", epochs=2, data=loader(100, 50))]
    run = trainer().start(loader(), phases=phases, paused=True, show=False)
    run.advance(1)
    assert scale_of(record_of(run), "epoch").at(1) == pytest.approx(1 / 7)
    run.resume(), run.wait()
    assert scale_of(record_of(run), "epoch").at([7, 14, 15, 18]).tolist() == [1, 2, 2.5, 4]


@pytest.mark.parametrize("folder", ["version-1", "version-2"])
def test_a_folder_with_no_times_is_placed_by_its_epochs(folder):
    run = tw.open_run(STORAGE / folder, show=False)
    rows = run.history.epochs
    expected = np.cumsum([row["seconds"] for row in rows])
    assert rows and seconds(run, [row["step"] for row in rows]) == pytest.approx(expected)
