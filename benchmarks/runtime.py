"""Runs each form of CPU layer in the runtime library, and counts the instructions that it takes.

    python -m benchmarks.runtime --toolkit-python PATH --sdk DIR

Its figures are those of targets/runtimes.py and, for the host's C, of partition/sharing.py.
"""

import argparse
import os
import re
import subprocess
from pathlib import Path

import onnx

from rknn_legalize import legalize
from rknn_legalize.csource.parts import as_c
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.formats.files import read
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Toolkit
from sketches.judges.harness import shared_runtime
from sketches.probes import cpu_layers
from sketches.sketch import sketch
from sketches.tasks import noise_for

VALUES = 32 * 16 * 16
# Each with the values or the multiplications that it is counted by.
HOST_PARTS = {
    "arithmetic: Add": (lambda s, x: s.Add(x, s.noise(32, 1, 1)), VALUES),
    "arithmetic: ReduceMax": (lambda s, x: s.ReduceMax(x, [1]), VALUES),
    "product: MatMul": (lambda s, x: s.MatMul(x, s.noise(16, 16)), 16 * VALUES),
    "function: Sigmoid": (lambda s, x: s.Sigmoid(x), VALUES),
    "function: Softmax": (lambda s, x: s.Softmax(x, axis=1), VALUES),
}
REPEATING = """#include <stdlib.h>
#include "%s"
static float given[%d], made[%d];
int main(int count, char **words) {
  for (unsigned i = 0; i < sizeof given / sizeof *given; i++) given[i] = (float)(i %% 97) / 48 - 1;
  %s
  for (int run = 0; run < atoi(words[count - 1]); run++) if (%s) return 2;
  return 0;
}
"""


def instructions(command: list, folder: Path) -> int:
    """Of one run of a program that takes the number of runs: those of two, less those of one."""
    plugin = folder / "count.so"
    if not plugin.exists():
        source = Path(__file__).with_name("count_instructions.c")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", plugin], check=True)
    counts = []
    for runs in ("1", "2"):
        line = [command[0], "-plugin", plugin, *command[1:], runs]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True)
        counts.append(int(re.search(r"instructions (\d+)", done.stderr)[1]))
    return counts[1] - counts[0]


def layers(toolkit: Toolkit) -> None:
    for name, probe in (cpu_layers.RUNNING | cpu_layers.REFUSED).items():
        target = Target.of(probe.families[0], toolkit=toolkit.version)
        build = cpu_layers.build_of(probe, toolkit, target)
        if not build.runs_on(target):
            print(f"{name:<30} {(build.log.errors or build.objections(target))[0]}")
            continue
        error = cpu_layers.error_in_steps(probe, build, toolkit, target, toolkit.scratch)
        count = instructions([*toolkit.emulator_for(target).probe, "model.rknn"], toolkit.scratch)
        values = next(layer.values for layer in build.log.layers if layer.op == probe.layer)
        print(f"{name:<30} runs, within {error:.2f} steps, at {count / values:.0f} a value")


def host(toolkit: Toolkit, sdk: str) -> None:
    folder, target = toolkit.scratch, Target.of("rv1106")
    emulator, main = toolkit.emulator_for(target), folder / "main.c"
    for name, (draw, count) in HOST_PARTS.items():
        part = read(sketch(lambda s, draw=draw: draw(s, s.input(1, 32, 16, 16))))
        (folder / "part.c").write_text(as_c([part], "part", shared_runtime().evaluate))
        call = "part((void *)given, (void *)made)"
        main.write_text(REPEATING % ("part.c", VALUES, VALUES, "", call))
        print(f"{name:<30} {instructions(emulator.linked([main], 'part'), folder) / count:.0f}")
    onnx.save(model := sketch(lambda s: s.features(1, 32, 16, 16)), folder / "net.onnx")
    options = {"data": noise_for(model), "toolkit_python": toolkit.python, "sdk": sdk}
    legalize(folder / "net.onnx", target.platform, deploy=folder / "board", **options)
    opening = 'struct net *net; if (net_open(&net, "board/net.rknn")) return 2;'
    call = "net_run(net, given, made)"
    main.write_text(REPEATING % ("board/net.c", VALUES, VALUES, opening, call))
    print(
        f"{'packing':<30} {instructions(emulator.linked([main], 'net'), folder) / VALUES / 2:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toolkit-python")
    parser.add_argument(
        "--sdk", default=os.environ.get("RKNN_SDK"), required=not os.getenv("RKNN_SDK")
    )
    args = parser.parse_args()
    with Toolkit(args.toolkit_python, sdk=Sdk.at(args.sdk)) as toolkit:
        layers(toolkit)
        host(toolkit, args.sdk)


if __name__ == "__main__":
    main()
