"""How often does the exit status agree with the vendor compiler, on random models?

    python -m benchmarks.agreement --toolkit-python PATH [--draw graphs] [--count 500]

The compiler's verdict is "runs" when it builds with no error line and the chip's runtime has every
CPU layer. Each disagreement is printed with its seed.
"""

import argparse
from collections import Counter
from pathlib import Path

from rknn_legalize import LegalizeError, Options
from rknn_legalize.flow.job import Job, target_for
from rknn_legalize.flow.run import legalize
from rknn_legalize.toolkit.runner import Toolkit
from rknn_legalize.verify.runtime import Runtime
from sketches.draws import DRAWS
from sketches.sketch import feeds_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--platforms", default="rv1103b,rv1106,rk3588")
    parser.add_argument("--draw", choices=DRAWS, default="graphs")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--optimize", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the models that disagree")
    args = parser.parse_args()
    options = Options(optimize=args.optimize)
    with Toolkit(args.toolkit_python, timeout=30) as toolkit, Runtime() as runtime:
        for platform in args.platforms.split(","):
            target, tally = target_for(platform, options), Counter[str]()
            for seed in range(args.start, args.start + args.count):
                model, path = DRAWS[args.draw](seed), toolkit.scratch / "model.onnx"
                try:
                    result = legalize(Job.load(model, options, runtime), target)
                except LegalizeError as error:
                    tally["not verified"] += 1
                    print(platform, seed, error, flush=True)
                    continue
                result.save(path)
                build = toolkit.build(
                    path, platform, [feeds_for(model)], target.precision == "int8"
                )
                cpu = {layer.op for layer in build.log.cpu_layers}
                lacking = sorted(cpu - target.cpu_layers)
                runs, fits = build.outcome == "built" and not lacking, result.report.fits
                label = "agree" if runs == fits else "false pass" if fits else "false alarm"
                tally.update([label, *["run"] * runs, *["all on the NPU"] * (runs and not cpu)])
                if runs != fits:
                    detail = [each.message for each in result.report.errors] + build.log.errors[:1]
                    print(platform, seed, label, build.outcome, *lacking, *detail, flush=True)
                    if args.keep:
                        result.save(args.keep / f"{args.draw}{seed}.{platform}.onnx")
            print(f"{platform}: {args.count} {args.draw}, {dict(tally)}", flush=True)


if __name__ == "__main__":
    main()
