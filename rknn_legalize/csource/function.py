"""A C function in the making: its loops, its constants, and the memory that it works in."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import Length
from rknn_legalize.ir.graph import Tensor

Index = Sequence[str]  # a C expression for each axis


@dataclass(frozen=True)
class View:
    """Where a tensor's values lie. A Slice, a Transpose or a broadcast only makes a new view."""

    array: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, array: str, shape: Sequence[int], offset: int = 0) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(array, tuple(shape), strides, offset)

    @property
    def is_dense(self) -> bool:
        wanted = View.dense("", self.shape).strides
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def at(self, index: Index) -> str:
        """The index is broadcast: it may have more axes, and an axis of size 1 ignores it."""
        own = index[len(index) - len(self.shape) :]
        terms = [
            position if stride == 1 else f"{position} * {stride}"
            for position, size, stride in zip(own, self.shape, self.strides, strict=True)
            if size > 1 and stride and position != "0"
        ]
        if self.offset or not terms:
            terms.insert(0, str(self.offset))
        return f"{self.array}[{' + '.join(terms)}]"

    def turned(self, perm: Sequence[int]) -> View:
        shape, strides = (tuple(each[axis] for axis in perm) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def cut(self, axis: int, kept: range) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(kept), kept.step * strides[axis]
        offset = self.offset + kept.start * self.strides[axis]
        return View(self.array, tuple(shape), tuple(strides), offset)


@dataclass(eq=False)
class Block:
    """A part of the working memory, which is free again once no tensor in it is needed."""

    pool: str  # the C type of its elements
    start: int
    size: int


class Function:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[str] = []
        self.tables: list[str] = []
        self.views: dict[Tensor, View] = {}
        self.destinations: dict[Tensor, str] = {}  # the caller's arrays, for the results
        self.pools = Counter[str]()  # the elements of each type that it works in
        self._blocks: dict[Tensor, Block] = {}
        self._depth = 1

    def line(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def loops(self, shape: Sequence[int], letter: str = "i") -> Iterator[list[str]]:
        with contextlib.ExitStack() as nest:
            are_single = [size == 1 and not isinstance(size, Length) for size in shape]
            index = ["0" if single else f"{letter}{axis}" for axis, single in enumerate(are_single)]
            headers = [
                f"for (int {i} = 0; {i} < {size}; {i}++)"
                for i, size in zip(index, shape, strict=True)
                if i != "0"
            ]
            for header in headers or [""]:
                nest.enter_context(self.block(header))
            yield index

    def constant(self, values: np.ndarray) -> View:
        name = f"{self.name}_k{len(self.tables)}"
        self.tables.append(text.table(name, values))
        return View.dense(name, values.shape)

    def __getitem__(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            self.views[tensor] = self.constant(tensor.array)
        return self.views[tensor]

    def value(self, tensor: Tensor, index: Index) -> str:
        if tensor.data is not None and (tensor.size == 1 or tensor.scalar is not None):
            return text.literal(tensor.data.flat[0])
        return self[tensor].at(index)

    def result(self, tensor: Tensor, may_overwrite: Sequence[Tensor] = ()) -> View:
        """Memory for it: the caller's, that of an operand which nothing else reads, or new."""
        pool = text.TYPES[tensor.dtype]
        if tensor in self.destinations:
            self.views[tensor] = View.dense(self.destinations[tensor], tensor.shape)
            return self.views[tensor]
        for operand in may_overwrite:
            block = self._blocks.get(operand)
            is_alone = sum(each is block for each in self._blocks.values()) == 1
            alike = (operand.shape, operand.dtype) == (tensor.shape, tensor.dtype)
            if is_alone and alike and self[operand].is_dense and len(set(operand.readers)) == 1:
                self.alias(tensor, operand, self[operand])
                return self[operand]
        start = 0
        for block in sorted(self._blocks.values(), key=lambda each: each.start):
            if block.pool == pool and block.start < start + tensor.size:
                start = max(start, block.start + block.size)
        self._blocks[tensor] = Block(pool, start, tensor.size)
        self.pools[pool] = max(self.pools[pool], start + tensor.size)
        self.views[tensor] = View.dense(f"work->{member(pool)}", tensor.shape, start)
        return self.views[tensor]

    def alias(self, tensor: Tensor, source: Tensor, view: View) -> None:
        self.views[tensor] = view
        if source in self._blocks:
            self._blocks[tensor] = self._blocks[source]

    def release(self, tensor: Tensor) -> None:
        self._blocks.pop(tensor, None)

    def copy(self, source: View, destination: View) -> None:
        with self.loops(destination.shape) as index:
            self.line(f"{destination.at(index)} = {source.at(index)};")


def member(pool: str) -> str:
    return f"of_{pool.removesuffix('_t').strip('_').lower()}"
