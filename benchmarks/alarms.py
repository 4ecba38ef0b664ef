"""Alarms and rescues: a rate is raised by hand, over a grid of models, rates, steps and loops.

A run is ruined if it ends with under half the accuracy of the one left alone, and sound if it is
within five points. Each is run twice: with nobody to answer the alarm, and with ``rescue=1``.
"""

import itertools
import warnings
from collections import Counter

import torch
from torch import nn

import trainwidget as tw

from . import cases
from .pairing import report

AFTER = 150  # steps after the raise
FACTORS = (2, 5, 20, 60, 300, 1000)
# The step of the raise, the steps of warm-up, and the steps between two logged losses.
SETTINGS = {
    "early": [(10, 0, 1), (20, 0, 1), (43, 0, 1), (150, 0, 1)],
    "late": [(600, 0, 1)],
    "in a warm-up": [(30, 100, 1)],
    "logged every 10 steps": [(150, 0, 10)],
}


def deep() -> nn.Module:
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


def smooth() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))


MODELS = (cases.mlp, deep, smooth)
OPTIMIZERS = (
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    lambda weights: torch.optim.Adam(weights, 3e-3),
)


def train(make, optimize, setting, factor=None, rescue=0) -> tuple[float, nn.Module, list[str]]:
    """The final accuracy, the model, and the kinds of the run's events."""
    (at, warmup, every), ((x, y), valid) = setting, cases.digits()
    torch.manual_seed(0)
    optimizer = optimize((model := make()).parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / (warmup + 1), 1)
    )

    def loop(run) -> None:
        for step in run.steps(at + AFTER):
            rows = torch.randint(len(y), [32], generator=torch.Generator().manual_seed(step))
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
            if step % every == 0:
                run.log(loss=loss)

    run = tw.watch(optimizer, model=model, show=False, paused=True, rescue=rescue).start(loop)
    if factor:
        run.advance(at), run.set_lr(optimizer.defaults["lr"] * factor)
    run.resume(), run.wait()
    accuracy = (model(valid[0]).argmax(1) == valid[1]).float().mean().item()
    return accuracy, model, [each["kind"] for each in run.events]


def count(settings) -> Counter:
    found = Counter()
    for job in itertools.product(MODELS, OPTIMIZERS, settings):
        usual, untouched, _ = train(*job)
        for factor in FACTORS:
            accuracy, _, events = train(*job, factor)
            kind = "ruined" if accuracy < usual / 2 else "harmed"
            found[kind := "sound" if accuracy > usual - 0.05 else kind] += 1
            if "alarm" in events:
                accuracy, model, _ = train(*job, factor, rescue=1)
                found.update([f"{kind} alarm", "alarm"])
                found["cured"] += accuracy > usual - 0.05
                found["exact"] += all(map(torch.equal, model.parameters(), untouched.parameters()))
    return found


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # the alarms that nobody answers
    for title, settings in SETTINGS.items():
        found = count(settings)
        figures = {
            f"alarms in {kind} runs": f"{found[f'{kind} alarm']} of {found[kind]}"
            for kind in ("ruined", "harmed", "sound")
        }
        figures["sound after one rescue"] = f"{found['cured']} of {found['alarm']}"
        figures["bit for bit as if never typed"] = f"{found['exact']} of {found['alarm']}"
        report(f"A rate raised {title}", figures)


if __name__ == "__main__":
    main()
