"""``python -m benchmarks [name ...]`` runs those named, or all, each in a fresh process."""

import os
import subprocess
import sys

NAMES = (
    "training",
    "dashboard",
    "sizes",
    "folder",
    "watching",
    "processes",
    "lessons",
    "cells",
    "system",
    "shortcuts",
    "comparing",
    "undo",
    "alarms",
    "advice",
    "offers",
    "tables",
    "suspects",
    "diagnosis",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {unknown.pop()!r}. Name some of: {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, env=one_thread)
