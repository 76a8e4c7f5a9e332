"""Builds real networks with the vendor compiler, alone and after rknn-legalize, as a table.

    python -m benchmarks.networks --toolkit-python PATH --sdk DIR MODEL.onnx ...

NAME.fixed.json beside a model, such as {"sr": 16000}, fixes inputs.
"""

import argparse
import json
import sys
from pathlib import Path

from docs.tables import table
from rknn_legalize import legalize
from rknn_legalize.records import Compiled


def verdict(build: Compiled | None) -> str:
    assert build
    if build.outcome != "built":
        return build.outcome
    if build.objections:
        return "does not run"
    return "cpu" if build.cpu_layers else "npu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--sdk")
    parser.add_argument("--platforms", default="rv1103b,rv1106,rk3588")
    args = parser.parse_args()
    platforms, rows = args.platforms.split(","), []
    options = {"confirm": True, "toolkit_python": args.toolkit_python, "confirm_timeout": 120}
    options["sdk"] = args.sdk
    for path in args.models:
        sidecar = path.with_suffix(".fixed.json")
        fixed = json.loads(sidecar.read_text()) if sidecar.exists() else {}
        rows.append([path.stem])
        for platform in platforms:
            report = legalize(path, platform, fixed_inputs=fixed, **options).report
            builds = report.compiled_before, report.compiled
            rows[-1].append(" → ".join(map(verdict, builds)))
        print(rows[-1], file=sys.stderr, flush=True)
    print(table(["Network", *platforms], rows))


if __name__ == "__main__":
    main()
