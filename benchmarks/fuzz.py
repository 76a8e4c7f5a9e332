"""Runs seeded mutations of valid models through the tool, and prints each that it mishandles.

python -m benchmarks.fuzz [--count 10000]
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

from sketches.draws.mutations import outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--start", type=int, default=0)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    tally, slowest = Counter[str](), (0.0, 0)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(args.start, args.start + args.count):
            began = time.perf_counter()
            try:
                tally[outcome(seed, Path(folder, "model.onnx"))] += 1
            except Exception as error:
                tally["mishandled"] += 1
                print(seed, repr(error)[:260], flush=True)
            slowest = max(slowest, (time.perf_counter() - began, seed))
    print(f"{dict(tally)}; the slowest took {slowest[0]:.1f} s (seed {slowest[1]})")


if __name__ == "__main__":
    main()
