from dataclasses import replace

import numpy as np
import pytest

from harness.made_up import steered_record
from trainwidget.core.display import Display
from trainwidget.core.present.charts import MAX_CHARTS, Band, bands_of, charts_of
from trainwidget.core.present.curves import calm_range
from trainwidget.core.present.text import event_text, summary
from trainwidget.ui import status


def test_chosen_series_leave_their_own_charts_and_share_one():
    names = ["train/loss", "train/judge", "valid/judge", "train/maker", "lr"]
    loss, gan, judge, _ = charts_of(
        names, {"maker": {"even": 0.69}}, {"GAN": ["train/judge", "maker"], "later": ["fid"]}
    )
    assert (loss.title, gan.title, gan.levels) == ("loss", "GAN", {"even": 0.69})
    assert [(x.label, x.noisy) for x in gan.lines] == [("judge", True), ("maker", True)]
    assert gan.lines[0].color != gan.lines[1].color
    assert [line.name for line in judge.lines] == ["valid/judge"]


def test_series_of_one_metric_share_a_chart_with_the_loss_first_and_the_rate_last():
    names = ["lr", "train/grad_norm", "train/f1", "valid/loss", "train/loss", "lr/critic"]
    charts = charts_of(names, {"valid/loss": {"goal": 0.1}})
    assert [(chart.title, [line.label for line in chart.lines]) for chart in charts] == [
        ("loss", ["train", "valid"]),
        ("f1", ["train"]),
        ("grad_norm", ["train"]),
        ("learning rate", ["", "critic"]),
    ]
    assert charts[0].levels == {"goal": 0.1}


def test_lines_on_a_chart_differ_in_more_than_colour():
    (chart,) = charts_of(["train/loss", "valid/loss", "test/loss", "ema/loss"], {})
    assert len({line.dash for line in chart.lines}) == len({ln.color for ln in chart.lines}) == 4


def test_the_rate_is_charted_however_many_metrics_there_are():
    charts = charts_of([*(f"train/m{i}" for i in range(50)), "lr"], {})
    assert len(charts) == MAX_CHARTS + 1 and charts[-1].strip


def test_bands_follow_the_plan_while_it_runs_and_the_facts_once_it_has_ended():
    record = steered_record()
    assert bands_of(record) == [
        Band("head", 0, 135),
        Band("fine-tune", 135, 1035),
        Band("polish", 1035, None),
    ]
    record.state = "stopped"
    assert bands_of(record) == [Band("head", 0, 135), Band("fine-tune", 135, 630)]


def test_the_range_holds_a_whole_descent_but_not_a_spike():
    loss = 0.01 + 2.3 * np.exp(-np.arange(1000) / 20)
    assert calm_range([loss]) == (loss.min(), loss.max())
    loss[500:530], loss[600] = 1e5, np.nan
    assert loss[0] < calm_range([loss])[1] < 1.3 * loss[0]
    assert calm_range([np.array([np.nan])]) is None


def test_the_status_line_gives_position_speed_and_time_left():
    record = steered_record()
    record.speed = 5.0
    assert status.position_text(record) == "fine-tune · epoch 15/23 · step 630"
    assert status.pace_text(record, bands_of(record)) == "5.0 steps/s · 1:21 until polish"
    record.plan = (*record.plan[:2], replace(record.plan[2], epochs=1, steps=45))
    record.speed = 0.5
    assert status.pace_text(record, bands_of(record)) == "2.0 s a step · 15:00 left"


def test_a_stopped_runs_summary_lists_the_steps_that_ran():
    record = steered_record()
    record.state = "stopped"
    rows = [line.split()[:3] for line in summary(record).splitlines()[3:6]]
    assert rows == [["head", "3", "135"], ["fine-tune", "11", "495"], ["polish", "0", "0"]]


def test_a_value_that_reads_as_before_is_not_shown_as_a_change():
    rescue = {"kind": "set_lr", "source": "rescue", "previous": 0.05, "lr": 0.05}
    assert event_text(rescue) == "rescued: learning rate set to 5e-2"
    turn = {"kind": "set_knob", "source": "code", "name": "p", "previous": 0.5, "value": 0.5001}
    assert event_text(turn) == "p set to 0.5"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"controls": ["pause", "paws"]}, "controls='paws' is unknown"),
        ({"reference": {"chance": 0.1}}, "does not name a chart and a level"),
        ({"reference": {"loss": {"goal": float("nan")}}}, "goal=nan"),
        ({"speed_limit": 0}, "speed_limit=0"),
    ],
)
def test_a_bad_display_is_refused_by_name(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Display(**options)
