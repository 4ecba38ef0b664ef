import pytest

import trainwidget as tw


@pytest.fixture(autouse=True)
def no_run_is_left():
    yield
    for run in tw.runs():
        run.stop()
