from harness.made_up import blank_record
from trainwidget.core.history import History


def test_a_page_is_sent_only_the_sample_that_it_shows_and_only_once(show):
    page = show(record := blank_record())
    record.state = "paused"
    for step in (10, 20, 30):
        record.samples.add(record.history, "story", step, "txt", f"at {step}".encode())
    card = {"name": "story", "steps": [10, 20, 30]}
    assert page.poll()["samples"] == [card | {"shown": {"step": 30, "txt": "at 30"}}]
    assert "samples" not in page.poll()
    assert page.poll(picks={"story": 12})["samples"][0]["shown"]["txt"] == "at 10"
    record.samples.add(record.history, "story", 40, "txt", b"at 40")
    assert page.poll(picks={"story": 12})["samples"] == [card | {"steps": [10, 20, 30, 40]}]
    record.history = History()
    assert page.poll()["samples"] == [{"name": "story", "steps": []}]
