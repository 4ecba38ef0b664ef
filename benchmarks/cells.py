"""A cell's processor time beside a background run, against the same training on a plain thread."""

import os
import tempfile
from functools import partial

from jupyter_client.manager import start_new_kernel

from harness.jupyter import REPO

from .pairing import compare, report_ratios

SETUP = """
import random, threading, time, timeit
import numpy as np, pandas as pd, torch, trainwidget as tw

X, y = torch.randn(1024, 64), torch.randint(10, (1024,))
frame, items = pd.DataFrame(np.ones((30_000, 3))), list(range(500_000))

def parts():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    return model, torch.optim.Adam(model.parameters()), torch.nn.CrossEntropyLoss()

def plain(model, optimizer, loss):
    while not stop.is_set():
        optimizer.zero_grad()
        loss(model(X[:32]), y[:32]).backward()
        optimizer.step()
"""
START_THREAD = "stop = threading.Event(); (thread := threading.Thread(target=plain, args=parts()))"
BESIDE = {
    "thread": (f"{START_THREAD}.start()", "stop.set(); thread.join()"),
    "run": ("run = tw.Trainer(*parts()).start((X, y), epochs=10**6, show=False)", "run.stop()"),
}
CELLS = {
    "timeit": "timeit.timeit('abs(-1)', number=10**7)",
    "df.apply": "frame.apply(lambda row: row[0] + row[1], axis=1)",
    "random.shuffle": "random.shuffle(items)",
    "np.random.rand": "for _ in range(10**6): np.random.rand()",
}
# The run has then gone on beside the cell. Otherwise it waits, which would flatter it.
UNTIL_IT_TRAINS = "while not run.events: time.sleep(0.05)"


def _seconds(client, beside: str, cell: str) -> float:
    start, end = BESIDE[beside]
    lines = [UNTIL_IT_TRAINS] if beside == "run" else []
    lines += ["began = time.thread_time()", cell, "took = time.thread_time() - began"]
    for code in (start, "\n".join(lines), end):
        reply = client.execute_interactive(code, user_expressions={"took": "took"})["content"]
        assert reply["status"] == "ok", reply
    return float(reply["user_expressions"]["took"]["data"]["text/plain"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONPATH": str(REPO), "IPYTHONDIR": folder}
        manager, client = start_new_kernel(env=environment)
        try:
            client.execute_interactive(SETUP)
            ratios = {}
            for name, cell in CELLS.items():
                thread, run = (partial(_seconds, client, each, cell) for each in BESIDE)
                ratios |= compare(thread, {name: run}, 5)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    report_ratios("A cell beside a run, against beside a plain thread", ratios)


if __name__ == "__main__":
    main()
