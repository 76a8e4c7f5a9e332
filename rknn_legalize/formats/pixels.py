"""Pictures as inputs: their layout, and the mean and deviation that turn pixels into them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options
from rknn_legalize.targets.chips import PICTURE_CHANNELS

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
LETTERBOX_GREY = 114  # as Ultralytics pads
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """1 for NCHW and 3 for NHWC. None if the shape is not a picture's."""
    return next(
        (axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in PICTURE_CHANNELS), None
    )


def scaling(tensor: Tensor, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation, shaped to go with the tensor."""
    axis = channel_axis(tensor.shape)
    assert axis
    channels, columns = tensor.shape[axis], []
    for flag, given, neutral in (("--mean", options.mean, 0), ("--std", options.std, 1)):
        values = np.ravel(neutral if given is None else given).astype("f")
        if len(values) not in (1, channels):
            raise UsageError(
                f'{flag} has {len(values)} values, and "{tensor.name}" has {channels} channels'
            )
        columns.append(np.broadcast_to(values, channels).reshape(-1, *[1] * (3 - axis)))
    return columns[0], columns[1]


def takes_pixels(tensor: Tensor) -> bool:
    return bool(channel_axis(tensor.shape)) and tensor.dtype.kind == "f"


def normalized(pixels: np.ndarray, tensor: Tensor, options: Options) -> np.ndarray:
    if not takes_pixels(tensor):
        return pixels.astype(tensor.dtype)
    mean, deviation = scaling(tensor, options)
    return np.asarray((pixels - mean) / deviation, tensor.dtype)


def read_picture(path: Path, tensor: Tensor, options: Options) -> np.ndarray:
    """Its pixels, from 0 to 255, in the tensor's shape."""
    from PIL import Image, ImageOps  # only a run with pictures should wait for this

    if not (axis := channel_axis(tensor.shape)):
        raise UsageError(
            f'{path} is a picture, but the input "{tensor.name}" is {list(tensor.shape)}'
        )
    batch, height, width, channels = np.moveaxis(np.broadcast_to(0, tensor.shape), axis, 3).shape
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened) or opened
            if picture.mode.startswith("I"):  # 16 bits, which convert would clip
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = picture.convert("RGBA").convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the picture {path}: {error}") from None
    if options.letterbox:
        picture = ImageOps.pad(
            picture, (width, height), Image.Resampling.BILINEAR, (LETTERBOX_GREY,) * channels
        )
    else:
        picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture).reshape(1, height, width, channels)
    if options.bgr and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    return np.moveaxis(pixels.repeat(batch, axis=0), 3, axis)


@dataclass
class Scaler:
    """A model as the toolkit must get it, for a file with the mean and the deviation built in."""

    source: Source
    settings: list[tuple[list[float], list[float]]] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # NCHW, of those with pixels
    notes: list[str] = field(default_factory=list)
    _scalings: dict[str, tuple[np.ndarray, np.ndarray, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, options: Options | None) -> Scaler:
        if not options or (options.mean is None and options.std is None):
            return cls(source)
        scaler = cls(source.copy())
        for value in scaler.source.model.graph.input:
            tensor = Tensor.of_type(value.type)
            tensor.name = value.name
            if takes_pixels(tensor):
                scaler._add(value, tensor, options)
            else:
                channels = tensor.shape[1] if tensor.rank > 1 else 1
                scaler.settings.append(([0.0] * channels, [1.0] * channels))
        if not scaler.shapes:
            raise UsageError(
                "--mean and --std cannot be built in: the part for the chip takes no picture"
            )
        return scaler

    def _add(self, value: ValueInfoProto, tensor: Tensor, options: Options) -> None:
        (mean, deviation), axis = scaling(tensor, options), channel_axis(tensor.shape) or 1
        self.settings.append((mean.ravel().tolist(), deviation.ravel().tolist()))
        self._scalings[value.name] = mean, deviation, axis
        self.shapes[value.name] = shape = np.moveaxis(
            np.broadcast_to(0, tensor.shape), axis, 1
        ).shape
        if axis == 1:
            return
        # The toolkit takes axis 1 for the channels, and the board feeds NHWC in any case.
        graph, turned = self.source.model.graph, f"{value.name}/channels_last"
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
        for node in graph.node:
            node.input[:] = [turned if name == value.name else name for name in node.input]
        graph.node.insert(
            0, helper.make_node("Transpose", [value.name], [turned], turned, perm=[0, 2, 3, 1])
        )
        self.notes.append(
            f'For the .rknn file, "{value.name}" was declared NCHW; the board still feeds NHWC.'
        )

    def pixels(self, sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The sample as it was before the mean and the deviation."""
        undone = {
            name: np.moveaxis(sample[name] * deviation + mean, axis, 1)
            for name, (mean, deviation, axis) in self._scalings.items()
        }
        return sample | undone
