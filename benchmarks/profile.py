"""Measures a whole profile of one toolkit, and writes it to rknn_legalize/targets/profiles/.

    python -m benchmarks.profile --toolkit-python PATH --sdk DIR [--parts traps] [--only Pad,Slice]

A new release starts from the default profile. Each bound is built at its value, and bisected where
that fails. A single probe cannot show that every shape builds, so a bound rises, and a trap is
dropped, only with --widen; run benchmarks.agreement after that.
"""

import argparse
import dataclasses
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import onnx

from benchmarks import placement
from rknn_legalize import targets
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.targets import FAMILIES, TOOLKITS, Target, measured
from rknn_legalize.toolkit.runner import Toolkit
from sketches.draws.operators import transpose_model
from sketches.judges.harness import built, diagnose, run, simulates_rightly
from sketches.probes import edges, engines
from sketches.probes.traps import MISCOMPILED, TRAPS

PROFILES = Path(targets.__file__).with_name("profiles")
PRECISION = 0.005  # to which a bound is bisected
SMALLEST = 64  # a probe that fails even at this size has no size that builds


def builds(toolkit: Toolkit, model: onnx.ModelProto, family: str, name: str = "") -> bool:
    target = Target.of(family, toolkit=toolkit.version)
    if name in MISCOMPILED:
        return simulates_rightly(toolkit, model, target)
    build = built(toolkit, model, target)
    return build.runs_on(target) and not (name in edges.MUST_STAY_ON_NPU and build.log.cpu_layers)


def largest(passes: Callable[[int], bool], low: int, high: int) -> int:
    while high - low > max(1, PRECISION * low):
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


def bound(toolkit: Toolkit, limit: str, family: str, known: int, widen: bool) -> int:
    def passes(size: int) -> bool:
        return builds(toolkit, edges.BOUNDS[limit](size), family, limit)

    if passes(known):
        return largest(passes, known, 2 * known + 1) if widen else known
    size = known
    while (size := size // 2) >= SMALLEST:
        if passes(size):
            return largest(passes, size, 2 * size + 1)
    print(f"{limit} on {family}: the probe builds at no size", flush=True)
    return known


def bounds(toolkit: Toolkit, args: argparse.Namespace) -> dict:
    table = measured("bounds", toolkit.version)
    for limit in (limit for limit in table if limit.startswith(args.only)):
        for family, known in table[limit].items():
            # A probe that breaks another limit says nothing of this one.
            errors = (
                known
                and diagnose(edges.BOUNDS[limit](known), family, toolkit=toolkit.version).errors
            )
            if known and not errors:
                table[limit][family] = bound(toolkit, limit, family, known, args.widen)
            remark = f" (not probed: {errors[0].id})" if errors else ""
            print(f"{limit} on {family}: {known} -> {table[limit][family]}{remark}", flush=True)
    return table


def traps(toolkit: Toolkit, args: argparse.Namespace) -> dict:
    table = measured("traps", toolkit.version)
    for name in (name for name in table if name.startswith(args.only)):
        model, seen = TRAPS[name](), []
        for family in FAMILIES:
            others = diagnose(
                model, family, toolkit=toolkit.version, ignore=["optimizer.pattern"]
            ).errors
            fails_anyway = any(each.id in ("op.unsupported", "model.quantized") for each in others)
            seen += [] if fails_anyway or builds(toolkit, model, family, name) else [family]
        print(
            f"{name}: seen on {' '.join(seen) or 'none'}; was {' '.join(table[name])}", flush=True
        )
        table[name] = [f for f in FAMILIES if f in seen or (f in table[name] and not args.widen)]
    return table


def costs(toolkit: Toolkit, args: argparse.Namespace) -> dict:
    table = {}
    for key in placement.KEYS:
        engine = engines.fit(engines.observe(toolkit, key, range(8)), 1 + key.endswith("fp16"))
        unseen = engines.observe(toolkit, key, range(8, 16))
        share, table[key] = engines.share_within(engine, unseen, 0.15), dataclasses.asdict(engine)
        print(f"{key}: {share:.0%} of {len(unseen)} unseen layers within 15%", flush=True)
    return table


def check_transposes(toolkit: Toolkit) -> None:
    """Their sizes are formulas in targets/transposes.py, which a miss here says to narrow."""
    for family in FAMILIES:
        results = {
            seed: run(transpose_model(seed), family, toolkit=toolkit.version) for seed in range(20)
        }
        missed = [
            s
            for s, (model, report) in results.items()
            if report.fits and not builds(toolkit, model, family)
        ]
        print(f"Transposes on {family}: missed seeds {missed}", flush=True)


def as_text(table: dict) -> str:
    if "forms" in table:
        return json.dumps(table, indent=1) + "\n"
    return (
        "{\n" + ",\n".join(f' "{key}": {json.dumps(row)}' for key, row in table.items()) + "\n}\n"
    )


PARTS = {
    "placement": lambda toolkit, args: placement.measure(toolkit, args.only, args.families),
    "bounds": bounds,
    "traps": traps,
    "engines": costs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--parts", default=",".join([*PARTS, "transposes"]))
    parser.add_argument("--only", type=lambda text: tuple(text.split(",")), default=("",))
    parser.add_argument("--families", type=lambda text: text.split(","), default=list(FAMILIES))
    parser.add_argument("--sdk", type=Sdk.at, default=os.environ.get("RKNN_SDK"))
    parser.add_argument("--widen", action="store_true")
    parser.add_argument("--timeout", type=int, default=20, help="seconds for one build")
    args = parser.parse_args()
    with Toolkit(args.toolkit_python, args.timeout, args.sdk) as toolkit:
        if toolkit.version not in TOOLKITS:
            shutil.copytree(PROFILES / TOOLKITS[0], PROFILES / toolkit.version, dirs_exist_ok=True)
            parser.exit(
                1, f"Add {toolkit.version} to TOOLKITS in targets/profile.py, and run again.\n"
            )
        for part in args.parts.split(","):
            if part == "transposes":
                check_transposes(toolkit)
                continue
            table = PARTS[part](toolkit, args)
            (PROFILES / toolkit.version / f"{part}.json").write_text(as_text(table))
            measured.cache_clear()


if __name__ == "__main__":
    main()
