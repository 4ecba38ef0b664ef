"""What a kill loses: python -m benchmarks.kills [kills] [seed]"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from harness.kills import INTERVAL, measure


def main(kills=100, seed=0):
    with tempfile.TemporaryDirectory() as root:
        tally = measure(Path(root), kills, seed)
    print(f"{len(tally.lost)} kills, {tally.while_writing} of which left a half-written file")
    print(
        f"steps lost: mean {np.mean(tally.lost):.1f}, most {max(tally.lost)}, of {INTERVAL} allowed"
    )
    print(f"runs that equal the unbroken one: {sum(tally.runs_exact)} of {len(tally.runs_exact)}")
    return 0 if all(tally.runs_exact) and max(tally.lost) <= INTERVAL else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
