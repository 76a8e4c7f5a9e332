"""LSTM, GRU and RNN, unrolled into 1x1 convolutions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.passes.blocks.maps import barrier, pointwise, pool_barrier
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

MAX_STEPS = 160  # over both directions; the compiler takes minutes for these, and grows steeply
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
State = Tensor | None  # None is all zeros: a constant of zeros overflows the compiler


@dataclass
class Cell:
    """One direction. Its states are [1, hidden, batch, 1]."""

    b: Builder
    node: Node
    recurrence: list[np.ndarray]  # a matrix per gate
    late_bias: np.ndarray  # GRU with linear_before_reset adds it inside the reset gate
    peepholes: list[np.ndarray] | None
    functions: list[Callable[[Tensor], Tensor]]

    def gate(self, index: int, given: Tensor, h: State) -> Tensor:
        return self.b.Add(pointwise(self.b, h, self.recurrence[index]), given) if h else given

    def rnn(self, given: list[Tensor], h: State, c: State) -> tuple[Tensor, State]:
        return self.functions[0](self.gate(0, given[0], h)), None

    def gru(self, given: list[Tensor], h: State, c: State) -> tuple[Tensor, State]:
        b, (f, g) = self.b, self.functions
        z, r = (f(self.gate(index, given[index], h)) for index in (0, 1))
        if not self.node.attrs["linear_before_reset"]:
            new = g(self.gate(2, given[2], h and b.Mul(r, h)))
        elif h:
            new = g(b.Add(given[2], b.Mul(r, pointwise(b, h, self.recurrence[2], self.late_bias))))
        elif self.late_bias.any():
            new = g(b.Add(given[2], b.Mul(r, self.late_bias[:, None, None])))
        else:
            new = g(given[2])
        return (b.Add(new, b.Mul(z, b.Sub(h, new))) if h else b.Sub(new, b.Mul(z, new))), None

    def lstm(self, given: list[Tensor], h: State, c: State) -> tuple[Tensor, State]:
        b, (f, g, squash) = self.b, self.functions

        def opening(index: int, c: State) -> Tensor:
            total = self.gate(index, given[index], h)
            peeping = c and self.peepholes
            return f(b.Add(total, b.Mul(c, self.peepholes[index])) if peeping else total)  # type: ignore[index]

        new = b.Mul(opening(0, c), g(self.gate(3, given[3], h)))
        c = b.Add(b.Mul(opening(2, c), c), new) if c else new
        return b.Mul(opening(1, c), squash(c)), c


def _cell(b: Builder, node: Node, direction: int, late_bias: np.ndarray) -> Cell:
    hidden, names = node.inputs[2].shape[2], _DEFAULTS[node.op]
    names = node.attrs.get("activations", names * 2)[direction * len(names) :][: len(names)]
    require(
        {name.title() for name in names} <= {"Sigmoid", "Tanh", "Relu"}, "it has a rare activation"
    )
    bound, peepholes = node.attrs.get("clip"), node.data(7)

    def function(index: int) -> Callable[[Tensor], Tensor]:
        clipped = bound and index < 2
        return lambda x: b.op(names[index].title(), b.Clip(x, -bound, bound) if clipped else x)

    return Cell(
        b,
        node,
        list(node.inputs[2].data[direction].reshape(-1, hidden, hidden)),
        late_bias,
        None if peepholes is None else list(peepholes[direction].reshape(3, hidden, 1, 1)),
        [function(index) for index in range(len(names))],
    )


def _run(b: Builder, node: Node, x: Tensor, direction: int) -> tuple[list[Tensor], Tensor, State]:
    """Every step's output, and the last states. x is [1, features, batch, steps]."""
    weight, biases = node.inputs[1].data[direction], node.data(3)
    hidden, steps, batch = node.inputs[2].shape[2], x.shape[3], x.shape[2]
    early, late = np.zeros((2, len(weight))) if biases is None else biases[direction].reshape(2, -1)
    bias = early + late
    if node.attrs.get("linear_before_reset"):
        bias[-hidden:] = early[-hidden:]
    cell = _cell(b, node, direction, late[-hidden:])
    pairs = zip(weight.reshape(-1, hidden, weight.shape[1]), bias.reshape(-1, hidden), strict=True)
    gates = [pointwise(b, x, *pair) for pair in pairs]

    def initial(index: int) -> State:
        if not (state := node.input(index)) or state.scalar == 0:
            return None
        own = b.slice(state, node.attrs["layout"], direction, direction + 1)
        own = b.transpose(b.reshape(own, 1, 1, batch, hidden), 0, 3, 2, 1)
        return pool_barrier(b, own) if steps > 1 else own

    h, c, outputs = initial(5), initial(6), {}
    backward = direction or node.attrs["direction"] == "reverse"
    for t in range(steps)[:: -1 if backward else 1]:
        h, c = getattr(cell, node.op.lower())([b.slice(gate, 3, t, t + 1) for gate in gates], h, c)
        outputs[t] = h
        if node.op != "RNN" and len(outputs) < steps:  # it hangs on a long element-wise chain
            h, c = (h, barrier(b, c)) if c else (barrier(b, h), c)
    assert h
    return [outputs[t] for t in range(steps)], h, c


@rule("LSTM", "GRU", "RNN", repairs="op optimizer.batch")
def unroll_recurrence(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """h[t] = cell(W x[t] + R h[t - 1]), written out for every t"""
    constant = all(not node.input(i) or node.data(i) is not None for i in (1, 2, 3, 7))
    require(constant, "the weights are not constant")
    require(not node.attrs.get("input_forget"), "it couples its input and forget gates")
    batch_first, directions = node.attrs["layout"], node.inputs[1].shape[0]
    x = b.transpose(b.reshape(node.x, 1, *node.x.shape), 0, 3, *((1, 2) if batch_first else (2, 1)))
    batch, steps = x.shape[2:]
    x = pool_barrier(b, x) if steps > 1 else x
    require(
        not (lengths := node.input(4)) or lengths.scalar == steps, "its sequences differ in length"
    )
    require(
        steps * directions <= MAX_STEPS,
        f"{steps * directions} steps are more than the {MAX_STEPS} that build in reasonable time; "
        "export one step, with the states as inputs and outputs, and loop on the host",
    )
    sequences, *states = zip(*(_run(b, node, x, i) for i in range(directions)), strict=True)

    def arranged(parts: list[Tensor], like: Tensor) -> Tensor:
        y = b.concat(parts, 1)
        y = b.reshape(pool_barrier(b, y) if steps > 1 else y, directions, -1, *y.shape[2:])
        return b.reshape(
            b.transpose(y, *((2, 3, 0, 1) if batch_first else (3, 0, 2, 1))), *like.shape
        )

    results = [[b.concat(steps, 3) for steps in sequences], *map(list, states)]
    return [arranged(parts, like) for parts, like in zip(results, node.outputs, strict=False)]


@rule("LSTM", repairs="model.spelling")
def write_out_states(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """No first state is a state of zeros, and lengths that are all full are none."""
    steps, batch, _ = node.x.shape
    lengths = None if (given := node.input(4)) and given.scalar == steps else node.input(4)
    if all(map(node.input, (5, 6))) or not any(map(node.input, (4, 5, 6))):
        return None
    states: list[Any] = [node.input(5), node.input(6)]
    if lengths or any(states):
        zeros = np.zeros((node.inputs[2].shape[0], batch, node.inputs[2].shape[2]))
        states = [state or zeros for state in states]
    operands = [*node.inputs[:3], node.input(3), lengths, *states, node.input(7)]
    return b.add("LSTM", operands, node.attrs, len(node.outputs))


@rule("LSTM", repairs="model.spelling")
def write_out_bias(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """No bias is a bias of zeros."""
    if node.input(3):
        return None
    directions, rows, _ = node.inputs[1].shape
    return b.copy(node, *node.inputs[:3], np.zeros((directions, 2 * rows)))


@rule("GRU", repairs="optimizer.batch")
def split_directions(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """GRU(x) both ways = Concat(GRU(x) forward, GRU(x) in reverse)"""
    if node.attrs["direction"] != "bidirectional":
        return None
    require(not any(key.startswith("activation") for key in node.attrs), "it has its own gates")
    ways = []
    for way, direction in enumerate(("forward", "reverse")):
        own = [  # all but the sequence and its lengths have an axis for the direction
            x if x.absent or index in (0, 4) else b.slice(x, 0, way, way + 1)
            for index, x in enumerate(node.inputs)
        ]
        ways.append(b.copy(node, *own, direction=direction))
    return [b.concat(pair, pair[0].rank - 3) for pair in zip(*ways, strict=True)]
