"""What the step's hand-made shortcuts save, against torch's own calls. It counts CPU time."""

import time
from unittest.mock import patch

from torch import nn

import trainwidget as tw
from trainwidget.trainer.step.stepper import Stepper

from . import cases
from .pairing import compare, report_ratios


def _zero_grad(self):
    self._optimizer.zero_grad()


def _clip(self, step, gradients):
    step.grad_norm = nn.utils.clip_grad_norm_(self._optimized, self._config.clip_norm).item()
    return step.grad_norm


def _seconds(replaced, **options):
    def run():
        trainer = tw.Trainer(*cases.CASES["MLP"].start(), nn.CrossEntropyLoss(), **options)
        with patch.multiple(Stepper, **replaced, create=True):
            began = time.process_time()
            trainer.fit(cases.digits()[0], epochs=10, show=False)
            return time.process_time() - began

    return run


def main() -> None:
    for name, replaced, options in (
        ("optimizer.zero_grad", {"clear_gradients": _zero_grad}, {}),
        ("clip_grad_norm_", {"_clip": _clip}, {"clip_norm": 1.0}),
    ):
        ours, torchs = _seconds({"unchanged": True}, **options), _seconds(replaced, **options)
        report_ratios("MLP, against the shortcut", compare(ours, {name: torchs}, rounds=15))


if __name__ == "__main__":
    main()
