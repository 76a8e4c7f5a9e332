"""A whole model as a static C function, which allocates nothing."""

from dataclasses import dataclass

from rknn_legalize.csource import text
from rknn_legalize.csource.function import Function, View, member
from rknn_legalize.csource.kernels import kernel_for
from rknn_legalize.csource.lowering import lowered
from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph
from rknn_legalize.ir.operators import RESHAPES

_SIZES = {name: dtype.itemsize for dtype, name in text.TYPES.items()}


class NoKernel(UsageError):
    """The model has an operator that is not written as C here."""


@dataclass(frozen=True)
class Generated:
    """`static int NAME(struct NAME_work *, inputs, outputs)`. It gives 0, or -1 for a bad index."""

    code: str
    memory_bytes: int  # its constants and its working memory


def generate(source: Source, name: str, evaluate: Evaluate) -> Generated:
    graph = lowered(import_graph(source, evaluate).graph, evaluate)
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
    lines = [
        *f.tables,
        f"struct {name}_work {{ {members} }};",
        f"static int {name}({', '.join(parameters)}) {{",
        f"  {' '.join(unused)}",
        *f.lines,
        "  return 0;",
        "}",
    ]
    constants = sum(tensor.array.nbytes for tensor in f.views if tensor.data is not None)
    working = sum(size * _SIZES[pool] for pool, size in pools.items())
    return Generated("\n".join(lines) + "\n", constants + working)


def _body(graph: Graph, name: str) -> Function:
    f, nodes = Function(name), graph.nodes()
    f.views |= {t: View.dense(f"in{number}", t.shape) for number, t in enumerate(graph.inputs)}
    for number, tensor in enumerate(graph.outputs):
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
        if f[tensor] != destination:
            f.copy(f[tensor], destination)
    return f
