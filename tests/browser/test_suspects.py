import pytest
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
TABLE = f"""
import pandas
frame = pandas.DataFrame({{"{MARKUP}": [0.0, 9.0] * 50, "kind": ["a", "{MARKUP}"] * 50}})
frame[frame.columns[0]] += torch.rand(100).numpy()
run = tw.train_classifier(None, frame, "kind", epochs=3)
"""


@pytest.mark.slow
def test_suspects_are_ticked_dropped_and_trained_without(desk):
    desk.show(TABLE, "Finished")
    desk.part(".tw-tab-more").click(), desk.click("Suspects")
    tiles = desk.part(".tw-suspect")
    expect(tiles).to_have_count(24)
    expect(tiles.first).to_contain_text(MARKUP)
    expect(desk.button("Drop")).to_be_disabled()
    worst = desk.value("run.suspects().index[:3].tolist()")

    tiles.nth(0).click(), tiles.nth(1).click(), desk.click("Drop")
    expect(tiles.first.get_by_role("checkbox")).to_be_disabled()
    assert desk.value("events('drop_samples')[0]['indices']") == sorted(worst[:2])

    tiles.nth(2).click(), desk.click("Drop and retrain")
    desk.until("events('rewind') and run.state == 'finished'")
    drops = desk.value("[[e['step'], e['indices']] for e in events('drop_samples')]")
    assert drops == [[0, sorted(worst)]]
    expect(tiles.first).to_be_hidden()
