import csv
import tracemalloc

import numpy as np
import pytest

from trainwidget.core import history
from trainwidget.core.history import History


def filled(count):
    made = History()
    history.extend(made, "loss", range(1, count + 1), np.arange(count) / 3)
    return made


def test_a_point_takes_at_most_16_bytes_at_any_length():
    made, chunk = History(), np.arange(1000)
    tracemalloc.start()
    try:
        for count in range(1, 300):
            history.extend(made, "loss", chunk, chunk)
            arrays = tracemalloc.take_snapshot().filter_traces(
                [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            )
            assert 12 <= sum(trace.size for trace in arrays.traces) / (1000 * count) <= 16
    finally:
        tracemalloc.stop()


def test_a_series_is_read_only_and_stays_as_it_was_read():
    made = filled(3)
    series = made["loss"]
    history.extend(made, "loss", range(4, 99), np.zeros(95))
    assert (series.steps.tolist(), series.values.tolist()) == ([1, 2, 3], [0, 1 / 3, 2 / 3])
    with pytest.raises(ValueError, match="read-only"):
        series.values[0] = 1


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(KeyError, match=r"no 'los'.*\['loss'\]"):
        filled(1)["los"]


def test_a_head_and_a_tail_are_copies_that_meet_at_the_fork():
    made = filled(3)
    reach = history.cursor(made)
    history.extend(made, "loss", [4, 5], [7, 8])
    head, tail = history.head(made, reach), history.tail(made, 3)
    history.extend(head, "loss", [4], [0])
    assert tail["loss"].steps.tolist() == [3, 4, 5]
    assert (made["loss"].values[3], head["loss"].values[3]) == (7, 0)


def test_names_stay_text_in_csv(tmp_path):
    formulas = ["=1+1", "+cmd", "-2", "@sum"]
    harmless = ['say "hi", twice', "<b>$x$</b>", "学习率", "two\nlines"]
    made = History()
    for epoch, name in enumerate(formulas + harmless):
        history.add_epoch(made, {"epoch": epoch, "phase": name, "=metric": -0.5})
    made.to_csv(tmp_path / "run.csv")
    with open(tmp_path / "run.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["phase"] for row in rows] == [f"'{name}" for name in formulas] + harmless
    assert {row["'=metric"] for row in rows} == {"-0.5"}
    assert made.to_frame()["phase"].tolist() == formulas + harmless


def test_an_empty_history_still_has_its_columns(tmp_path):
    History().to_csv(tmp_path / "run.csv")
    assert (tmp_path / "run.csv").read_text().strip() == "epoch,phase,step,steps,seconds"
