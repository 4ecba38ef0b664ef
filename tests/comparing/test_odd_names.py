"""Names that UTF-8, a CSV file or a font would trip over."""

import csv
import json

import pytest
from torch import nn

import trainwidget as tw
from harness.page import Page
from tests.support import adam, blobs, network
from trainwidget import figures
from trainwidget.core.run import record_of

ODD, SPELT = "a\rb\ud800", "a\rb\\ud800"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = network()
    metrics = {ODD: lambda output, target: output.mean()}
    trainer = tw.Trainer(model, adam(model), nn.CrossEntropyLoss(), metrics=metrics)
    return trainer.fit(
        blobs(),
        blobs(),
        phases=[tw.Phase(ODD, epochs=1), tw.Phase("plain", epochs=1)],
        name=ODD,
        config={ODD: ODD},
        knobs=[tw.Knob(ODD, ODD, options=[ODD, "c"])],
        views=[tw.views.Confusion(classes=[ODD, "b", "c"], title=ODD)],
        replay=[tw.at(2).set_knob(ODD, "c")],
        folder=tmp_path_factory.mktemp("runs") / "a",
        show=False,
    )


def test_a_csv_file_keeps_its_rows(run, tmp_path):
    run.history.to_csv(tmp_path / "run.csv")
    with open(tmp_path / "run.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["phase"] for row in rows] == [SPELT, "plain"] and f"valid/{SPELT}" in rows[0]
    assert f"train/{SPELT}" in run.history.to_frame(by="step")


def test_tables_pages_and_pictures_show_them(run, tmp_path):
    comparison = tw.compare(run, show=False)
    assert comparison.to_frame().loc[SPELT, SPELT] == SPELT
    for each in (run, comparison):
        each.to_html(tmp_path / "page.html")
        assert b"ud800" in (tmp_path / "page.html").read_bytes()
    assert b"ud800" in run.summary().encode() and b"ud800" in run.as_code().encode()
    run.plot().savefig(tmp_path / "run.svg")
    assert "a b\\ud800" in (tmp_path / "run.svg").read_text("utf-8")
    assert figures.picture(record_of(run)).startswith(b"\x89PNG")


def test_the_dashboard_sends_only_what_utf_8_can_hold(run):
    page = Page(record_of(run))
    frame = page.poll(pane="Epochs")
    states = [widget.get_state() for widget in page.dashboard.widgets()]
    assert frame["phases"][0]["name"] == SPELT
    assert b"ud800" in json.dumps([frame, states], ensure_ascii=False).encode()
