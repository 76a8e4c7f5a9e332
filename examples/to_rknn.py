"""Converts a legalized model to .rknn. Run it with the Python that has rknn-toolkit2.

    "$(scripts/install-toolkit.sh)" examples/to_rknn.py out.onnx out.rknn --platform rv1103b

int8 needs calibration data. --dataset names a text file with one sample per line: an image, or an
.npy file for each input. Without it the model is calibrated on noise, which suits only a trial.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from rknn.api import RKNN


def noise_dataset(model: str, folder: Path, scale: float) -> str:
    files = []
    for index, value in enumerate(onnx.load(model, load_external_data=False).graph.input):
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        files.append(str(folder / f"{index}.npy"))
        np.save(files[-1], np.random.default_rng(index).uniform(0, scale, shape).astype("f"))
    (folder / "dataset.txt").write_text(" ".join(files) + "\n")
    return str(folder / "dataset.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--platform", required=True)
    parser.add_argument("--dataset")
    parser.add_argument("--pixels", action="store_true", help="the input is RGB / 255, as YOLO's")
    parser.add_argument("--fp16", action="store_true", help="do not quantize")
    args = parser.parse_args()
    scaling = {"mean_values": [[0] * 3], "std_values": [[255] * 3]} if args.pixels else {}
    rknn = RKNN()
    with tempfile.TemporaryDirectory() as folder:
        dataset = args.dataset or noise_dataset(args.model, Path(folder), 255 if args.pixels else 1)
        if (
            rknn.config(target_platform=args.platform, **scaling)
            or rknn.load_onnx(args.model)
            or rknn.build(do_quantization=not args.fp16, dataset=dataset)
            or rknn.export_rknn(args.output)
        ):
            sys.exit("the toolkit failed")
    print(f"wrote {args.output}" + ("" if args.dataset or args.fp16 else ", calibrated on noise"))


if __name__ == "__main__":
    main()
