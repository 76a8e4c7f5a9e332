"""The C library of a program: its arguments, its buffers, and the steps of a run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import Length, NoKernel
from rknn_legalize.csource.generator import bounded_outputs, rows_of
from rknn_legalize.csource.parts import as_function
from rknn_legalize.deploy.detecting import Decoding, decodings_of
from rknn_legalize.deploy.program import Program, Size, inputs_of, outputs_of
from rknn_legalize.deploy.residents import Residents, residents_of
from rknn_legalize.deploy.weights import WeightFile, with_weights_as_inputs
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.pixels import Pixels
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.surgery import between
from rknn_legalize.formats.tidy import HALVES
from rknn_legalize.formats.ultralytics import ROWS
from rknn_legalize.ir.facts import table_size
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
    shape: tuple[int, ...]  # at the largest size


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
    source: Source
    weights: Sample  # its inputs that lie in the file of weights


@dataclass(frozen=True)
class ChipPort:
    name: str
    shape: tuple[int, ...]
    is_pixels: bool

    @property
    def as_map(self) -> tuple[int, ...]:
        return map_shape(self.shape)


@dataclass(frozen=True)
class Level:
    decoding: Decoding
    sources: list[tuple[int, int, int, bool]]  # as the C struct has them
    call: str

    @property
    def cells(self) -> int:
        return self.decoding.cells

    @property
    def gates(self) -> list[int]:
        return self.decoding.gates


@dataclass
class Statements:
    """Of a run at one size, as C."""

    condition: str
    ports: list[ChipPort] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    chip_inputs: list[str] = field(default_factory=list)
    chip_outputs: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    holding: list[str] = field(default_factory=list)  # of a decoder's call for a clip
    raw: list[str] = field(default_factory=list)  # of the call for what the end has read
    caches: list[int] = field(default_factory=list)  # among the chip's inputs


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


def _results_of(size: Size, evaluate: Evaluate) -> dict[str, Tensor]:
    return {**size.outputs, **(bounded_outputs(size.end, evaluate) if size.end else {})}


def _spelled(length: int) -> str:
    return f"(up to {int(length)} rows)" if isinstance(length, Length) else str(length)


def _described(name: str, shapes: list[tuple[int, ...]], pixels: Pixels | None) -> str:
    if pixels:
        shapes = [np.moveaxis(np.broadcast_to(0, each), pixels.axis, 3).shape for each in shapes]
    sizes = " or ".join(dict.fromkeys("x".join(map(_spelled, each or (1,))) for each in shapes))
    return f"{name}: {sizes}, {pixels.order} pixels" if pixels else f"{name}: {sizes}"


class Library:
    def __init__(self, name: str, program: Program, evaluate: Evaluate) -> None:
        self.name, self.program, self.evaluate = name, program, evaluate
        first, feedback = program.sizes[0], program.feedback
        self.decoder = feedback.decoder
        inside = {*feedback.states, *program.held, *(self.decoder.made if self.decoder else ())}
        given = [each for each in first.inputs if each not in inside]
        made = [e for e in first.final_outputs or first.outputs if e not in feedback.pairs.values()]
        self._results = [_results_of(size, evaluate) for size in program.sizes]
        self.rows = rows_of(self._results[0].values())
        self.inputs = [self._argument(f"in{i}", port, "inputs") for i, port in enumerate(given)]
        self.held = [self._argument(f"held{i}", p, "inputs") for i, p in enumerate(program.held)]
        self.outputs = [self._argument(f"out{i}", port, "outputs") for i, port in enumerate(made)]
        raw = [port for port in inputs_of(first.end) if port in first.outputs] if first.end else []
        raw = [port for port in raw if port not in made]
        self.raw = [self._argument(f"raw{i}", port, "outputs") for i, port in enumerate(raw)]
        self.levels: list[Level] = []
        self.free_axes, self.ids = list(self._free_axes()), self._ids()
        self.buffers: dict[str, Buffer] = {}
        self.host_parts: list[HostPart] = []
        self.weights, self.row_tables = WeightFile(), dict[tuple[int, ...], str]()
        self.states = [self._buffer(name, first.inputs[name]) for name in feedback.states]
        self.sizes = [self._statements(index, size) for index, size in enumerate(program.sizes)]

    def _argument(self, name: str, port: str, side: str) -> Argument:
        sizes = self._results if side == "outputs" else [each.inputs for each in self.program.sizes]
        tensors = [each[port] for each in sizes]
        pixels = self.program.pixels.get(port) if side == "inputs" else None
        element = "uint8_t" if pixels else _element(port, tensors[0])
        description = _described(port, [tensor.shape for tensor in tensors], pixels)
        counts = [tensor.size for tensor in tensors]
        return Argument(name, port, element, counts, description, tensors[0].shape)

    def _free_axes(self) -> Iterator[FreeAxis]:
        for each in self.inputs:
            shapes = [size.inputs[each.port].shape for size in self.program.sizes]
            for axis, lengths in enumerate(zip(*shapes, strict=True)):
                if len(set(lengths)) > 1:
                    yield FreeAxis(f"{each.name}_axis{axis}", list(lengths))

    @property
    def judged(self) -> list[Argument]:
        """What the self-test compares: nothing that a near tie could reorder."""
        fixed = self.program.sizes[0].outputs
        return [*self.raw, *(each for each in self.outputs if each.port in fixed)]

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

    def _call(self, role: str, label: str, part: Source, places: Mapping[str, str]) -> str:
        function, part, weights = f"{self.name}_{role}{label}", without_float16(part), Sample()
        if boards.maps_files(self.program.recipe.target.family):
            part, weights = with_weights_as_inputs(part)
        generated = as_function(part, function, self.evaluate)
        memory = generated.memory_bytes
        self.host_parts.append(HostPart(role, function, generated.code, memory, part, weights))
        places = {**places, **{n: self.weights.pointer_to(array) for n, array in weights.items()}}
        arguments = ", ".join(places[name] for name in (*inputs_of(part), *outputs_of(part)))
        call = f"{function}(&model->work.{function}, {arguments})"
        return f"if ({f'(rows = {call})' if role == 'end' else call} < 0) return HOST_FAILED;"

    def _level(self, number: int, decoding: Decoding, size: Size) -> Level:
        outputs, names = list(outputs_of(size.main)), inputs_of(decoding.source)
        arrays = [*(f"values + {start}" for start in decoding.starts[:-1]), "&cell"]
        places = dict(zip(names, arrays, strict=True)) | dict.fromkeys(
            outputs_of(decoding.source), "column"
        )
        sources = [
            (outputs.index(port.tensor.name), place, port.stride, place == port.places[0])
            for port in decoding.ports
            for place in port.places.tolist()
        ]
        return Level(decoding, sources, self._call("level", str(number), decoding.source, places))

    def _tails(self, size: Size) -> list[Source]:
        """With --nms, only what makes other outputs than the boxes, which are decoded by anchor."""
        if not (detector := self.program.detector):
            return list(size.tails)
        wanted = (
            {v.name: v.type for v in tail.model.graph.output if v.name != detector.output}
            for tail in size.tails
        )
        return [between(tail, {}, own) for tail, own in zip(size.tails, wanted, strict=True) if own]

    def _ending(self, size: Size, label: str, steps: Statements, places: dict[str, str]) -> None:
        if detector := self.program.detector:
            decodings = enumerate(decodings_of(detector, size, self.evaluate))
            self.levels = [self._level(number, each, size) for number, each in decodings]
            steps.after.append(f"CHECK(rows = detect(model, {places[ROWS]}));")
            steps.raw.append(f"CHECK(decode_all(model, {self.raw[0].name}));")
        elif size.end:
            steps.after.append(self._call("end", label, size.end, places))
            for each in self.raw:
                count = f"{size.outputs[each.port].size} * sizeof *{each.name}"
                steps.raw.append(f"memcpy({each.name}, {places[each.port]}, {count});")

    def _ids(self) -> list[str]:
        """The inputs that pick rows. ONNX counts negative ones from the end, which nobody means."""
        head = self.program.sizes[0].head
        inputs = import_graph(head, self.evaluate).graph.inputs if head else []
        return [x.name for x in inputs if x.dtype.kind == "i" and table_size(x)]

    def _id_checks(self, size: Size, arguments: Sequence[Argument]) -> Iterator[str]:
        for each in (each for each in arguments if each.port in self.ids):
            loop = f"for (size_t i = 0; i < {size.inputs[each.port].size}; i++)"
            yield f"{loop} if ({each.name}[i] < 0) return HOST_FAILED;"

    def _holding(self, size: Size, residents: Residents, places: dict[str, str]) -> list[str]:
        """Each port in turn, through one buffer. What a step reads of the arguments is copied."""
        given, ports = {each.port: each.name for each in self.held}, inputs_of(size.main)
        lines = list(self._id_checks(size, self.held))
        for number, (port, part) in enumerate(residents.held.items()):
            array = self._buffer("what is held", ports[port]) if part else given[port]
            lines += (
                [self._call("head", f"_held{number}", part, given | {port: array})] if part else []
            )
            index = list(ports).index(port)
            lines.append(f"write_port(&model->chip.links[{index}], &ports[0][{index}], {array});")
        read = {n for part in (residents.head, *size.tails) if part for n in inputs_of(part)}
        for port in sorted(given.keys() & (read | ports.keys() - residents.held.keys())):
            places[port] = self._buffer(port, size.inputs[port])
            lines.append(f"memcpy({places[port]}, {given[port]}, sizeof {places[port]});")
        return lines

    def _caching(self, size: Size, residents: Residents, places: dict[str, str]) -> Iterator[str]:
        for name, port in residents.caches.items():
            key = tuple(port.places.tolist())
            table = self.row_tables.setdefault(key, f"row_places{len(self.row_tables)}")
            index, offset = (
                list(inputs_of(size.main)).index(name),
                f"(size_t)position * {port.stride}",
            )
            row = places[port.cache.output]
            arguments = f"{index}, {table}, {len(key)}, {offset}, {row}"
            yield f"write_cache(&model->chip, {arguments});"
        yield "model->position++;"

    def _chip_ports(self, size: Size, steps: Statements, places: dict[str, str]) -> None:
        pixels, family = self.program.pixels, self.program.recipe.target.family
        for name, tensor in inputs_of(size.main).items():
            shape, array = tensor.shape, places.get(name, "NULL")
            if name in pixels:
                shape = np.moveaxis(np.broadcast_to(0, shape), pixels[name].axis, 1).shape
                array = (argument := next(e for e in self.inputs if e.port == name)).name
                if not boards.takes_bytes(family):
                    array = self._buffer(f"{name}, in planes", tensor)
                    steps.before += self._normalizing(argument, tensor, array, axis=1)
            steps.ports.append(ChipPort(name, shape, name in pixels and boards.takes_bytes(family)))
            steps.chip_inputs.append(array)
        for name, tensor in outputs_of(size.main).items():
            steps.ports.append(ChipPort(name, tensor.shape, False))
            steps.chip_outputs.append(places.get(name, "NULL"))
        for name, tensor in (inputs_of(size.main) | outputs_of(size.main)).items():
            if c_type(tensor.dtype) != FLOAT:
                raise NoKernel(f'the chip would exchange "{name}" as {tensor.dtype}, not as floats')

    def _statements(self, index: int, size: Size) -> Statements:
        pixels, states, label = self.program.pixels, self.program.feedback.states, f"{index or ''}"
        steps = Statements(" && ".join(f"{a.name} == {a.lengths[index]}" for a in self.free_axes))
        residents = residents_of(self.program, size, self.evaluate)
        places = {each.port: each.name for each in (*self.outputs, *self.inputs)}
        tails = self._tails(size)
        on_host = [part for part in (residents.head, *tails) if part]
        tensors = {
            name: t for part in (*on_host, size.main) for name, t in outputs_of(part).items()
        }
        if self.program.detector:
            tensors = {n: t for n, t in tensors.items() if any(n in inputs_of(e) for e in on_host)}
        for name, tensor in (tensors | {name: size.inputs[name] for name in states}).items():
            places[name] = places.get(name) or self._buffer(name, tensor)
        if self.decoder:
            element = text.TYPES[size.inputs[self.decoder.position].dtype]
            steps.before.append(f"const {element} position = ({element})model->position;")
            places[self.decoder.position] = "&position"
            steps.holding = self._holding(size, residents, places)
            steps.caches = [list(inputs_of(size.main)).index(name) for name in residents.caches]
        steps.before += self._id_checks(size, self.inputs)
        read_by_host = {name for part in (*on_host, size.end) if part for name in inputs_of(part)}
        for each in self.inputs:
            if each.port in pixels and (each.port in read_by_host or each.port in size.outputs):
                tensor, axis = size.inputs[each.port], pixels[each.port].axis
                places[each.port] = self._buffer(each.port, tensor)
                steps.before += self._normalizing(each, tensor, places[each.port], axis)
        steps.before += (
            [self._call("head", label, residents.head, places)] if residents.head else []
        )
        self._chip_ports(size, steps, places)
        steps.after += [self._call("tail", label, tail, places) for tail in tails]
        self._ending(size, label, steps, places)
        copies = [(each.name, each.port) for each in self.outputs if places[each.port] != each.name]
        copies += [(places[name], source) for name, source in states.items()]
        for array, port in copies:
            count = size.outputs[port].size
            steps.after.append(f"memmove({array}, {places[port]}, {count} * sizeof *{array});")
        steps.after += self._caching(size, residents, places) if self.decoder else ()
        return steps
