"""Writes what Ultralytics' own post-processing makes of the tests' raw outputs.

    python -m benchmarks.ultralytics_rows tests/ultralytics_rows.json

It needs this package's dependencies, and those of exporters.txt.
"""

import json
import sys
from pathlib import Path

import torch
import ultralytics
from ultralytics.utils.nms import non_max_suppression

from sketches.detectors import EXTRAS, NAMES, raw_output

THRESHOLDS = ((0.25, 0.7), (0.5, 0.3), (0.9, 0.7))


def main() -> None:
    cases = []
    for task in EXTRAS:
        for seed, thresholds in enumerate(THRESHOLDS):
            raw = torch.tensor(raw_output(task, seed))
            (rows,) = non_max_suppression(raw, *thresholds, nc=len(NAMES), rotated=task == "obb")
            cases.append([task, seed, thresholds, rows.double().numpy().round(4).tolist()])
    Path(sys.argv[1]).write_text(
        json.dumps({"version": ultralytics.__version__, "cases": cases}) + "\n"
    )


if __name__ == "__main__":
    main()
