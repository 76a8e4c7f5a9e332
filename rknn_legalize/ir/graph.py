"""The graph that rules read: graphsurgeon's linked nodes and tensors, compared by identity.

A name always denotes the value that it had in the original model. New tensors have no name until
they are exported, unless they take one over from the tensor that they replace.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

OPSET = 19  # the newest that the toolkit reads, and the only one that the graph holds
FLOAT = np.dtype("float32")


class Tensor(gs.Variable):
    __eq__, __hash__, __setattr__ = object.__eq__, object.__hash__, object.__setattr__

    def __init__(
        self, dtype: Any = None, shape: Sequence[int] | None = None, data: np.ndarray | None = None
    ) -> None:
        super().__init__("", dtype)
        self.name: str = ""
        self.static = shape is not None and dtype is not None
        self.shape: tuple[int, ...] = tuple(shape or ())
        self.data = data
        self.partial_type: onnx.TypeProto | None = None  # kept when the two above cannot say it
        self.absent = False  # an optional input or output that is left out
        self.facts: Any = None  # about its values; ask facts.values_of
        self.tested = False  # whether it feeds an exact test; see facts.mark_uses
        self.magnified = False  # whether its smallest values matter; likewise

    @classmethod
    def constant(cls, data: np.ndarray) -> Tensor:
        return cls(data.dtype, data.shape, data)

    @classmethod
    def omitted(cls) -> Tensor:
        tensor = cls()
        tensor.absent = True
        return tensor

    @classmethod
    def of_type(cls, proto: onnx.TypeProto) -> Tensor:
        kind, dims = proto.tensor_type, proto.tensor_type.shape.dim
        known = kind.HasField("shape") and all(
            dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims
        )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else None
        tensor = cls(dtype, [dim.dim_value for dim in dims] if known else None)
        tensor.partial_type = None if tensor.static and tensor.dtype.kind in "fiub" else proto
        return tensor

    def type_proto(self) -> onnx.TypeProto:
        if self.partial_type or not self.static:
            return self.partial_type or onnx.TypeProto()
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return onnx.helper.make_tensor_type_proto(element, self.shape)

    def twin(self) -> Tensor:
        """A new, unconnected variable of the same type."""
        plain = self.static and not self.partial_type
        return Tensor(self.dtype, self.shape) if plain else Tensor.of_type(self.type_proto())

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shape_at_rank(self, rank: int) -> tuple[int, ...]:
        """The shape as broadcasting sees it."""
        return (1,) * (rank - self.rank) + self.shape

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def readers(self) -> list[Node]:
        return self.outputs

    @property
    def is_output(self) -> bool:
        """Of the model, as it is or in another float type: the toolkit drops such a Cast."""
        casts = (each.y for each in self.readers if each.kind == "Cast")
        return any(each.kind == "Output" for each in self.readers) or any(
            y.static and y.dtype.kind == "f" and y.is_output for y in casts
        )

    @property
    def array(self) -> np.ndarray:
        """The values of what is known to be a constant."""
        assert self.data is not None
        return self.data

    @property
    def scalar(self) -> float | None:
        """The value of a constant whose elements are all the same."""
        if self.data is None or not self.data.size or self.data.dtype.kind not in "fiub":
            return None
        first = self.data.flat[0]
        return float(first) if first == self.data.flat[-1] and (self.data == first).all() else None

    def made_by(self, *ops: str) -> Node | None:
        node = self.producer
        return node if node and node.kind in ops and node.static else None

    def behind(self, *ops: str) -> Tensor:
        """What this is made from, by any number of `ops` in a row."""
        tensor = self
        while node := tensor.made_by(*ops):
            tensor = node.x
        return tensor

    def ahead(self, *ops: str) -> Tensor:
        """What this becomes through any number of `ops` in a row, each the only reader."""
        tensor = self
        while len(tensor.readers) == 1 and tensor.readers[0].kind in ops:
            tensor = tensor.readers[0].y
        return tensor

    def only_from(self, *ops: str) -> Node | None:
        """The producer, if it is one of `ops` and this tensor has a single reader."""
        return self.made_by(*ops) if len(self.readers) == 1 else None


class Node(gs.Node):
    __eq__, __hash__, __setattr__ = object.__eq__, object.__hash__, object.__setattr__

    def __init__(
        self,
        op: str,
        inputs: Sequence[Tensor],
        attrs: dict[str, Any] | None = None,
        domain: str = "",
        origin: str = "",
    ) -> None:
        super().__init__(op, "", attrs or {}, list(inputs), [], domain)
        self.kind = f"{domain}.{op}" if domain else op
        self.origin = origin  # the name of the original node that this one is, or comes from
        self.captured = 0  # how many trailing inputs are read by the node's subgraphs
        self.source: onnx.NodeProto | None = None  # for its doc string and metadata
        self.window: Any = None  # parsed once, by window_of
        self.alive = True

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    @property
    def static(self) -> bool:
        return all(t.static or t.absent for t in (*self.inputs, *self.outputs))

    @property
    def tested(self) -> bool:
        return any(tensor.tested for tensor in self.outputs)

    @property
    def magnified(self) -> bool:
        return any(tensor.magnified for tensor in self.outputs)

    def input(self, index: int) -> Tensor | None:
        given = index < len(self.inputs) - self.captured and not self.inputs[index].absent
        return self.inputs[index] if given else None

    def data(self, index: int) -> np.ndarray | None:
        tensor = self.input(index)
        return tensor.data if tensor else None

    def release(self) -> None:
        """Unlinks this node if nothing reads it, and so on with whatever only it read."""
        pending = [self]
        while pending:
            node = pending.pop()
            if node.alive and not any(tensor.readers for tensor in node.outputs):
                node.alive = False
                pending += [tensor.producer for tensor in node.inputs if tensor.producer]
                node.inputs.clear()


class Graph:
    """Inputs, and a sink node that reads the outputs. The rest is whatever the sink depends on."""

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], names: Iterable[str] = ()
    ) -> None:
        self.inputs = list(inputs)
        self.sink = Node("Output", outputs)
        self.output_names = list(names)
        self.captures: list[Tensor] = []  # in a subgraph: stand-ins for the owner's last inputs

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.sink.inputs)

    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)


def ancestors(outputs: Iterable[Tensor], stop: Iterable[Tensor] = ()) -> list[Node]:
    """The nodes that compute `outputs` from `stop`, in an order that depends on structure alone."""
    order: list[Node] = []
    seen: set[Node] = set()
    boundary = set(stop)
    stack: list[Tensor | Node] = list(outputs)[::-1]
    while stack:
        item = stack.pop()
        if isinstance(item, Node):
            order.append(item)
        elif (node := item.producer) and node not in seen and item not in boundary:
            seen.add(node)
            stack += [node, *reversed(node.inputs)]
    return order


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """With these nodes, and the sink if they reach it."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [reader for tensor in node.outputs for reader in tensor.readers]
    return found


def rewire(old: Tensor, new: Tensor) -> None:
    """Every reader of `old` reads `new`, which takes the name over if it has none."""
    if old is new:
        return
    for reader in old.readers[::-1]:
        list.__setitem__(reader.inputs, reader.inputs.index(old), new)
    list.extend(new.readers, old.readers)
    list.clear(old.readers)  # both sides at once: one by one is quadratic in the readers
    new.name = new.name or old.name
