"""How long does --confirm take to repair one fault in a network, against one build of it?

    python -m benchmarks.repair --toolkit-python PATH networks/*.onnx

A fault is planted at a random layer, and the limits that would predict it are ignored. Both times
are from start to finish with an empty cache: the whole command, and the toolkit on its result.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Toolkit
from sketches.judges.harness import built
from sketches.sketch import Sketch

POOL = 13


def overflow(s, x, shape):
    return s.MaxPool(x, kernel_shape=[POOL] * 2, strides=[POOL] * 2)


def refusal(s, x, shape):
    return s.Unsqueeze(s.Gather(s.conv(x, shape[1], 8), 3, axis=1), [1])


def crash(s, x, shape):
    volume = s.Reshape(s.conv(x, shape[1], 16), [1, 4, 4, *shape[2:]])
    return s.Reshape(s.conv(volume, 4, 2, (4, 1, 1), 2), [1, 2, *shape[2:]])


FAULTS = {
    overflow: "pool.kernel,pool.stride",
    refusal: "optimizer.gather",
    crash: "optimizer.volume",
}


def planted(path: Path, fault) -> onnx.ModelProto:
    """The network, with one map gated by the mean of the faulty layer's result."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, s = model.graph, Sketch(scope="planted/")
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    maps = [
        index
        for index, node in enumerate(graph.node)
        if node.op_type == "Conv" and min(shapes.get(node.output[0], [])[2:], default=0) >= POOL
    ]
    at = random.Random(f"{path.stem} {fault.__name__}").choice(maps)
    x = graph.node[at].output[0]
    graph.node[at].output[0] = plain = f"{x}/plain"
    means = s.GlobalAveragePool(fault(s, plain, shapes[x]))
    gate = s.Sigmoid(s.Slice(means, [0], [1], [1]))
    s.graph.node.append(onnx.helper.make_node("Mul", [plain, gate], [x]))
    for node in s.graph.node[::-1]:
        graph.node.insert(at + 1, node)
    graph.initializer.extend(s.graph.initializer)
    return model


def measure(model: onnx.ModelProto, ignored: str, args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        onnx.save(model, given)
        toolkit = Toolkit(args.toolkit_python)
        command = [sys.executable, "-m", "rknn_legalize", given, result, "--ignore", ignored]
        command += ["--platform", args.platform, "--confirm", "--toolkit-python", toolkit.python]
        began = time.monotonic()
        done = subprocess.run(
            [*command, "--report", "-"],
            env=os.environ | {"RKNN_LEGALIZE_CACHE": folder},
            capture_output=True,
        )
        repairing, report = time.monotonic() - began, json.loads(done.stdout)
        if done.returncode or len(report["repairs"]) != 1:
            return f"status {done.returncode} after {len(report['repairs'])} repairs"
        began = time.monotonic()
        with toolkit:
            built(toolkit, result, Target.of(args.platform))
        once = time.monotonic() - began
    return (
        f"{repairing:.1f} s and {report['builds']} builds, "
        f"{repairing / once:.1f} times one of {once:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", type=Path)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--platform", default="rk3588")
    args = parser.parse_args()
    for path in args.networks:
        for fault, ignored in FAULTS.items():
            outcome = measure(planted(path, fault), ignored, args)
            print(f"{path.stem}, {fault.__name__}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
