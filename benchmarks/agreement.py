"""How often does the exit status agree with the vendor compiler, predicted and with --confirm?

    python -m benchmarks.agreement --toolkit-python PATH [--draw networks] [--count 300]
    python -m benchmarks.agreement --toolkit-python PATH MODEL.onnx ...

A model "runs" when it builds with no error line and the chip's runtime has every CPU layer; with
--sdk, when that library runs it. Each false pass is printed with the smallest region that fails,
and its cure: a lesson for the rules.
"""

import argparse
import json
import os
import time
from collections import Counter
from pathlib import Path

import onnx

from rknn_legalize import LegalizeError
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.flow.job import target_for
from rknn_legalize.options import Options
from rknn_legalize.passes import RULES
from rknn_legalize.targets import LIMITS
from rknn_legalize.toolkit.runner import Toolkit
from sketches.draws.operators import DRAWS
from sketches.judges.harness import built, run


def sketch_of(model: onnx.ModelProto, names: list[str]) -> str:
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}
    shapes |= {tensor.name: f"c{list(tensor.dims)}" for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.name in names][-6:]
    reads = [",".join(str(shapes.get(name, "")) for name in node.input[:2]) for node in nodes]
    steps = (
        f"{n.op_type}({r})={shapes.get(n.output[0])}" for n, r in zip(nodes, reads, strict=True)
    )
    return " ".join(step.replace(", ", "x") for step in steps)


def judge(model, platform: str, toolkit: Toolkit, options: dict) -> tuple[list[str], str]:
    target = target_for(platform, Options(**options))
    result = run(model, platform, **options)
    began = time.monotonic()
    build = built(toolkit, result.model, target)
    runs, fits, once = build.runs_on(target), result.report.fits, time.monotonic() - began
    if runs == fits:
        return ["runs" if runs else "does not fit"], ""
    if runs:
        return ["false alarm"], result.report.errors[0].message
    began = time.monotonic()
    report = run(
        model,
        platform,
        confirm=True,
        toolkit_python=toolkit.python,
        confirm_timeout=toolkit.timeout,
        **options,
    ).report
    lesson = f"{report.builds} builds, {(time.monotonic() - began) / once:.1f} times one"
    for each in report.repairs[:1]:
        region = sketch_of(result.model, each.nodes)
        lesson += f"; {each.failure[-70:]}; {region}; cure: {each.cure or 'none'}"
    return ["false pass", "repaired" if report.fits else "not repaired"], lesson


def learned_since(release: Path) -> list[str]:
    """Without these, and without any pattern that is avoided, only the search is left."""
    known = json.loads(release.read_text("utf-8"))
    rules = (each.id for each in RULES.values() if each.stage != "remedy")
    newer = {*rules, *LIMITS} - {*known["rules"].split(), *known["limits"].split()}
    return sorted({*newer, "optimizer.pattern"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--sdk", type=Sdk.at, default=os.environ.get("RKNN_SDK"))
    parser.add_argument("--platforms", default="rv1103b,rv1106,rk3588")
    parser.add_argument("--draw", choices=DRAWS, default="networks")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--optimize", action="store_true")
    parser.add_argument("--ignore", type=lambda text: text.split(","), default=[])
    parser.add_argument(
        "--forget", type=Path, help="ignore all rules and limits but those of this release's list"
    )
    parser.add_argument("--timeout", type=int, default=30, help="seconds for one build")
    args = parser.parse_args()
    args.ignore += learned_since(args.forget) if args.forget else []
    with Toolkit(args.toolkit_python, args.timeout, args.sdk) as toolkit:
        options = {"optimize": args.optimize, "ignore": args.ignore, "toolkit": toolkit.version}
        for platform in args.platforms.split(","):
            tally, keys = Counter[str](), args.models or range(args.start, args.start + args.count)
            for key in keys:
                try:
                    labels, lesson = judge(
                        key if args.models else DRAWS[args.draw](key), platform, toolkit, options
                    )
                except LegalizeError as error:
                    labels, lesson = ["no output"], str(error)
                tally.update(labels)
                if lesson:
                    print(
                        platform, getattr(key, "stem", key), f"{labels[-1]}: {lesson}", flush=True
                    )
            print(f"{platform}: {len(keys)} models, {dict(tally)}", flush=True)


if __name__ == "__main__":
    main()
