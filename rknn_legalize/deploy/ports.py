"""What a program on the board needs to know of the inputs and the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from rknn_legalize.emulator.transcript import NativePort
from rknn_legalize.formats.pixels import Pixels
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.precision.levels import scale_and_zero_point
from rknn_legalize.records import Port
from rknn_legalize.targets import Target, boards
from rknn_legalize.targets.chips import PICTURE_CHANNELS
from rknn_legalize.toolkit.log import Log
from rknn_legalize.toolkit.runner import Build

ON_GRID = 0.01  # of a step, by which float32 may miss a level


def _laid_out(
    port: Port, target: Target, pixels: Pixels | None, log: Log, is_zero_copy: bool
) -> None:
    """As the calls in docs/board.md meet a map."""
    if pixels and pixels.axis == 3:
        batch, height, width, channels = port.shape
    else:
        batch, channels, height, width = port.shape
    *_, block = log.native_shapes.get(port.name, [None])
    is_narrow = channels in PICTURE_CHANNELS or block == channels <= max(PICTURE_CHANNELS)
    if port.role == "input" and (pixels or is_narrow or not is_zero_copy):
        port.shape, port.layout = [batch, height, width, channels], "NHWC"
        port.row_alignment = boards.row_alignment(target.family, port.dtype)
    elif not is_zero_copy or port.name in log.planar_ends:
        port.layout = "NCHW"
    else:
        port.layout = "NC1HWC2"
    if block:  # the log's own count of blocks includes room to work in
        blocks = ceil_div(channels, block)
        if (port.role, port.layout) == ("output", "NC1HWC2"):  # a layer may write empty blocks
            values = log.stored_bytes[port.name] // np.dtype(port.dtype).itemsize
            blocks = max(blocks, values // (batch * boards.stored_plane(height, width) * block))
        port.native_shape = [batch, blocks, height, width, block]


def _as_the_runtime_says(port: Port, native: NativePort, is_kept: bool) -> None:
    """The scales of a build that is not kept are of no use."""
    port.dtype = native.dtype
    if native.layout != "UNDEFINED" and len(port.shape) == 4:
        port.layout = native.layout
    if native.layout == "NC1HWC2" and port.native_shape:
        port.native_shape[1], port.native_shape[4] = native.shape[1], native.shape[4]
    if is_kept:
        port.scale, port.zero_point = native.scale, native.zero_point


def _stored_levels(port: Port, tensor: Tensor) -> tuple[float, int] | None:
    """Those of a quantized file, which the toolkit keeps. It stores uint8 as int8."""
    nodes: Sequence[Node | None]
    if port.role == "output":
        nodes = [tensor.behind(*MOVES).made_by("DequantizeLinear")]
    else:
        nodes = tensor.ahead(*MOVES).readers
    found = set()
    for node in nodes:
        if not node or not node.kind.endswith("uantizeLinear") or node.inputs[1].scalar is None:
            return None
        zero, integers = node.input(2), node.y if port.role == "input" else node.x
        offset = 128 if integers.dtype == np.uint8 else 0
        found.add((node.inputs[1].scalar, int(zero.scalar or 0 if zero else 0) - offset))
    return found.pop() if len(found) == 1 else None


def _levels(port: Port, tensor: Tensor, build: Build) -> tuple[float, int] | None:
    """None if the simulator's answers contradict them: the toolkit replaces some scales."""
    if port.name in build.ranges:
        scale, zero = map(float, scale_and_zero_point(*build.ranges[port.name]))
    elif stored := _stored_levels(port, tensor):
        scale, zero = stored
    else:
        return None
    for outputs in build.simulated if port.role == "output" else ():
        levels = outputs[port.name].astype(float) / scale + zero
        if np.abs(levels - np.rint(levels).clip(-128, 127)).max(initial=0) > ON_GRID:
            return None
    return scale, int(zero)


def ports_of(
    graph: Graph,
    target: Target,
    build: Build | None,
    pixels: Mapping[str, Pixels],
    is_kept: bool,
    is_zero_copy: bool,
) -> list[Port]:
    """Pixels and scales are told only of a build that is kept."""

    def port(role: str, index: int, name: str, tensor: Tensor) -> Port:
        own = pixels.get(name) if role == "input" and is_kept else None
        real = tensor.dtype is not None and tensor.dtype.kind == "f"
        usual = {"int8": "int8", "fp16": "float16"}[target.precision] if real else str(tensor.dtype)
        dtype = build.log.end_types.get(name, usual) if build else usual
        found = Port(role, index, name, list(tensor.shape), "as in ONNX", dtype)
        if tensor.rank == 4:
            is_native = boards.is_zero_copy(target.family) or (is_zero_copy and role == "input")
            _laid_out(found, target, own, build.log if build else Log(), is_native)
        if own:
            found.pixels, found.channel_order = boards.takes_bytes(target.family), own.order
        if build and is_kept and dtype == "int8" and (levels := _levels(found, tensor, build)):
            found.scale, found.zero_point = levels
        return found

    outputs = zip(graph.output_names, graph.outputs, strict=True)
    ports = [port("input", index, each.name, each) for index, each in enumerate(graph.inputs)]
    ports += [port("output", index, *each) for index, each in enumerate(outputs)]
    if build and build.transcript and not build.transcript.errors:
        for each, native in zip(ports, build.transcript.ports, strict=True):
            _as_the_runtime_says(each, native, is_kept)
    return ports
