"""The int8 error in the vendor's simulator, with and without --tune-int8, and the tool's estimate.

    python -m benchmarks.accuracy --toolkit-python PATH MODEL.onnx ...

Beside each MODEL.onnx lie MODEL/calibrate and MODEL/test, folders of .npz files.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx

from rknn_legalize import legalize
from rknn_legalize.precision.emulation import decibels
from rknn_legalize.toolkit.runner import Toolkit
from sketches.sketch import evaluate
from sketches.tables import table


def simulated(toolkit: Toolkit, path: Path, original: Path, platform: str) -> tuple[float, int]:
    """The worst output's signal to noise on the test samples, and the compiler's cycles."""
    calibrating, tests = (
        [dict(np.load(f)) for f in sorted(original.with_suffix("").glob(f"{part}/*.npz"))]
        for part in ("calibrate", "test")
    )
    build = toolkit.build(path, platform, calibrating, tests=tests)
    exact = zip(*(evaluate(onnx.load(original), sample) for sample in tests), strict=True)
    pairs = zip(exact, zip(*build.simulated, strict=True), strict=True)
    worst = min(decibels(want, np.reshape(got, np.shape(want))) for want, got in pairs)
    return worst, sum(layer.cycles for layer in build.log.layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--platform", default="rv1103b")
    args, rows = parser.parse_args(), []
    with Toolkit(args.toolkit_python) as toolkit:
        for model in args.models:
            cells, costs, data = [model.stem], [], model.with_suffix("") / "calibrate"
            for tune in (False, True):
                began = time.monotonic()
                result = legalize(
                    model, args.platform, data=data, tune_int8=tune, toolkit=toolkit.version
                )
                seconds = time.monotonic() - began
                result.save(path := toolkit.scratch / "model.onnx")
                ratio, cycles = simulated(toolkit, path, model, args.platform)
                estimate = min(each.decibels for each in result.report.int8.outputs)
                cells.append(f"{ratio:.1f} ({estimate:.1f})")
                costs.append(cycles)
            rows.append([*cells, f"{costs[1] / costs[0]:.2f}", f"{seconds:.0f} s"])
            print(rows[-1], flush=True)
    print(table(["Network", "Legalized", "Tuned", "Cycles, tuned to not", "Tuning took"], rows))


if __name__ == "__main__":
    main()
