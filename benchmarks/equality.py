"""Legalizes tangled random graphs, and compares each result on seven kinds of input.

    python -m benchmarks.equality [--count 5000]

The chips take turns. Each wrong result, refusal, failed rule and undone rewrite is printed.
"""

import argparse
from collections import Counter

from rknn_legalize import LegalizeError
from rknn_legalize.targets import FAMILIES
from sketches.draws.tangles import tangle
from sketches.judges.equality import wrong_outputs
from sketches.judges.harness import run


def main(draw=tangle) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--start", type=int, default=0)
    args, tally = parser.parse_args(), Counter[str]()
    for seed in range(args.start, args.start + args.count):
        model, platform = draw(seed), list(FAMILIES)[seed % len(FAMILIES)]
        try:
            result, report = run(model, platform, optimize=seed % 3 == 0)
        except LegalizeError as error:
            found = {"refused": [error]}
        else:
            found = {
                "wrong": wrong_outputs(model, result, seed + 1),
                "failed rule": [each for each in report.warnings if each.startswith("The rule")],
                "undone": report.undone,
            }
            tally["with a waiver"] += bool(report.verification.waived)
        for label in filter(found.get, found):
            tally[label] += 1
            print(seed, platform, label, found[label][0], flush=True)
    print(f"{args.count} graphs: {dict(tally)}")


if __name__ == "__main__":
    main()
