"""A whole model as a static C function, which allocates nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import Length, NoKernel, bound, lengths_in
from rknn_legalize.csource.function import Function, View, member
from rknn_legalize.csource.lowering import kernel_for, lowered
from rknn_legalize.csource.rows import packed
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Tensor
from rknn_legalize.ir.operators import RESHAPES

_SIZES = {name: dtype.itemsize for dtype, name in text.TYPES.items()}


@dataclass(frozen=True)
class Generated:
    """`static int NAME(struct NAME_work *, inputs, outputs)`. It gives -1 for a bad index.

    Otherwise it gives the number of rows, if that depends on the data, and else 0.
    """

    code: str
    memory_bytes: int  # its constants and its working memory


def rows_of(outputs: Iterable[Tensor]) -> Length | None:
    """The one length among them that depends on the data."""
    lengths = [lengths_in(tensor.shape) for tensor in outputs]
    if len({each.traced for own in lengths for each in own}) > 1 or any(own[1:] for own in lengths):
        raise NoKernel("the outputs have several lengths that depend on the data, and C gives one")
    return next((own[0] for own in lengths if own), None)


def bounded_outputs(source: Source, evaluate: Evaluate) -> dict[str, Tensor]:
    """Each with the most rows that it can have."""
    bound(graph := import_graph(source, evaluate).graph, evaluate)
    return dict(zip(graph.output_names, graph.outputs, strict=True))


def generate(source: Source, name: str, evaluate: Evaluate) -> Generated:
    graph = lowered(import_graph(source, evaluate).graph, evaluate)
    lengths, rows = bound(graph, evaluate), rows_of(graph.outputs)
    for tensor in (*graph.inputs, *graph.outputs):
        if not tensor.static or tensor.dtype not in text.TYPES:
            raise NoKernel(f'"{tensor.name}" has no fixed shape, or a type that C99 lacks')
    f = _body(graph, name)
    parameters = [f"struct {name}_work *work"]
    parameters += [f"const {text.TYPES[t.dtype]} *in{i}" for i, t in enumerate(graph.inputs)]
    parameters += [f"{text.TYPES[t.dtype]} *out{i}" for i, t in enumerate(graph.outputs)]
    pools = {pool: max(size, 1) for pool, size in f.pools.items()} or {"float": 1}
    members = " ".join(f"{pool} {member(pool)}[{size}];" for pool, size in pools.items())
    unused = ["(void)work;", *(f"(void)in{i};" for i in range(len(graph.inputs)))]
    unused += [f"int {each} = 0;" for each in lengths]
    lines = [
        *f.tables,
        f"struct {name}_work {{ {members} }};",
        f"static int {name}({', '.join(parameters)}) {{",
        f"  {' '.join(unused)}",
        *f.lines,
        f"  return {rows or 0};",
        "}",
    ]
    constants = sum(tensor.array.nbytes for tensor in f.views if tensor.data is not None)
    working = sum(size * _SIZES[pool] for pool, size in pools.items())
    return Generated("\n".join(lines) + "\n", constants + working)


def _body(graph: Graph, name: str) -> Function:
    f, nodes = Function(name), graph.nodes()
    f.views |= {t: View.dense(f"in{number}", t.shape) for number, t in enumerate(graph.inputs)}
    for number, tensor in enumerate(graph.outputs):
        if not lengths_in((*tensor.shape, *tensor.behind(*RESHAPES).shape)):
            f.destinations.setdefault(tensor.behind(*RESHAPES), f"out{number}")
    last_reader = {tensor: node for node in (*nodes, graph.sink) for tensor in node.inputs}
    for node in nodes:
        if not (kernel := kernel_for(node)):
            raise NoKernel(f'there is no C for {node.op} "{node.origin}"')
        f.line(f"/* {text.comment(f'{node.op} {node.origin}')} */")
        kernel(f, node)
        for tensor in (*node.inputs, *node.outputs):
            if last_reader.get(tensor, node) is node:
                f.release(tensor)
    for number, tensor in enumerate(graph.outputs):
        destination = View.dense(f"out{number}", tensor.shape)
        if lengths_in(tensor.shape):
            packed(f, f[tensor], destination.array)
        elif f[tensor] != destination:
            f.copy(f[tensor], destination)
    return f
