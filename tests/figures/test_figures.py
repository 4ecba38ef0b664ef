import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from matplotlib import _pylab_helpers, mathtext
from matplotlib.text import Text
from PIL import Image

from harness.made_up import add_points, blank_record, run_of, steered_record
from trainwidget import figures
from trainwidget.core.display import Display
from trainwidget.core.facts import Branch, Sweep
from trainwidget.core.history import extend
from trainwidget.core.present.charts import BRANCH_COLORS


def texts(figure):
    figure.canvas.draw()
    return [text.get_text() for text in figure.findobj(Text)]


def marked(axes, marker):
    return [x for line in axes.lines if line.get_marker() == marker for x in line.get_xdata()]


def test_the_figure_has_the_curves_phases_marks_ghost_and_best():
    record = steered_record()
    record.display = Display(reference={"accuracy": {"chance": 0.1}})
    figure = figures.plot([record])
    loss = figure.axes[0]
    assert [axes.get_title("left") for axes in figure.axes] == ["loss", "accuracy", "learning rate"]
    np.testing.assert_equal(loss.lines[1].get_ydata(), record.history["train/loss"].values)
    assert (marked(loss, "D"), marked(loss, "<"), marked(loss, "*")) == ([210], [300], [630])
    written = texts(figure)
    assert {"head", "fine-tune", "lr 0.1 at step 300", "chance"} <= set(written)
    assert any("step 210: learning rate 1e-3 → 3e-4" in text for text in written)
    assert not _pylab_helpers.Gcf.figs  # pyplot has not heard of it


def test_a_spike_and_a_nan_are_flagged_and_do_not_flatten_the_chart():
    record = steered_record()
    add_points(record, "train/loss", [np.nan])
    loss = figures.plot([record]).axes[0]
    assert loss.get_ylim()[1] < 4
    assert (marked(loss, "^"), marked(loss, "x")) == ([401], [631])


def test_runs_are_overlaid_by_name():
    first, second, third = (steered_record(seed) for seed in range(3))
    first.name = "_baseline"
    legend = figures.plot([first, second, third]).axes[0].get_legend()
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels[::2] == ["_baseline train", "run 2 train", "run 3 train"]


@pytest.mark.parametrize("runs", [1, 4])
def test_legends_titles_and_phase_names_are_clear_of_the_curves_and_of_each_other(runs):
    figure = figures.plot([steered_record(seed) for seed in range(runs)])
    figure.canvas.draw()
    parts = [
        part for a in figure.axes for part in (a.patch, a.get_legend(), a._left_title, *a.texts)
    ]
    boxes = [part.get_window_extent() for part in parts if part]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize("log", [False, True])
def test_an_abandoned_rate_does_not_flatten_the_strip(log):
    record = steered_record()
    extend(record.branches[0].history, "lr", [300, 301], [3e-4, 1.0])
    low, high = figures.plot([record], log=log).axes[-1].get_ylim()
    assert low < 3e-4 and 3e-3 < high < 5e-3


def test_a_ghost_has_the_colour_of_its_branch():
    record = steered_record()
    record.branches += (replace(record.branches[0], number=1, name="other"),)
    ghosts = figures.plot([record]).axes[0].lines[:2]
    assert [line.get_color() for line in ghosts] == list(BRANCH_COLORS[:2])


def steps_under(shade):
    steps = shade.get_patch_transform().transform(shade.get_path().vertices)[:, 0]
    return steps.min(), steps.max()


def test_what_was_rolled_back_is_shaded_and_does_not_flatten_the_strip():
    record = blank_record()
    add_points(record, "train/loss", np.ones(60))
    add_points(record, "lr", [1e-3] * 40 + [1.0] * 20)
    record.note("roll_back", "control", to=40, after=0, undid=1)
    figure = figures.plot([record])
    for axes in figure.axes:
        assert [steps_under(each) for each in axes.patches] == [(40, 60)]
    assert figure.axes[-1].get_ylim()[1] < 2e-3 and "rolled back" in texts(figure)


def test_an_alarm_at_the_step_of_a_change_stands_above_it():
    record = steered_record()
    record.events.append({"step": 211, "kind": "alarm", "source": "guard", "reason": "Up."})
    heights = {
        line.get_marker(): line.get_ydata()[0] for line in figures.plot([record]).axes[0].lines
    }
    assert heights["X"] > heights["D"] == heights["<"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("offer", [1e-3, None])
def test_a_run_that_only_swept_shows_its_sweep(offer):
    record = blank_record()
    record.sweep = Sweep(0, offer, (1e-4, 1e-3, 1e-2, 0.1, 1.0), (2.3, 2.2, 1.5, 90.0, np.nan))
    figure = figures.plot([record])
    (axes,) = figure.axes
    assert tuple(axes.lines[0].get_xdata()) == record.sweep.rates
    assert (axes.get_ylim()[1] < 4) == bool(offer) and "1e-3" in texts(figure)


def test_neither_names_nor_log_ticks_are_typeset(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("math text was used")

    monkeypatch.setattr(mathtext.MathTextParser, "parse", refuse)
    record, odd = steered_record(), r"$\oops{$"
    record.plan = tuple(replace(phase, name=odd) for phase in record.plan)
    record.display = Display(reference={"loss": {odd: 1}})
    record.events.append({"step": 5, "kind": "next_phase", "source": "code", "phase": odd})
    add_points(record, f"{odd}/{odd}", np.logspace(-9, 9, 630))
    figure = figures.plot([record], log=True)
    assert texts(figure).count(odd) == 5  # two bands, the level, the title, the legend
    assert [axes.get_yscale() for axes in figure.axes] == ["log", "linear", "log", "log"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[], [1], [0, 0], [np.nan] * 3, [-1, -2], [1e-38, 3e38]])
def test_odd_curves_are_drawn_without_complaint(values):
    record = blank_record()
    for name in ("train/loss", "lr") if values else ():
        add_points(record, name, values)
    for log in (False, True):
        assert figures.plot([record], log=log)._repr_png_().startswith(b"\x89PNG")


def test_the_picture_of_many_noisy_charts_is_small():
    record, random = blank_record(), np.random.default_rng(0)
    for index in range(12):
        add_points(record, f"train/損失 {index}", random.random(3000))
    png = figures.picture(record)
    assert len(png) < 140_000 and Image.open(io.BytesIO(png)).width >= 600


def test_threads_draw_the_same_picture():
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(figures.picture, [steered_record()] * 2))) == 1


def with_loss(values):
    add_points(record := blank_record(), "train/loss", values)
    return record


def test_a_run_that_blew_up_flattens_no_other_and_a_slow_one_is_shown_whole():
    good, slow, wild = (with_loss(np.geomspace(2, end, 100)) for end in (1e-9, 1.9, 1e9))
    assert 2 < figures.plot([wild, good, slow]).axes[0].get_ylim()[1] < 2.5
    good.compared = {"earlier": run_of(wild)[0]}
    figure = figures.plot([good])
    assert "earlier train" in texts(figure) and figure.axes[0].get_ylim()[1] < 2.5


def test_a_branch_stretches_the_axis_unless_it_blew_up():
    for end, shown in [(3.5, True), (1e6, False)]:
        record = with_loss(np.linspace(2, 1, 100))
        record.branches = (Branch(0, with_loss(np.linspace(2, end, 100)).history, []),)
        assert (figures.plot([record]).axes[0].get_ylim()[1] > 3.5) == shown


def test_a_ruin_that_was_undone_does_not_stretch_the_axis():
    record = with_loss(np.linspace(2, 1, 100))
    record.branches = (Branch(0, with_loss(np.linspace(2, 3.5, 100)).history, []),)
    record.events = [{"step": 0, "kind": "undo", "source": "control", "from_step": 100}]
    assert figures.plot([record]).axes[0].get_ylim()[1] < 2.1


@pytest.mark.parametrize(("x", "unit", "label"), [("epoch", 45, "epoch"), ("time", 450, "(s)")])
def test_curves_marks_and_the_best_move_with_the_axis(x, unit, label):
    record = steered_record()
    record.display = Display(x=x)
    figure = figures.plot([record])
    loss = figure.axes[0]
    assert figure.axes[-1].get_xlabel().endswith(label)
    assert marked(loss, "D") + marked(loss, "*") == pytest.approx([210 / unit, 630 / unit])
    assert marked(loss, "o") == pytest.approx(np.arange(45, 631, 45) / unit)
    assert marked(figures.plot([record], x="step").axes[0], "D") == [210]


def test_a_run_with_no_epochs_is_drawn_by_step_or_named():
    alone = with_loss(np.ones(10))
    assert figures.plot([alone], x="epoch").axes[-1].get_xlabel() == "step"
    both = figures.plot([steered_record(), alone], x="epoch")
    assert "Not drawn, with no epoch yet: run" in texts(both)


def test_a_level_is_named_where_no_curve_passes():
    record = with_loss(np.r_[np.linspace(3, 1.05, 50), [1.05] * 50])
    record.display = Display(reference={"loss": {"to beat": 1}})
    (name,) = (each for each in figures.plot([record]).axes[0].texts)
    assert (name.get_text(), name.xy) == ("to beat", (0, 1))


def test_the_picture_of_a_failed_run_says_so():
    record = with_loss([2, 1])
    record.error_text = "Traceback:\n  Cell In[3], line 1, in f\n    f()\nKeyError: '$x$'\n"
    assert "Failed at step 2. KeyError: '$x$'" in texts(figures.plot([record]))
