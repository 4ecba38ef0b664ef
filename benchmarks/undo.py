"""Undo and snapshots at real sizes. It needs about 6 GB of memory."""

import gc
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from torch import nn

import trainwidget as tw
from trainwidget.features.undo.snapshots import SnapshotKeeper
from trainwidget.torchutil import memory_budget

from .pairing import report, spread, timed

MEGABYTE = 2**20


def stack(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)), nn.Linear(width, 2))


SIZES = {
    "10k": partial(stack, 70, 2),
    "5M": partial(stack, 1024, 5),
    "67M": partial(stack, 2048, 16),
}


def start(model: nn.Sequential, **options) -> tuple[tw.Trainer, tw.Run]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    trainer = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
    data = torch.randn(320, model[0].in_features), torch.arange(320) % 2
    return trainer, trainer.start(data, epochs=10**6, paused=True, show=False, **options)


def save_and_load(trainer: tw.Trainer) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "checkpoint.pt"
        torch.save([trainer.model.state_dict(), trainer.optimizer.state_dict()], file)
        weights, state = torch.load(file)
        trainer.model.load_state_dict(weights), trainer.optimizer.load_state_dict(state)


def undo(free_megabytes: int) -> str:
    with patch.object(memory_budget, "free_memory", lambda: free_megabytes * MEGABYTE):
        (trainer, run), ratios, passes = start(SIZES["67M"]()), [], []
        trainer.model.register_forward_hook(lambda *_: passes.append(1))
        for _ in range(4):
            run.advance(), run.set_lr(1e-2), run.advance()
            passes.clear()
            seconds, retrained = timed(run.undo)(), len(passes)
            with run.hold():
                ratios.append(seconds / timed(partial(save_and_load, trainer))())
        run.stop()
    return f"{spread(ratios, '×')}, {retrained} steps retrained"


def lora() -> str:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(9000, (4000, 16))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=2, disable_tqdm=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        run, ratios = tw.transformers.start(trainer, paused=True, show=False), []

        def save_and_load_adapters() -> None:
            own = [peft.get_peft_model_state_dict(model), trainer.optimizer.state_dict()]
            torch.save(own, Path(folder) / "own.pt"), torch.load(Path(folder) / "own.pt")

        for _ in range(5):
            run.advance(10), run.set_lr(1.0), run.advance(3)
            seconds = timed(run.undo)()
            ratios.append(seconds / (timed(save_and_load_adapters)() + timed(run.advance)()))
        run.stop()
    return spread(ratios, "×")


def share_of_time(make, seconds: float) -> str:
    """All the time in the snapshots' hook, the one at the start included."""
    spent, hook = [], SnapshotKeeper.on_boundary

    def counted(self) -> None:
        began = time.perf_counter()
        hook(self)
        spent.append(time.perf_counter() - began)

    with patch.object(SnapshotKeeper, "on_boundary", counted):
        _, run = start(make())
        run.resume(), time.sleep(seconds), run.stop()
    return f"{sum(spent) / run.times.total:.1%} of {run.times.total:.0f} s"


def frozen() -> dict[str, str]:
    model = stack(2048, 38)
    model[:-1].requires_grad_(False)
    model(torch.randn(32, 2048)), gc.collect()
    weights = sum(each.nbytes for each in model.parameters()) / MEGABYTE
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        _, run = start(model, folder=folder)
        for lr in (1e-3, 1e-4, 1e-5):
            run.advance(4), run.set_lr(lr)
        run.advance(), run.undo()
        memory = (psutil.Process().memory_info().rss - before) / MEGABYTE

        def disk() -> str:
            files = [each.stat() for each in Path(folder).rglob("*") if each.is_file()]
            return (
                f"{sum({f.st_ino: f.st_size for f in files}.values()) / MEGABYTE - weights:.0f} MB"
            )

        figures = {"the weights": f"{weights:.0f} MB", "extra memory": f"{memory:.0f} MB"}
        figures["disk beyond one copy, while it runs"] = disk()
        run.stop()
        return figures | {"the same after a stop between two validations": disk()}


def main() -> None:
    start(SIZES["10k"]())[1].stop()  # torch's first optimizer imports much
    report("A frozen body with a small head, kept in a folder", frozen())
    tiers = {"from memory": undo(16_000), "from disk": undo(0)}
    report("Undo at 67M parameters with AdamW, against torch.save and torch.load", tiers)
    report("Undo of DistilGPT2 with LoRA", {"against saving, loading and one step": lora()})
    lengths = {"10k": 5, "5M": 10, "67M": 30}
    report("Time in snapshots", {n: share_of_time(SIZES[n], s) for n, s in lengths.items()})


if __name__ == "__main__":
    main()
