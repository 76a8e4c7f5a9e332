"""The C library of a program: its arguments, its buffers, and the steps of a run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from rknn_legalize.csource import text
from rknn_legalize.csource.generator import NoKernel
from rknn_legalize.csource.parts import as_function
from rknn_legalize.deploy.program import Program, Size, inputs_of, outputs_of
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pixels import Pixels
from rknn_legalize.formats.tidy import HALVES
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Tensor
from rknn_legalize.passes.blocks.maps import map_shape
from rknn_legalize.targets import boards


@dataclass(frozen=True)
class Argument:
    name: str
    port: str  # of the original
    element: str
    counts: list[int]  # at each size
    description: str


@dataclass(frozen=True)
class FreeAxis:
    """An argument that chooses the size."""

    name: str
    lengths: list[int]


@dataclass
class Buffer:
    name: str
    element: str
    count: int
    element_bytes: int
    description: str


@dataclass(frozen=True)
class HostPart:
    role: str
    function: str
    code: str
    memory_bytes: int


@dataclass(frozen=True)
class ChipPort:
    name: str
    shape: tuple[int, ...]
    is_pixels: bool

    @property
    def as_map(self) -> tuple[int, ...]:
        return map_shape(self.shape)


@dataclass
class Statements:
    """Of a run at one size, as C."""

    condition: str
    ports: list[ChipPort] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    chip_inputs: list[str] = field(default_factory=list)
    chip_outputs: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)


def c_type(dtype: np.dtype) -> np.dtype:
    """C99 has no float16, so such a model takes and gives float."""
    return FLOAT if dtype == np.float16 else dtype


def without_float16(part: Source) -> Source:
    part = part.copy()
    graph = part.model.graph
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (a for node in graph.node if node.op_type == "Cast" for a in node.attribute):
        if attribute.name == "to" and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT
    return part


def _element(name: str, tensor: Tensor) -> str:
    if not tensor.static or c_type(tensor.dtype) not in text.TYPES:
        raise NoKernel(f'"{name}" has no fixed shape, or a type that C lacks: end with --outputs')
    return text.TYPES[c_type(tensor.dtype)]


def _described(name: str, shapes: list[tuple[int, ...]], pixels: Pixels | None) -> str:
    if pixels:
        shapes = [np.moveaxis(np.broadcast_to(0, each), pixels.axis, 3).shape for each in shapes]
    sizes = " or ".join(dict.fromkeys("x".join(map(str, each or (1,))) for each in shapes))
    return f"{name}: {sizes}, {pixels.order} pixels" if pixels else f"{name}: {sizes}"


class Library:
    def __init__(self, name: str, program: Program, evaluate: Evaluate) -> None:
        self.name, self.program, self._evaluate = name, program, evaluate
        first, states = program.sizes[0], program.states
        given = [each for each in first.inputs if each not in states]
        made = [each for each in first.outputs if each not in states.values()]
        self.inputs = [self._argument(f"in{i}", port, "inputs") for i, port in enumerate(given)]
        self.outputs = [self._argument(f"out{i}", port, "outputs") for i, port in enumerate(made)]
        self.free_axes = list(self._free_axes())
        self.buffers: dict[str, Buffer] = {}
        self.host_parts: list[HostPart] = []
        self.states = [self._buffer(name, first.inputs[name]) for name in states]
        self.sizes = [self._steps(index, size) for index, size in enumerate(program.sizes)]

    def _argument(self, name: str, port: str, side: str) -> Argument:
        tensors = [getattr(size, side)[port] for size in self.program.sizes]
        pixels = self.program.pixels.get(port) if side == "inputs" else None
        element = "uint8_t" if pixels else _element(port, tensors[0])
        description = _described(port, [tensor.shape for tensor in tensors], pixels)
        return Argument(name, port, element, [tensor.size for tensor in tensors], description)

    def _free_axes(self) -> Iterator[FreeAxis]:
        for each in self.inputs:
            shapes = [size.inputs[each.port].shape for size in self.program.sizes]
            for axis, lengths in enumerate(zip(*shapes, strict=True)):
                if len(set(lengths)) > 1:
                    yield FreeAxis(f"{each.name}_axis{axis}", list(lengths))

    @property
    def parameters(self) -> str:
        sizes = [f"int {axis.name}" for axis in self.free_axes]
        inputs = [f"const {each.element} *{each.name}" for each in self.inputs]
        outputs = [f"{each.element} *{each.name}" for each in self.outputs]
        return ", ".join([f"struct {self.name} *model", *sizes, *inputs, *outputs])

    @property
    def turned_count(self) -> int:
        """Floats, for maps whose channels have to move to the end or back."""
        ports, inputs = self.sizes[0].ports, len(self.sizes[0].chip_inputs)
        counts = [math.prod(p.shape) if len(p.shape) == 4 and not p.is_pixels else 0 for p in ports]
        return max(sum(counts[:inputs]), *counts[inputs:], 1)

    @property
    def buffer_bytes(self) -> int:
        return sum(each.count * each.element_bytes for each in self.buffers.values())

    def _buffer(self, port: str, tensor: Tensor) -> str:
        width = c_type(tensor.dtype).itemsize
        fresh = Buffer(f"tensor{len(self.buffers)}", _element(port, tensor), 1, width, port)
        buffer = self.buffers.setdefault(port, fresh)
        buffer.count = max(buffer.count, tensor.size)
        return f"model->{buffer.name}"

    def _normalizing(self, argument: Argument, tensor: Tensor, array: str, axis: int) -> list[str]:
        """From pixels to floats, whose channels are on `axis`."""
        pixels = self.program.pixels[argument.port]
        channels = tensor.shape[pixels.axis]
        plane = tensor.size // tensor.shape[0] // channels
        place = f"(i / {plane * channels} * {channels} + c) * {plane} + i / {channels} % {plane}"
        place = place if axis == 1 else "i"
        mean, std = (", ".join(map(text.literal, each)) for each in (pixels.mean, pixels.std))
        return [
            f"for (size_t i = 0; i < {tensor.size}; i++) {{",
            f"  static const float mean[] = {{{mean}}}, deviation[] = {{{std}}};",
            f"  const size_t c = i % {channels};",
            f"  {array}[{place}] = ({argument.name}[i] - mean[c]) / deviation[c];",
            "}",
        ]

    def _call(self, role: str, index: int, part: Source, places: dict[str, str]) -> str:
        function = f"{self.name}_{role}{index or ''}"
        generated = as_function(without_float16(part), function, self._evaluate)
        self.host_parts.append(HostPart(role, function, generated.code, generated.memory_bytes))
        arguments = ", ".join(places[name] for name in (*inputs_of(part), *outputs_of(part)))
        failure = f"{self.name.upper()}_HOST_FAILED"
        return f"if ({function}(&model->work.{function}, {arguments})) return {failure};"

    def _steps(self, index: int, size: Size) -> Statements:
        pixels = self.program.pixels
        steps = Statements(" && ".join(f"{a.name} == {a.lengths[index]}" for a in self.free_axes))
        given = {each.port: each.name for each in self.inputs}
        places = {each.port: each.name for each in self.outputs} | given
        parts = [part for part in (size.head, size.main, *size.tails) if part]
        tensors = {name: t for part in parts for name, t in outputs_of(part).items()}
        for name, tensor in (tensors | {n: size.inputs[n] for n in self.program.states}).items():
            places[name] = places.get(name) or self._buffer(name, tensor)
        read_by_host = {n for part in parts if part is not size.main for n in inputs_of(part)}
        for each in self.inputs:
            if each.port in pixels and (each.port in read_by_host or each.port in size.outputs):
                tensor, axis = size.inputs[each.port], pixels[each.port].axis
                places[each.port] = self._buffer(each.port, tensor)
                steps.before += self._normalizing(each, tensor, places[each.port], axis)
        steps.before += [self._call("head", index, size.head, places)] if size.head else []
        for name, tensor in inputs_of(size.main).items():
            axis = pixels[name].axis if name in pixels else 1
            shape = (
                np.moveaxis(np.broadcast_to(0, tensor.shape), axis, 1).shape
                if axis > 1
                else tensor.shape
            )
            is_bytes = name in pixels and boards.takes_bytes(self.program.recipe.target.family)
            array = given[name] if name in pixels else places[name]
            if name in pixels and not is_bytes:
                argument = next(each for each in self.inputs if each.port == name)
                array = self._buffer(f"{name}, in planes", tensor)
                steps.before += self._normalizing(argument, tensor, array, axis=1)
            steps.ports.append(ChipPort(name, shape, is_bytes))
            steps.chip_inputs.append(array)
        for name, tensor in outputs_of(size.main).items():
            steps.ports.append(ChipPort(name, tensor.shape, False))
            steps.chip_outputs.append(places[name])
        for name, tensor in (inputs_of(size.main) | outputs_of(size.main)).items():
            if c_type(tensor.dtype) != FLOAT:
                raise NoKernel(f'the chip would exchange "{name}" as {tensor.dtype}, not as floats')
        steps.after += [self._call("tail", index, tail, places) for tail in size.tails]
        copies = [(each.name, each.port) for each in self.outputs if places[each.port] != each.name]
        copies += [(places[name], source) for name, source in self.program.states.items()]
        for array, port in copies:
            count = size.outputs[port].size
            steps.after.append(f"memmove({array}, {places[port]}, {count} * sizeof *{array});")
        return steps
