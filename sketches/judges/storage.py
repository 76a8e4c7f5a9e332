"""How the runtime of RV110x stores a port, as it was found by running it."""

import math
from pathlib import Path

import numpy as np

from rknn_legalize.targets.boards import stored_plane

SPARE = -1


def places(port, shape):
    """For each place in the memory of a NativePort, the element of this ONNX shape, or SPARE."""
    elements = np.arange(math.prod(shape)).reshape(shape)
    if port.layout == "NC1HWC2":
        (batch, channels, height, width), block = shape, port.shape[-1]
        stored = port.shape[1] * block
        spare = [(0, 0), (0, stored - channels), (0, stored_plane(height, width) - height * width)]
        planes = np.pad(elements.reshape(batch, channels, -1), spare, constant_values=SPARE)
        return planes.reshape(batch, -1, block, planes.shape[-1]).swapaxes(2, 3).ravel()
    if port.layout == "NHWC":
        spare = [(0, 0), (0, 0), (0, max(port.row_stride - shape[3], 0)), (0, 0)]
        return np.pad(elements.transpose(0, 2, 3, 1), spare, constant_values=SPARE).ravel()
    return elements.ravel()


def packed(port, values):
    """What is spare gets a value that would show if it were read."""
    flat = values.ravel()
    if port.scale:
        limits = np.iinfo(port.dtype)
        flat = (np.rint(flat / port.scale) + port.zero_point).clip(limits.min, limits.max)
    return np.append(flat, 99)[places(port, values.shape)].astype(port.dtype).tobytes()


def unpacked(port, shape, content):
    where = places(port, shape)
    stored, values = np.frombuffer(content, port.dtype, where.size), np.empty(math.prod(shape), "f")
    values[where[where != SPARE]] = stored[where != SPARE]
    if port.scale:
        values = (values - port.zero_point) * np.float32(port.scale)
    return values.reshape(shape)


def run_in_library(emulator, build, target, feeds, output_shapes, folder):
    """The inputs as they were rounded, and the outputs. Only CPU layers compute anything."""
    ports, rounded = build.transcript.ports, {}
    Path(folder, "model.rknn").write_bytes(build.file)
    for index, (name, values) in enumerate(feeds.items()):
        Path(folder, f"in{index}").write_bytes(content := packed(ports[index], values))
        rounded[name] = unpacked(ports[index], values.shape, content).astype(values.dtype)
    assert not emulator.run([*emulator.probe, "model.rknn"], target, folder).errors
    outputs = [
        unpacked(port, shape, Path(folder, f"out{index}").read_bytes())
        for index, (port, shape) in enumerate(zip(ports[len(feeds) :], output_shapes, strict=True))
    ]
    return rounded, outputs
