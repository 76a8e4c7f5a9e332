"""A transformer's residual stream, centred and turned (arXiv 2401.15024 and 2404.00456).

If every layer that writes the stream writes x C Q, with C the centring and Q orthogonal, each
LayerNormalization that reads it is an RMSNorm, and Q' and its gain go into the layers behind it.
"""

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of, slices_of

NORMS = ("LayerNormalization", "RMSNorm")


def _is_norm(node: Node) -> bool:
    if node.kind not in NORMS or not node.static or node.x.dtype != FLOAT or node.outputs[1:]:
        return False
    last = node.attrs.get("axis", -1) % node.x.rank == node.x.rank - 1
    return last and all(
        t.data is not None and t.shape == node.x.shape[-1:] for t in node.inputs[1:]
    )


def _carried(node: Node) -> list[Tensor]:
    """The inputs whose last axis becomes the result's unmixed, so that a matrix passes through."""
    width = node.y.shape[-1:] if node.outputs and node.static else None
    if node.kind == "Transpose" and permutation_of(node)[-1] != node.y.rank - 1:
        return []
    parts = node.inputs if node.kind in ("Add", "Concat") else node.inputs[:1]
    moves = node.kind in ("Add", "Concat", "Transpose", "Slice", "Gather", *RESHAPES)
    on_last = (
        node.kind in ("Gather", "Concat") and node.attrs["axis"] % node.x.rank == node.x.rank - 1
    )
    whole = node.kind != "Slice" or (
        (kept := slices_of(node)) and kept[-1] == range(node.x.shape[-1])
    )
    same = moves and not on_last and whole and all(part.shape[-1:] == width for part in parts)
    return list(parts) if same else []


def _stream(start: Tensor) -> tuple[set[Tensor], list[Node]] | None:
    """The tensors that sums and moves join to this one, and the norms that read them.

    None if anything else reads one, as in a transformer that normalizes after each sum.
    """
    members, norms, pending = {start}, list[Node](), [start]
    while pending:
        tensor = pending.pop()
        near = _carried(tensor.producer) if tensor.producer else []
        for reader in tensor.readers if tensor.data is None else ():
            if _is_norm(reader):
                norms += [reader]
            elif tensor in _carried(reader):
                near += reader.outputs
            elif tensor.producer and _carried(tensor.producer):
                return None
        pending += [each for each in near if each not in members]
        members.update(near)
    return (members, norms) if len({norm.kind for norm in norms}) == 1 else None


def _turn(width: int) -> np.ndarray:
    """Seeded, so that the same model gives the same bytes."""
    return np.linalg.qr(np.random.default_rng(width).standard_normal((width, width)))[0]


class _Streams:
    def __init__(self, graph: Graph, evaluate: Evaluate, turned: bool) -> None:
        self.copy, self.b = (copy := Copy(graph, evaluate)), copy.b
        self.matrices: dict[Node, tuple[np.ndarray, np.ndarray]] = {}  # by norm: C Q, and Q'
        self.done: dict[tuple[Tensor, int], Tensor] = {}
        self.behind: dict[Tensor, tuple[Tensor, np.ndarray, np.ndarray]] = {}  # = x A + d
        self.kept: list[np.ndarray] = []  # so that no id in `done` is used again
        seen: set[Tensor] = set()
        for norm in filter(_is_norm, graph.nodes()):
            if norm.x not in seen and (stream := _stream(norm.x)) and stream[1][1:]:
                seen |= stream[0]
                width = norm.x.shape[-1]
                turn = _turn(width) if turned else np.eye(width)
                mean = 0 if norm.kind == "RMSNorm" else 1 / width
                centring = np.eye(width) - mean
                self.matrices |= dict.fromkeys(stream[1], (centring @ turn, turn.T))

    def times(self, tensor: Tensor, matrix: np.ndarray) -> Tensor:
        """tensor @ matrix, with the matrix folded into whatever writes the tensor."""
        if (key := (tensor, id(matrix))) not in self.done:
            self.done[key] = self._folded(tensor, matrix)
        return self.done[key]

    def _folded(self, tensor: Tensor, matrix: np.ndarray) -> Tensor:
        b, copy, node = self.b, self.copy, tensor.producer
        if tensor.data is not None:
            return Tensor.constant((tensor.data @ matrix).astype("f"))
        if node and (parts := _carried(node)):
            return copy.same(node, *(self.times(part, matrix) for part in parts))[0]
        if node and node.kind == "Mul" and len(tensor.readers) == 1:
            x, scale = node.inputs if node.x.data is None else node.inputs[::-1]
            if (
                scale.data is not None
                and scale.size in (1, *scale.shape[-1:])
                and x.shape == tensor.shape
            ):
                self.kept.append(scaled := scale.data.reshape(-1, 1) * matrix)
                return self.times(x, scaled)
        if (
            node
            and node.kind in ("MatMul", "Gemm")
            and len(tensor.readers) == 1
            and _is_plain(node)
        ):
            weight, bias = _parameters(node)
            return self.linear(node.x, weight @ matrix, bias @ matrix)
        if node and (embedding := _embedding(tensor)):
            weight = np.tensordot(matrix.T, embedding.inputs[1].array, 1)
            shift = [each.array @ matrix for each in embedding.inputs[2:] if not each.absent]
            y = b.op("Conv", copy[embedding.x], weight, *shift, **embedding.attrs)
            return copy.same(node, b.reshape(y, *node.x.shape))[0]
        return b.MatMul(copy[tensor], matrix)

    def linear(self, x: Tensor, weight: np.ndarray, bias: np.ndarray) -> Tensor:
        given, factor, shift = self.behind.get(x, (self.copy[x], None, None))
        if factor is not None:
            weight, bias = factor @ weight, bias + shift @ weight
        y = self.b.MatMul(given, weight)
        return self.b.Add(y, bias) if bias.any() else y

    def change(self, node: Node) -> list[Tensor] | None:
        if node in self.matrices:
            (writing, back), width = self.matrices[node], node.x.shape[-1]
            normal = self.b.RMSNorm(self.times(node.x, writing), epsilon=node.attrs["epsilon"])
            gain, bias = node.data(1), node.data(2)
            return [
                self.affine(
                    node.y,
                    normal,
                    back * (1 if gain is None else gain),
                    np.zeros(width) if bias is None else bias,
                )
            ]
        if not any(tensor in self.behind for tensor in node.inputs):
            return None
        if node.kind in ("MatMul", "Gemm") and _is_plain(node):
            return [self.linear(node.x, *_parameters(node))]
        x, other = (
            (node.inputs if node.x in self.behind else node.inputs[::-1])[:2]
            if node.inputs[1:]
            else (node.x, node.x)
        )
        given, factor, shift = self.behind.get(x, (x, np.ones(()), np.ones(())))
        if node.kind in RESHAPES and _carried(node):
            return [self.affine(node.y, self.b.reshape(given, *node.y.shape), factor, shift)]
        if node.kind == "Mul" and other.data is not None and other.shape == x.shape[-1:]:
            return [self.affine(node.y, given, factor * other.data, shift * other.data)]
        return None

    def affine(self, old: Tensor, x: Tensor, factor: np.ndarray, shift: np.ndarray) -> Tensor:
        """x A + d, which linear readers fold away. If all do, nothing reads the result."""
        self.behind[old] = x, factor, shift
        diagonal = np.array_equal(np.diag(np.diag(factor)), factor)
        y = self.b.Mul(x, np.diag(factor)) if diagonal else self.b.MatMul(x, factor)
        return self.b.Add(y, shift.astype(float))


def _embedding(tokens: Tensor) -> Node | None:
    """The Conv whose channels are their features, as for a picture's patches."""
    turn = tokens.only_from("Transpose")
    if not turn or permutation_of(turn)[-1] != 1:
        return None
    flattening = turn.x.only_from(*RESHAPES)
    layer = (flattening.x if flattening else turn.x).only_from("Conv")
    if not layer or layer.attrs["group"] > 1 or layer.y.shape[:2] != turn.x.shape[:2]:
        return None
    return layer if all(t.absent or t.data is not None for t in layer.inputs[1:]) else None


def _is_plain(layer: Node) -> bool:
    constant = all(tensor.data is not None for tensor in layer.inputs[1:])
    biased_by_rows = layer.inputs[2:] and layer.inputs[2].size > layer.y.shape[-1]
    return (
        constant
        and layer.inputs[1].rank == 2
        and not layer.attrs.get("transA")
        and not biased_by_rows
    )


def _parameters(layer: Node) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = layer.inputs[1].array, layer.data(2)
    weight = layer.attrs.get("alpha", 1) * (weight.T if layer.attrs.get("transB") else weight)
    shift = 0 if bias is None else layer.attrs["beta"] * bias.ravel()
    return weight.astype(float), np.zeros(weight.shape[1]) + shift


def has_streams(graph: Graph) -> bool:
    return any(
        (stream := _stream(norm.x)) and stream[1][1:] for norm in filter(_is_norm, graph.nodes())
    )


def restreamed(graph: Graph, evaluate: Evaluate, turned: bool) -> Graph:
    """LayerNormalization(x, g, d) W = RMSNorm(x C Q) (Q' g W) + d W"""
    streams = _Streams(graph, evaluate, turned)
    return streams.copy.finish(streams.change)
