"""Alarms and rescues: a rate is raised by hand, over a grid of models, rates, steps and loops.

A run is ruined if it ends with under half the accuracy of the one left alone, and sound if it is
within five points. Each is run twice: with nobody to answer the alarm, and with ``rescue=1``.
Then come healthy runs that should sound no alarm, and raises in the last steps of a phase or a run.
Name any of "grid", "tuning" and "held-out" to run only those.
"""

import contextlib
import itertools
import sys
import warnings
from collections import Counter

import torch
from torch import nn

import trainwidget as tw
from trainwidget.core.run import record_of

from . import cases, healthy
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
LATE = 150  # steps in the phase or the run that ends just after the raise
# The models, the steps that are left, the factors and the seed. Tuned on the first half.
LATE_HALVES = {
    "tuning": ((cases.mlp, deep), (1, 3, 11), (3, 10, 60, 300), 0),
    "held-out": ((smooth, cases.cnn), (1, 2, 6, 20), (2, 20, 200), 1),
}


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


def verdict(accuracy: float, usual: float) -> str:
    return "sound" if accuracy > usual - 0.05 else "ruined" if accuracy < usual / 2 else "harmed"


def count(settings) -> Counter:
    found = Counter()
    for job in itertools.product(MODELS, OPTIMIZERS, settings):
        usual, untouched, _ = train(*job)
        for factor in FACTORS:
            accuracy, _, events = train(*job, factor)
            found[kind := verdict(accuracy, usual)] += 1
            if "alarm" in events:
                accuracy, model, _ = train(*job, factor, rescue=1)
                found.update([f"{kind} alarm", "alarm"])
                found["cured"] += accuracy > usual - 0.05
                found["exact"] += all(map(torch.equal, model.parameters(), untouched.parameters()))
    return found


def late_raise(job, place: str, left: int = 0, factor=None, rescue=0) -> tuple[float, tw.Run]:
    """The rate is raised with ``left`` steps to go. A next phase trains on at a low rate."""
    (make, optimize, seed), ((x, y), valid) = job, cases.digits()
    torch.manual_seed(seed)
    optimizer = optimize((model := make()).parameters())
    lr, options = optimizer.defaults["lr"], {"show": False, "paused": True, "rescue": rescue}

    def loop(run) -> None:
        for _ in run.steps(LATE):
            rows = torch.randint(len(y), [32])
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            run.log(loss=loss)

    if place == "a watched loop":
        run = tw.watch(optimizer, model=model, **options).start(loop)
    else:
        phases = [tw.Phase("first", steps=LATE), tw.Phase("second", steps=40, lr=lr / 10)]
        trainer = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
        run = trainer.start((x, y), phases=phases[: 1 + (place == "a phase")], **options)
    if factor:
        run.advance(LATE - left), run.set_lr(lr * factor)
    with contextlib.suppress(FloatingPointError):  # that is no silence
        run.resume(), run.wait()
    return (model(valid[0]).argmax(1) == valid[1]).float().mean().item(), run


def count_late(half: str, place: str) -> Counter:
    found, (models, lefts, factors, seed) = Counter(), LATE_HALVES[half]
    for job in itertools.product(models, OPTIMIZERS, [seed]):
        usual, _ = late_raise(job, place)
        for left, factor in itertools.product(lefts, factors):
            accuracy, run = late_raise(job, place, left, factor)
            found[kind := verdict(accuracy, usual)] += 1
            # Since nobody answers, the way back has to be on offer still at the end.
            if run.state == "failed" or ((notice := record_of(run).notice) and notice.offer):
                found.update([f"{kind} alarm", "alarm"])
                found["cured"] += late_raise(job, place, left, factor, rescue=1)[0] == usual
    return found


def alarms_by_kind(found: Counter) -> dict[str, str]:
    kinds = ("ruined", "harmed", "sound")
    return {
        f"alarms in {each} runs": f"{found[f'{each} alarm']} of {found[each]}" for each in kinds
    }


def report_grid() -> None:
    for title, settings in SETTINGS.items():
        figures = alarms_by_kind(found := count(settings))
        figures["sound after one rescue"] = f"{found['cured']} of {found['alarm']}"
        figures["bit for bit as if never typed"] = f"{found['exact']} of {found['alarm']}"
        report(f"A rate raised {title}", figures)


def report_half(half: str) -> None:
    figures = {}
    for name, make in healthy.HALVES[half].items():
        runs = [healthy.train(make, loop) for loop in (healthy.under_watch, healthy.under_trainer)]
        alarms = [sum(each["kind"] == "alarm" for each in run.events) for run in runs]
        figures[name] = f"{alarms[0]} and {alarms[1]}"
    report(f"Alarms in healthy runs under tw.watch and tw.Trainer, {half}", figures)
    for place in ("a phase", "a Trainer's run", "a watched loop"):
        figures = alarms_by_kind(found := count_late(half, place))
        figures["as if never typed after one rescue"] = f"{found['cured']} of {found['alarm']}"
        report(f"A rate raised in the last steps of {place}, {half}", figures)


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # the alarms that nobody answers
    for part in sys.argv[1:] or ("grid", *LATE_HALVES):
        report_grid() if part == "grid" else report_half(part)


if __name__ == "__main__":
    main()
