"""The original at one position, where all that it works out from that is a constant."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from rknn_legalize.decoders.decoder import Follower, resized
from rknn_legalize.decoders.finding import Wiring, free_axes
from rknn_legalize.formats import interface
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.surgery import between
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.options import Options
from rknn_legalize.verify.reference import reference_of
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Slot

Shapes = dict[str, tuple[int, ...]]
Place = tuple[int, int]  # the number of a node, and that of one of its inputs


def _with_ones(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim)


def _symbols(value: onnx.ValueInfoProto) -> set[str]:
    return {dim.dim_param for dim in value.type.tensor_type.shape.dim[1:]} - {""}


def _roles(wiring: Wiring, options: Options) -> tuple[Shapes, dict[str, Follower]]:
    """The shapes of what a step gives one of, and the inputs that follow the position."""
    taken = {*options.fixed_inputs, *(cache.input for cache in wiring.caches)}
    inputs = {name: value for name, value in wiring.inputs.items() if name not in taken}
    types = {name: Tensor.of_type(value.type).dtype for name, value in inputs.items()}
    whole = [name for name in inputs if types[name].kind in "iub"]
    token = max(filter(wiring.table_size, whole), key=wiring.table_size, default=None)
    real = [name for name in inputs if name not in whole]
    signal = token or next(iter(real), None)
    of_others = {symbol for name in real if name != signal for symbol in _symbols(inputs[name])}
    single, followers = Shapes(), dict[str, Follower]()
    for name, value in inputs.items():
        shape, free = _with_ones(value), free_axes(value)
        may_be_mask = len(shape) > 1 and len(shape) - 1 in free and name not in options.input_shapes
        if name in whole and name != token and wiring.is_position(name, token):
            followers[name] = Follower(types[name], shape)
        elif name == signal or (name in whole and wiring.table_size(name)):
            single[name] = shape
        elif may_be_mask and name in real:
            followers[name] = Follower(types[name], shape, len(shape) - 1, fill=0)
        elif may_be_mask and _symbols(value).isdisjoint(of_others):
            followers[name] = Follower(types[name], shape, len(shape) - 1)
    return single, followers


def _by_origin(graph: Graph) -> dict[tuple[str, str, int], Node]:
    """Keys that hold at any position, although a cache of no row or one needs fewer moves."""
    seen, found = Counter[tuple[str, str]](), {}
    for node in graph.nodes():
        found[node.origin, node.kind, seen[node.origin, node.kind]] = node
        seen[node.origin, node.kind] += 1
    return found


@dataclass(frozen=True)
class Tracer:
    wiring: Wiring
    options: Options
    runtime: Runtime
    single: Shapes
    followers: Mapping[str, Follower]

    @classmethod
    def of(cls, wiring: Wiring, options: Options, runtime: Runtime) -> "Tracer":
        return cls(wiring, options, runtime, *_roles(wiring, options))

    def sized(self, position: int, notes: list[str]) -> Source:
        source, given = self.wiring.source.copy(), dict(self.options.input_shapes)
        followed = {name: each.at(position) for name, each in self.followers.items()}
        shapes = self.single | given | {name: array.shape for name, array in followed.items()}
        for cache in self.wiring.caches:
            shape = given.get(cache.input) or _with_ones(self.wiring.inputs[cache.input])
            shapes[cache.input] = resized(shape, cache.axis, max(position, 1))
        interface.fix_shapes(source, shapes, notes)
        inputs = {value.name: value.type.tensor_type for value in source.model.graph.input}
        for cache in self.wiring.caches:  # no option can ask for an empty one
            inputs[cache.input].shape.dim[cache.axis].dim_value = position
        interface.fix_values(source, {**self.options.fixed_inputs, **followed})
        return source

    def graph_at(self, position: int, notes: list[str] | None = None) -> Graph:
        source = self.sized(position, [] if notes is None else notes)
        return import_graph(source, self.runtime.evaluate).graph

    @property
    def original(self) -> Source:
        """With its symbolic sizes, and the inputs that an option fixes as constants."""
        source, fixed = self.wiring.source.copy(), self.options.fixed_inputs
        values = self.sized(1, []).weights
        source.weights |= {name: values[name] for name in fixed}
        for name in fixed:
            source.model.graph.input.remove(self.wiring.inputs[name])
        return reference_of(source, {}, [])

    def constants(self, last: Graph, places: Sequence[Place], count: int) -> list[list[np.ndarray]]:
        """At each position. onnxruntime is far quicker than tracing, but needs their names."""
        nodes = last.nodes()
        names = [nodes[node].inputs[operand].name for node, operand in places]
        if not all(names):
            keys = list(_by_origin(last))
            traced = (_by_origin(self.graph_at(position)) for position in range(count))
            return [[each[keys[n]].inputs[at].array for n, at in places] for each in traced]
        made = [name for name in dict.fromkeys(names) if name not in self.followers]
        part = between(self.original, {}, dict.fromkeys(made, onnx.TypeProto()))
        for value in part.model.graph.output:
            value.ClearField("type")
        read = {value.name for value in part.model.graph.input}
        feeds = {t.name: np.zeros(t.shape, t.dtype) for t in last.inputs if t.name in read}
        rows = []
        with Slot(self.runtime, [part]) as slot:
            for position in range(count):
                step = feeds | {name: each.at(position) for name, each in self.followers.items()}
                for cache in (each for each in self.wiring.caches if each.input in read):
                    step[cache.input] = cache.rows(feeds[cache.input], 0, position)
                found = slot.run(step).fetch(names)
                rows.append([found[name] for name in names])
        return rows
