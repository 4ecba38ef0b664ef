import tracemalloc

import numpy as np
import pytest

from trainwidget.core.history import Series
from trainwidget.core.present.thinning import BUCKETS, Thinner, index_range, smoothed


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_every_lone_spike_dip_and_non_finite_point(seed):
    random = np.random.default_rng(seed)
    length = int(10 ** random.uniform(3.5, 6))
    values, thinner = random.normal(size=length), Thinner()
    start, stop = int(random.integers(length // 4)), length - int(random.integers(length // 4))
    # Further apart than a bucket, so that each is the extreme of its own.
    spread = np.linspace(start, stop - 30, 40).astype(int) + random.integers(30, size=40)
    values[spread] = random.choice([1e6, -1e6, np.nan, np.inf, -np.inf], 40)
    thinner.pick(values[: length // 2], 0, length // 2)  # it has seen the series when shorter
    picked = thinner.pick(values, start, stop)
    assert {start, stop - 1, *spread} <= set(picked)
    assert (picked[0], picked[-1]) == (start, stop - 1)
    assert (np.diff(picked) > 0).all()
    assert len(picked) <= 3 * BUCKETS + 2


def test_a_spike_beside_a_nan_and_a_dip_is_kept():
    values = np.zeros(500_000)
    values[1001:1004] = 9, np.nan, -9
    assert {1001, 1002, 1003} <= set(Thinner().pick(values, 0, len(values)))


def test_a_narrow_window_gives_every_point_and_one_more_on_each_side():
    series = Series(np.arange(1, 100_001, dtype=np.int32), np.zeros(100_000))
    picked = Thinner().pick(series.values, *index_range(series, (5000, 6000)))
    assert series.steps[picked].tolist() == list(range(5000, 6002))


class Counted(np.ndarray):
    reads = 0

    def __getitem__(self, index):
        Counted.reads += np.size(index)
        return np.asarray(self)[index]


def test_a_pick_reads_about_as_much_of_a_long_series_as_of_a_short_one():
    reads = []
    for length in (10_000, 10_000_000):
        values, thinner = np.zeros(length).view(Counted), Thinner()
        thinner.pick(values, 0, length)
        Counted.reads = 0
        thinner.pick(values, 0, length)
        reads.append(Counted.reads)
    assert 0 < reads[1] <= 2 * reads[0]


def test_smoothed_points_stay_put_as_more_arrive_and_however_they_are_thinned():
    values = np.random.default_rng(0).normal(size=50_000)
    early = smoothed(values[:1000], np.arange(1000))
    at = np.arange(0, 50_000, 7)
    np.testing.assert_allclose(smoothed(values, at)[: len(early[::7])], early[::7], atol=1e-12)
    assert early[900] == pytest.approx(values[870:901].mean())


@pytest.mark.parametrize("odd", [1e30, np.nan, np.inf])
def test_one_odd_point_does_not_bend_the_smooth_curve(odd):
    values = np.ones(1000)
    values[500] = odd
    assert (smoothed(values, np.arange(1000)) == 1).all()


def test_a_ghost_is_smoothed_like_its_sibling():
    values = np.random.default_rng(0).normal(size=2000)
    ghost = smoothed(values[1000:], np.arange(100, 1000), lead=1000)
    np.testing.assert_allclose(ghost, smoothed(values, np.arange(1100, 2000)))


def test_a_pick_after_new_points_copies_nothing_of_the_length_of_the_series():
    values, thinner = np.zeros(10_001_000), Thinner()
    thinner.pick(values[:10_000_000], 0, 10_000_000)
    tracemalloc.start()
    thinner.pick(values, 0, 10_001_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 500_000


def test_smoothing_begins_afresh_after_a_roll_back():
    values = np.repeat([1.0, 900.0, 2.0], 500)
    assert (smoothed(values, np.arange(1000, 1500), fresh=[1000]) == 2).all()
    assert smoothed(values, np.array([1005]))[0] > 500
