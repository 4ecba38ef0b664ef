"""The lesson's runs are broken as it says, and learn once they are mended."""

import json
import warnings
from pathlib import Path

import pytest

LESSON = Path(__file__).parents[3] / "notebooks" / "10-five-broken-runs.ipynb"
FAULTS = {
    "first": "not_in_optimizer",
    "second": "rate_too_low",
    "third": "double_softmax",
    "fourth": "gradients_not_cleared",
    "fifth": "unshuffled",
}
TO_TRY = {
    "sgd(model, lr=5)": "rate_too_high",
    "sgd(model), data=(X, y[torch.randperm(len(y))])": "labels_unrelated",
    "sgd(model), data=(X_valid, y_valid)": "validation_leak",
}


@pytest.mark.slow
def test_each_run_has_its_fault_and_its_cure():
    warnings.simplefilter("ignore")
    space = {}
    for cell in json.loads(LESSON.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), space)
    for name, kind in FAULTS.items():
        broken, mended = space[name], space[f"{name}_mended"]
        assert [each.kind for each in broken.diagnose()] == [kind]
        assert not mended.diagnose()
        before, after = (x.history["valid/accuracy"].values[-1] for x in (broken, mended))
        assert after > max(0.9, before + 0.1)
    for arguments, kind in TO_TRY.items():
        exec(f"model = network(); tried = train(model, {arguments})", space)
        assert space["tried"].diagnose()[0].kind == kind
