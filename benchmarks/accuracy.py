"""Accuracy and cycles in the vendor's simulator: the toolkit's own methods, and ours.

    python -m benchmarks.accuracy --toolkit-python PATH --platform CHIP MODEL.onnx ...

Beside each MODEL.onnx lie MODEL/calibrate and MODEL/test, folders of .npz files. The toolkit's
methods get the legalized model, since most originals do not run. A cell is the worst output's
signal to noise on the test samples, and the compiler's cycles in millions.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from docs.tables import table
from rknn_legalize import legalize
from rknn_legalize.evaluation.scoring import decibels
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.samples import Sample
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Toolkit
from sketches.sketch import evaluate

METHODS = ("normal", "mmse", "auto_hybrid", "16 bits", "--tune-int8", "--deploy")


def samples_of(model: Path, part: str) -> list[Sample]:
    return [dict(np.load(file)) for file in sorted(model.with_suffix("").glob(f"{part}/*.npz"))]


def cell(model: Path, run: Run, cycles: int) -> str:
    original, tests = onnx.load(model), samples_of(model, "test")
    exact = zip(*(evaluate(original, sample) for sample in tests), strict=True)
    near = zip(*(run(sample).values() for sample in tests), strict=True)
    pairs = zip(exact, near, strict=True)
    worst = min(decibels(want, list(np.reshape(got, np.shape(want)))) for want, got in pairs)
    return f"{worst:.1f} dB, {cycles / 1e6:.2f}"


def by_toolkit(toolkit: Toolkit, model: Path, platform: str, method: str) -> str:
    target, data = Target.of(platform, toolkit=toolkit.version), samples_of(model, "calibrate")
    tuning = {"data": data, "tune_int8": True} if method == "--tune-int8" else {}
    legal = legalize(model, platform, toolkit=toolkit.version, **tuning)
    recipe = Recipe(legal.main, target, data)
    if method == "mmse":
        recipe = replace(recipe, config={"quantized_algorithm": "mmse"})
    elif method == "auto_hybrid":
        recipe = replace(recipe, auto_hybrid=True)
    elif method == "16 bits" and target.wide_type == "float16":
        recipe = replace(recipe, target=replace(target, precision="fp16"))
    elif method == "16 bits":
        recipe = replace(recipe, config={"quantized_dtype": "w16a16i_dfp"})
    build = toolkit.build(recipe)
    if not build.runs_on(target):
        return "does not run" if build.outcome == "built" else build.outcome
    return cell(model, toolkit.simulate, build.cycles)


def deployed(toolkit: Toolkit, model: Path, platform: str) -> str:
    began, options = time.monotonic(), {"toolkit_python": toolkit.python}
    data, folder = samples_of(model, "calibrate"), toolkit.scratch / model.stem
    result = legalize(model, platform, data=data, deploy=folder, **options)
    seconds = time.monotonic() - began
    assert result.report.compiled
    with result.simulator() as run:
        figures = cell(model, run, result.report.compiled.cycles)
    return f"{figures}, in {seconds:.0f} s" + ("" if result.report.fits else "; status 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--platform", default="rv1106")
    parser.add_argument("--methods", type=lambda text: text.split(","), default=METHODS)
    parser.add_argument("--timeout", type=int, default=600, help="seconds for one build")
    args, rows = parser.parse_args(), []
    with Toolkit(args.toolkit_python, args.timeout) as toolkit:
        for model in args.models:
            rows.append([model.stem])
            for method in args.methods:
                if method == "--deploy":
                    rows[-1].append(deployed(toolkit, model, args.platform))
                else:
                    rows[-1].append(by_toolkit(toolkit, model, args.platform, method))
            print(rows[-1], file=sys.stderr, flush=True)
    print(table(["Network", *args.methods], rows))


if __name__ == "__main__":
    main()
