"""Reads a picture into the shape of an input."""

from pathlib import Path

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options
from rknn_legalize.targets.chips import PICTURE_CHANNELS

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
LETTERBOX_GREY = 114  # as Ultralytics pads
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """1 for NCHW and 3 for NHWC. None if the shape is not a picture's."""
    if len(shape) != 4:
        return None
    return next((axis for axis in (1, 3) if shape[axis] in PICTURE_CHANNELS), None)


def channel_order(channels: int, bgr: bool) -> str:
    if channels == 1:
        return "grey"
    return ("BGRA" if bgr else "RGBA")[:channels]


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, between pixel centres and with no smoothing, as the toolkit's OpenCV resizes."""
    for axis, wanted in enumerate((height, width)):
        size = pixels.shape[axis]
        centres = ((np.arange(wanted) + 0.5) * size / wanted - 0.5).clip(0, size - 1)
        before = centres.astype(int)
        after = np.minimum(before + 1, size - 1)
        share = (centres - before).astype("f").reshape(-1, *[1] * (2 - axis))
        pixels = pixels.take(before, axis) * (1 - share) + pixels.take(after, axis) * share
    return np.floor(pixels + 0.5).astype(np.uint8)


def letterboxed(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Centred on grey. An odd pixel of margin goes below or to the right."""
    factor = min(height / pixels.shape[0], width / pixels.shape[1])
    rows, columns = (max(round(size * factor), 1) for size in pixels.shape[:2])
    margins = [(spare // 2, spare - spare // 2) for spare in (height - rows, width - columns, 0)]
    return np.pad(resized(pixels, rows, columns), margins, constant_values=LETTERBOX_GREY)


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
            pixels = np.atleast_3d(np.asarray(picture.convert("RGBA").convert(_MODES[channels])))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the picture {path}: {error}") from None
    fit = letterboxed if options.letterbox else resized
    pixels = fit(pixels, height, width)
    if options.bgr and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    return np.moveaxis(pixels[None].repeat(batch, axis=0), 3, axis)
