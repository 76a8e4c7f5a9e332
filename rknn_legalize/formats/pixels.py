"""Which inputs are pixels, and the mean and deviation that turn pixels into them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from onnx import helper

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pictures import channel_axis, channel_order
from rknn_legalize.formats.protos import assign
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options

ON_A_LEVEL = 1e-3  # by which float32 may miss a whole pixel value
OVERSHOOT = 32  # levels past 0 or 255, which a cubic resize in floats can give


class Given(IntEnum):
    """The form in which an input's samples came. A later one says more surely that it is pixels."""

    ARRAYS = 0
    LISTED = 1  # arrays in a dataset.txt, to which the toolkit applies its mean and deviation
    BYTES = 2
    PICTURES = 3


@dataclass(frozen=True)
class Pixels:
    """An input that is (pixel - mean) / std."""

    axis: int  # of its channels
    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: str
    floats_are_pixels: bool = False  # whether float samples of it have yet to be normalized

    @classmethod
    def of(cls, tensor: Tensor, options: Options, floats_are_pixels: bool = False) -> Pixels:
        axis = channel_axis(tensor.shape)
        assert axis
        channels, columns = tensor.shape[axis], []
        for flag, given, neutral in (("--mean", options.mean, 0), ("--std", options.std, 1)):
            values = np.ravel(neutral if given is None else given).astype(float)
            if len(values) not in (1, channels):
                raise UsageError(
                    f'{flag} has {len(values)} values, and "{tensor.name}" has {channels} channels'
                )
            columns.append(tuple(np.broadcast_to(values, channels).tolist()))
        order = channel_order(channels, options.bgr)
        return cls(axis, columns[0], columns[1], order, floats_are_pixels)

    def _by_channel(self, values: tuple[float, ...]) -> np.ndarray:
        return np.array(values, "f").reshape(-1, *[1] * (3 - self.axis))

    def normalized(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels - self._by_channel(self.mean)) / self._by_channel(self.std)

    def restored(self, values: np.ndarray) -> np.ndarray:
        return values * self._by_channel(self.std) + self._by_channel(self.mean)

    def as_bytes(self, values: np.ndarray) -> np.ndarray:
        return np.rint(self.restored(values)).clip(0, 255).astype(np.uint8)


def _in_range(values: np.ndarray) -> bool:
    return bool(values.min() >= -OVERSHOOT and values.max() <= 255 + OVERSHOOT)


def _is_mask(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _unclear(names: Sequence[str]) -> UsageError:
    listed = " and ".join(f'"{name}"' for name in names)
    return UsageError(
        f"it is unclear which of {listed} --mean and --std belong to: give --data with pixels as "
        "pictures or uint8 arrays, and the other inputs as float arrays"
    )


def _among_floats(tensor: Tensor, values: np.ndarray, options: Options) -> Pixels | None:
    """Float arrays are what the model takes, unless they can only be pixels."""
    pixels = Pixels.of(tensor, options)
    if _in_range(pixels.restored(values)):
        return pixels
    if not _in_range(values) or values.min() < 0:
        return None
    if (values % 1).any():
        raise UsageError(
            f'the samples of "{tensor.name}" are floats from {values.min():.3g} to '
            f"{values.max():.3g}, and it is unclear whether --mean and --std have yet to be "
            "applied: save pixels as uint8, or the arrays as the model takes them"
        )
    return Pixels.of(tensor, options, floats_are_pixels=True)


def pixel_inputs(
    inputs: Mapping[str, Tensor],
    options: Options,
    forms: Mapping[str, Given],
    stored: Sequence[Sample],
) -> dict[str, Pixels]:
    """By the options and by some samples as they are stored; there may be none."""
    shaped = {
        name: tensor
        for name, tensor in inputs.items()
        if channel_axis(tensor.shape) and tensor.dtype.kind == "f" and name not in options.states
    }
    values = {name: np.concatenate([each[name] for each in stored]) for name in shaped if stored}
    pictures = {name for name in shaped if forms.get(name) == Given.PICTURES}
    if masks := {name for name in values.keys() - pictures if _is_mask(values[name])}:
        shaped = {name: t for name, t in shaped.items() if name not in masks} or shaped
    scaled = options.mean is not None or options.std is not None
    counts = {np.size(given) for given in (options.mean, options.std) if given is not None} - {1}
    suiting = {n: t for n, t in shaped.items() if counts <= {t.shape[channel_axis(t.shape) or 1]}}
    sure = [name for name in shaped if forms.get(name, Given.ARRAYS) >= Given.BYTES]
    if sure and options.nms and not scaled:  # Ultralytics' models take 0 to 1
        options = replace(options, std=255)
    if sure:
        widths = {shaped[name].shape[channel_axis(shaped[name].shape) or 1] for name in sure}
        if scaled and len(widths) > 1:
            raise _unclear(sure)
        return {name: Pixels.of(shaped[name], options, forms[name] != Given.BYTES) for name in sure}
    if not scaled:
        return {}
    found = {}
    for name, tensor in (suiting or shaped).items():
        if not stored:
            found[name] = Pixels.of(tensor, options)
        elif forms[name] == Given.LISTED and values[name].min() >= 0:
            found[name] = Pixels.of(tensor, options, floats_are_pixels=True)
        elif forms[name] == Given.ARRAYS and (read := _among_floats(tensor, values[name], options)):
            found[name] = read
    if len(found) > 1:
        raise _unclear(list(found))
    if not found:
        reason = "no input's samples can come from pixels" if shaped else "no input is a picture"
        raise UsageError(f"--mean and --std are for pixels of 0 to 255, and {reason}")
    return found


def with_channels_first(source: Source, pixels: Mapping[str, Pixels]) -> Source:
    """The toolkit takes axis 1 for the channels, and the board feeds NHWC in any case."""
    source = source.copy()
    graph = source.model.graph
    for value in graph.input:
        if value.name in pixels and pixels[value.name].axis == 3:
            dims, turned = value.type.tensor_type.shape.dim, f"{value.name}/channels_last"
            assign(dims, [copy.deepcopy(dims[axis]) for axis in (0, 3, 1, 2)])
            for node in graph.node:
                node.input[:] = [turned if name == value.name else name for name in node.input]
            turn = helper.make_node("Transpose", [value.name], [turned], turned, perm=[0, 2, 3, 1])
            graph.node.insert(0, turn)
    return source


def as_pixels(sample: Sample, pixels: Mapping[str, Pixels]) -> Sample:
    """As the toolkit takes it: NCHW, and before the mean and the deviation."""
    restored = {}
    for name, each in pixels.items():
        values = np.moveaxis(each.restored(sample[name]), each.axis, 1)
        restored[name] = np.where(
            np.abs(values - np.rint(values)) < ON_A_LEVEL, np.rint(values), values
        )
    return sample | restored


def toolkit_scaling(source: Source, pixels: Mapping[str, Pixels]) -> dict[str, list[list[float]]]:
    """The settings that build the mean and the deviation into the file."""
    means, deviations = [], []
    for value in source.model.graph.input:
        shape = Tensor.of_type(value.type).shape
        channels, given = shape[1] if shape[1:] else 1, pixels.get(value.name)
        means.append(list(given.mean) if given else [0.0] * channels)
        deviations.append(list(given.std) if given else [1.0] * channels)
    return {"mean_values": means, "std_values": deviations} if pixels else {}
