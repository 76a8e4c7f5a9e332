"""How fast is the tool itself, and how much memory does it take?

python -m benchmarks.speed MODEL.onnx ...    against `onnxslim --model-check`, in turns
python -m benchmarks.speed --scaling         5,000 against 50,000 nodes, a tenth illegal
python -m benchmarks.speed --megabytes 500   peak memory of all processes together
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from sketches.sketch import Sketch

TURNS = 3


def resident_bytes(pid: int) -> int:
    """Of a process and its children, with shared pages counted once."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    own = sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    return own + sum(resident_bytes(int(child)) for child in children)


def seconds(command: list[str | Path]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def peak_megabytes(command: list[str | Path]) -> float:
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, resident_bytes(process.pid))
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e6


def legalizing(model: Path, folder: Path) -> list[str | Path]:
    return ["rknn-legalize", model, folder / "out.onnx", "--platform", "rv1103b"]


def against_onnxslim(models: list[Path], folder: Path) -> None:
    ratios = []
    for model in models:
        commands = (
            legalizing(model, folder),
            ["onnxslim", model, folder / "slim.onnx", "--model-check"],
        )
        turns = [[seconds(command) for command in commands] for _ in range(TURNS)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        ratios.append(ours / theirs)
        print(
            f"{model.stem}: {ours:.2f} s against {theirs:.2f} s, "
            f"{peak_megabytes(commands[0]):.0f} MB"
        )
    print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def chain(count: int, path: Path) -> Path:
    s = Sketch()
    x = s.input(1, 8, 8, 8)
    for index in range(count // 2):
        kernel = 9 if index % 5 == 0 else 3
        x = s.Tanh(s.conv(x, 8, 8, (1, kernel), 8, pads=[0, kernel // 2] * 2))
    onnx.save(s.model(x, typed=False), path)
    return path


def heavy(megabytes: int, path: Path) -> Path:
    s, layers = Sketch(), round(megabytes / 16.8)
    x = s.input(1, 2048, 2, 2)
    for index in range(layers):
        weight = s.random.standard_normal((2048, 2048, 1, 1), np.float32) / 45
        x = s.Tanh(s.Mul(s.Conv(x, weight, pads=[0, 0, 0, 0 if index else 16]), 0.9))
    if megabytes > 2000:  # past protobuf's limit
        with (data := path.with_suffix(".data")).open("wb") as file:
            for tensor in (each for each in s.graph.initializer if each.dims):
                onnx.external_data_helper.set_external_data(
                    tensor, data.name, file.tell(), len(tensor.raw_data)
                )
                file.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    path.write_bytes(s.model(x, typed=False).SerializeToString())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--megabytes", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.models:
            against_onnxslim(args.models, folder)
        if args.scaling:
            small, large = (
                seconds(legalizing(chain(n, folder / "in.onnx"), folder)) for n in (5000, 50_000)
            )
            print(f"5,000 nodes: {small:.1f} s; 50,000: {large:.1f} s; {large / small:.1f} times")
        if args.megabytes:
            peak = peak_megabytes(legalizing(heavy(args.megabytes, folder / "in.onnx"), folder))
            print(f"{args.megabytes} MB model: {peak:.0f} MB, {peak / args.megabytes:.1f} times")


if __name__ == "__main__":
    main()
