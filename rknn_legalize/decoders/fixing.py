"""The fixed form: the original at its last position, with a table for all that differs at others.

The rows in use come first, then zeros, and the new row last. A mask hides the zeros from Softmax.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rknn_legalize.decoders.decoder import Cache, Decoder, resized
from rknn_legalize.decoders.finding import Wiring
from rknn_legalize.decoders.tracing import Place, Tracer
from rknn_legalize.errors import ModelError, UsageError
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.options import Options
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure

EARLY = 2  # the position that the last is compared with; at fewer rows, axes of 1 would vanish
MASKED = -1e4  # float16 holds it, and an unused row's score is 0, as its key is
_SIZED = ("Reshape", "Expand", "Tile", "Slice", "Split", "Pad")  # by all inputs but the first


def _unlike(node: Node, why: str) -> ModelError:
    return ModelError(f'the cache cannot get a fixed length: at {node.op} "{node.origin}", {why}')


def _padded(values: np.ndarray, full: Sequence[int], length: int, fill: float) -> np.ndarray:
    """Along an axis that has the new row too, that one stays the last."""
    for axis, size in enumerate(full):
        if missing := size - values.shape[axis]:
            at = values.shape[axis] - (1 if size == length else 0)
            values = np.insert(values, [at] * missing, fill, axis)
    return values


def _without_copies(tensor: Tensor) -> Tensor:
    while (node := tensor.made_by("Cast", "Slice", "Concat")) and node.x.shape == tensor.shape:
        if node.x.dtype != tensor.dtype:
            break
        tensor = node.x
    return tensor


def _last_row(b: Builder, whole: Tensor, axis: int) -> Tensor:
    join = _without_copies(whole).made_by("Concat")
    if join and join.inputs[-1].shape == resized(whole.shape, axis, 1):
        return join.inputs[-1]
    return b.slice(whole, axis, whole.shape[axis] - 1, whole.shape[axis])


def _differences(last: Graph, early: Graph, length: int) -> Iterator[Place]:
    """The constants that are values, and not sizes, and that differ between the two."""
    for number, (node, twin) in enumerate(zip(last.nodes(), early.nodes(), strict=False)):
        if node.kind != twin.kind or not node.static:
            raise _unlike(node, "the graph itself depends on the cache's length")
        for index, (one, other) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            is_size = index > 0 and node.kind in _SIZED
            if is_size or one.data is None or one.data is other.data:
                continue
            growing = {a for a, b in zip(one.shape, other.shape, strict=True) if a != b}
            if not growing <= {length - 1, length}:
                raise _unlike(node, "a constant does not grow as the cache does")
            if growing or not np.array_equal(one.array, other.array, equal_nan=True):
                yield number, index


@dataclass
class _Fixer:
    copy: Copy
    position: Tensor
    length: int
    steps: dict[Tensor, list[np.ndarray]]  # what each constant that varies is, at each position
    early_shapes: dict[Tensor, tuple[int, ...]]
    lookups: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def looked_up(self, steps: Sequence[np.ndarray], fill: float) -> Tensor:
        b, full = self.copy.b, steps[-1].shape
        table = np.stack([_padded(each, full, self.length, fill).ravel() for each in steps])
        if (key := (table.dtype, table.shape, table.tobytes())) not in self.lookups:
            self.lookups[key] = b.Gather(table, self.position, axis=0)
        return b.reshape(self.lookups[key], *full)

    def rows_in_use(self, whole: Tensor, axis: int) -> Tensor:
        """As one map with the rows for columns, which is how the NPU multiplies keys."""
        b, order = self.copy.b, [*range(axis), *range(axis + 1, whole.rank), axis]
        turned = b.transpose(whole, *order)
        flags = np.tri(self.length, k=-1, dtype=whole.dtype)[:, None, None, None]
        used = b.Mul(b.reshape(turned, 1, -1, 1, self.length), self.looked_up(list(flags), 0))
        past = b.reshape(b.slice(used, 3, 0, self.length - 1), *turned.shape[:-1], -1)
        return b.transpose(past, *np.argsort(order).tolist())

    def operand(self, tensor: Tensor) -> Tensor:
        if not (steps := self.steps.get(tensor)):
            return self.copy[tensor]
        is_uniform = all((each == tensor.scalar).all() for each in steps)
        return self.copy[tensor] if is_uniform else self.looked_up(steps, 0)

    def masked(self, scores: Tensor, axis: int) -> Tensor:
        """A bias that is added anyway becomes the mask."""
        size, add = scores.shape[axis], _without_copies(scores).made_by("Add")
        shape = resized([1] * scores.rank, axis, size)
        steps = [np.zeros(resized(shape, axis, n + 1), scores.dtype) for n in range(size)]
        for bias, rest in (add.inputs, add.inputs[::-1]) if add else ():
            if bias in self.steps and bias.shape_at_rank(scores.rank)[axis] == size:
                is_needed = any(each.any() for each in self.steps[bias])
                scores, steps = rest, self.steps[bias] if is_needed else steps
        mask = self.looked_up([np.maximum(each, MASKED) for each in steps], MASKED)
        return self.copy.b.Add(self.copy[scores], mask)

    def changed(self, node: Node) -> list[Tensor]:
        if node.kind == "Softmax":
            axis = node.attrs["axis"] % node.x.rank
            if self.early_shapes[node.y][axis] < node.x.shape[axis] == self.length:
                return self.copy.same(node, self.masked(node.x, axis))
        sizes = node.inputs[1:] if node.kind in _SIZED else ()
        return self.copy.same(
            node, *(self.copy[x] if x in sizes else self.operand(x) for x in node.inputs)
        )


def _require_growth(caches: Sequence[Cache], last: Graph, length: int) -> None:
    shapes = {tensor.name: tensor.shape for tensor in last.inputs}
    outputs = dict(zip(last.output_names, last.outputs, strict=True))
    for cache in caches:
        wanted, got = resized(shapes[cache.input], cache.axis, length), outputs[cache.output].shape
        if got != wanted:
            raise UsageError(
                f'"{cache.output}" is {list(got)}, where one more row would make it '
                f"{list(wanted)}: a step must be one token, and --max-length within any window"
            )


def _fixer(tracer: Tracer, last: Graph, length: int) -> _Fixer:
    early, nodes = tracer.graph_at(EARLY), last.nodes()
    places = {nodes[n].inputs[i]: (n, i) for n, i in _differences(last, early, length)}
    rows = tracer.constants(last, list(places.values()), length) if places else []
    steps = dict(zip(places, map(list, zip(*rows, strict=True)), strict=True))
    shapes = {n.y: twin.y.shape for n, twin in zip(nodes, early.nodes(), strict=True)}
    position = Tensor(np.dtype("int64"), (1,))
    position.name = Names(t.name for n in nodes for t in (*n.inputs, *n.outputs)).fresh("position")
    return _Fixer(Copy(last, tracer.runtime.evaluate), position, length, steps, shapes)


def with_fixed_cache(
    wiring: Wiring, options: Options, runtime: Runtime, notes: list[str]
) -> tuple[Source, Decoder]:
    tracer, length = Tracer.of(wiring, options, runtime), options.max_length or 0
    tracer.graph_at(EARLY, notes)  # what fails here is not the length's fault
    try:
        last = tracer.graph_at(length - 1)
        _require_growth(wiring.caches, last, length)
        fixer = _fixer(tracer, last, length)
    except (IndexError, RuntimeFailure) as error:
        raise UsageError(f"the model does not reach --max-length {length}: {error}") from None
    copy, caches = fixer.copy, {cache.input: cache for cache in wiring.caches}
    for number, tensor in enumerate(last.inputs):
        if cache := caches.get(tensor.name):
            copy.b.origin = cache.input
            copy.inputs[number] = whole = Tensor(
                tensor.dtype, resized(tensor.shape, cache.axis, length)
            )
            whole.name, copy.values[tensor] = tensor.name, fixer.rows_in_use(whole, cache.axis)
    outputs = dict(zip(last.output_names, last.outputs, strict=True))
    copy.altered.update(outputs[cache.output] for cache in wiring.caches)
    copy.run(fixer.changed)
    constants = {name: tensor.array for name, tensor in outputs.items() if tensor.data is not None}
    results = {name: copy[tensor] for name, tensor in outputs.items() if name not in constants}
    results |= {c.output: _last_row(copy.b, results[c.output], c.axis) for c in wiring.caches}
    graph = copy.graph(results)
    unread = {tensor.name: tensor for tensor in graph.inputs if not tensor.readers}
    graph.inputs = [tensor for tensor in (*graph.inputs, fixer.position) if tensor.readers]
    inputs = {tensor.name: tensor.twin() for tensor in graph.inputs}
    ports = wiring.caches, tracer.followers, fixer.position.name, inputs, unread, constants
    return export(graph, wiring.source), Decoder(tracer.original, length, *ports)
