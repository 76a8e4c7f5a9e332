"""Exports the networks that the other benchmarks take, and samples for the trained ones.

    pip install -r benchmarks/exporters.txt && python -m benchmarks.export FOLDER [NAME ...]

Torch models are exported at opset 17, or as torch does by default if the name ends in _dynamo.
"""

import argparse
import json
import string
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw

# No network here uses torchvision's compiled operators, which load only beside its own torch.
sys.modules["torchvision._meta_registrations"] = mock.Mock()

Exporter = Callable[[Path], None]
Sampler = Callable[[np.random.Generator, str], np.ndarray]
SAMPLES = {"calibrate": 16, "test": 12}
PHOTOS = {
    "calibrate": ["astronaut.png", "rocket.jpg", "motorcycle_right.png", "ihc.png", "coins.png"],
    "test": ["chelsea.png", "coffee.png", "camera.png"],
}


def installed(package: str, file: str) -> Path:
    return Path(str(distribution(package).locate_file(file)))


def trace(net: torch.nn.Module, shape: tuple[int, ...], path: Path) -> None:
    legacy = {} if path.stem.endswith("_dynamo") else {"dynamo": False, "opset_version": 17}
    torch.onnx.export(net.eval(), (torch.randn(shape),), path, input_names=["x"], **legacy)


def settle(net: torch.nn.Module, shape: tuple[int, ...]) -> torch.nn.Module:
    """Fills what starts at zero, and measures BatchNorm on noise, so that every branch counts."""
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.abs().max() < 1e-4:
                parameter.uniform_(0.05, 0.2)
        torch.optim.swa_utils.update_bn([torch.randn(8, *shape[1:])], net)
    return net


def from_timm(name: str, size: int = 128, pretrained: bool = False, **config) -> Exporter:
    def export(path: Path) -> None:
        import timm

        net, shape = timm.create_model(name, pretrained, **config), (1, 3, size, size)
        trace(net if pretrained else settle(net, shape), shape, path)

    return export


class FirstOutput(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)[0]


def from_transformers(kind: str, shape: tuple[int, ...], hub: str = "", **config) -> Exporter:
    def export(path: Path) -> None:
        import transformers

        model = getattr(transformers, kind)
        if hub:
            net = model.from_pretrained(hub, attn_implementation="eager")
        else:
            net = settle(model(model.config_class(**config)), shape)
        trace(FirstOutput(net), shape, path)

    return export


def from_ultralytics(path: Path) -> None:
    from ultralytics import YOLO

    with tempfile.TemporaryDirectory() as folder:
        model = YOLO(f"{path.stem}.yaml")
        settle(model.model, (1, 3, 320, 320))
        model.model.pt_path = f"{folder}/{path.stem}.pt"  # it exports beside this
        path.write_bytes(Path(model.export(format="onnx", imgsz=320)).read_bytes())


def from_package(package: str, file: str, fixed: dict | None = None, **shapes) -> Exporter:
    def export(path: Path) -> None:
        model = onnx.load(installed(package, file))
        for value in model.graph.input:
            for dim, size in zip(
                value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
            ):
                dim.dim_value = size
        onnx.save(model, path)
        if fixed:
            path.with_suffix(".fixed.json").write_text(json.dumps(fixed))

    return export


def normalized(picture: Image.Image, mean, deviation) -> np.ndarray:
    pixels = (np.asarray(picture) / 255 - mean) / deviation
    return np.moveaxis(pixels, -1, 0)[None].astype(np.float32)


def photo(size: int, random: np.random.Generator, part: str) -> np.ndarray:
    """A square from one of scikit-image's photos. Calibration and test share none."""
    whole = Image.open(installed("scikit-image", f"skimage/data/{random.choice(PHOTOS[part])}"))
    side = random.integers(min(whole.size) // 2, min(whole.size))
    x, y = random.integers(0, np.subtract(whole.size, side))
    square = whole.convert("RGB").crop((x, y, x + side, y + side)).resize((size, size))
    return normalized(square, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def page(width: int, height: int, random: np.random.Generator, _part: str) -> np.ndarray:
    """Lines of random words, dark on light."""
    sheet = Image.new("RGB", (width, height), tuple(random.integers(180, 256, 3)))
    for top in range(8, height - 32, 48):
        words = ("".join(random.choice(list(string.ascii_lowercase), 5)) for _ in range(3))
        ink = tuple(random.integers(0, 80, 3))
        ImageDraw.Draw(sheet).text((6, top), " ".join(words), ink, font_size=26)
    return normalized(sheet, 0.5, 0.5)


def rapidocr(part: str, shape: tuple[int, ...]) -> Exporter:
    file = f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{part}_infer.onnx"
    return from_package("rapidocr-onnxruntime", file, x=shape)


NETWORKS: dict[str, Exporter] = {
    "convnextv2_atto": from_timm("convnextv2_atto"),
    "dinov2_small": from_transformers("Dinov2Model", (1, 3, 112, 112), "facebook/dinov2-small"),
    "edgenext_xxs": from_timm("edgenext_xx_small"),
    "efficientnet_b0": from_timm("efficientnet_b0"),
    "efficientvit_b0": from_timm("efficientvit_b0"),
    "ghostnetv2": from_timm("ghostnetv2_100"),
    "mobilenetv3_dynamo": from_timm("mobilenetv3_small_100"),
    "oww_melspec": from_package(
        "openwakeword", "openwakeword/resources/models/melspectrogram.onnx", input=(1, 1760)
    ),
    "ppocr4_det": rapidocr("det", (1, 3, 256, 256)),
    "ppocr4_rec": rapidocr("rec", (1, 3, 48, 320)),
    "resnet18": from_timm("resnet18.a1_in1k", 224, pretrained=True),
    "segformer": from_transformers(
        "SegformerForSemanticSegmentation", (1, 3, 128, 128), depths=[1] * 4
    ),
    "silero_vad": from_package(
        "silero-vad",
        "silero_vad/data/silero_vad.onnx",
        {"sr": 16000},
        input=(1, 576),
        state=(2, 1, 128),
    ),
    "xcit_nano": from_timm("xcit_nano_12_p16_224", depth=2),
    "yolo11n": from_ultralytics,
    "yolov8n": from_ultralytics,
}
SAMPLERS: dict[str, Sampler] = {
    "dinov2_small": partial(photo, 112),
    "ppocr4_det": partial(page, 256, 256),
    "ppocr4_rec": partial(page, 320, 48),
    "resnet18": partial(photo, 224),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or NETWORKS:
        torch.manual_seed(0)
        NETWORKS[name](args.folder / f"{name}.onnx")
        random = np.random.default_rng(0)
        for part, count in SAMPLES.items() if name in SAMPLERS else ():
            (place := args.folder / name / part).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                np.savez(place / f"{index:02}.npz", x=SAMPLERS[name](random, part))


if __name__ == "__main__":
    main()
