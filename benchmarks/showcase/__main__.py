"""python -m benchmarks.showcase [case ...] prints the table, and fails if a target is missed."""

import argparse
import sys
import time

import torch

from . import pretrained, small, time_series

CASES = {
    "xor": small.xor,
    "mnist1d": small.mnist1d,
    "gunpoint": time_series.gunpoint,
    "italy": time_series.italy_power_demand,
    "co2": time_series.co2,
    "pretrained": pretrained.fine_tune,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.showcase")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    torch.set_num_threads(1)  # the last digits depend on it
    print("| Case | Result | Target | Met | CPU seconds |\n|---|---|---|---|---|", flush=True)
    met = True
    for name in arguments.cases or CASES:
        began = time.process_time()
        for result in CASES[name](range(arguments.seeds)):
            seconds, began = time.process_time() - began, time.process_time()
            cells = [result.name, result.found, result.target, "yes" if result.met else "NO"]
            print(f"| {' | '.join(cells)} | {seconds:.0f} |", flush=True)
            met = met and result.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
