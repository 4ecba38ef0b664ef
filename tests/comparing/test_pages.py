"""What a saved page holds. tests/browser/test_sharing.py opens them."""

import base64
import json
import re

import numpy as np
import pytest

import trainwidget as tw
from harness.made_up import add_points, steered_record
from trainwidget import hosts
from trainwidget.core.present.thinning import fewer
from trainwidget.core.run import Run


def long_run(series, steps=20_000):
    record, random = steered_record(), np.random.default_rng(0)
    for number in range(series):
        add_points(record, f"part {number % 8}/measure {number // 8}", random.random(steps))
    record.events += [{"step": 5, "kind": "alarm", "source": "guard", "reason": "<" * 300}] * 3000
    record.config = {f"key {number}": "é" * 900 for number in range(900)}
    record.samples.add(record.history, "story", 1, "txt", "<🙂".encode() * 10_000)
    return Run(record, None, hosts.make_host(), None)


def data_of(file):
    return json.loads(re.search(r'id="tw-data">(.*?)</script>', file.read_text("utf-8"))[1])


@pytest.mark.parametrize("many", [False, True])
def test_a_page_stays_under_2_mb_and_keeps_a_spike(many, tmp_path):
    shown = tw.compare([long_run(8) for _ in range(12)], show=False) if many else long_run(80)
    shown.to_html(file := tmp_path / "new" / "page.html")
    assert 1e6 < file.stat().st_size < 2e6
    data = data_of(file)
    numbers = np.frombuffer(base64.b64decode(data["points"]), "<f8")
    first = data["frame"]["curves"][0 if many else 1]
    assert len(numbers) == 3 * sum(curve["count"] for curve in data["frame"]["curves"])
    assert first["name"].endswith("train/loss")
    ends = np.cumsum([3 * curve["count"] for curve in data["frame"]["curves"]])
    assert np.split(numbers, ends)[0 if many else 1].reshape(3, -1)[1].max() == 300


def test_fewer_points_keep_the_ends_the_extremes_and_a_nan():
    values = np.zeros(1001)
    values[[100, 500, 900]] = 5, np.nan, -5
    kept = fewer(values, 20)
    assert len(kept) <= 20 and {0, 100, 500, 900, 1000} <= set(kept)
