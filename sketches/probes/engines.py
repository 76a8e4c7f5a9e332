"""Fits the cost model to the compiler's layer table, on random convolutions, 12 to a model."""

import dataclasses
import itertools

import numpy as np
import onnx

from rknn_legalize.legality.cost import Engine, Shapes
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Toolkit
from sketches.judges.harness import built
from sketches.sketch import Sketch

Observed = list[tuple[Shapes, int]]


def network(seed: int) -> tuple[onnx.ModelProto, dict[str, Shapes]]:
    s, shapes = Sketch(seed=seed), {}
    size, channels = int(s.random.choice([7, 14, 20, 28, 40, 56, 80])), 16
    x = s.input(1, channels, size, size)
    for _ in range(12):
        depthwise = bool(s.random.random() < 0.3)
        kernel = int(s.random.choice([3, 3, 5, 7] if depthwise else [1, 1, 1, 3, 3]))
        filters = channels if depthwise else int(s.random.choice([8, 16, 24, 40, 64, 96, 120, 256]))
        stride = 2 if size > 7 and s.random.random() < 0.15 else 1
        attrs = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
        x = s.conv(x, channels, filters, (kernel, kernel), channels if depthwise else 1, **attrs)
        out = (size - 1) // stride + 1
        weight = (filters, 1 if depthwise else channels, kernel, kernel)
        shapes[s.graph.node[-1].name] = Shapes(
            (1, channels, size, size), weight, (1, filters, out, out), depthwise
        )
        x, size, channels = s.Relu(x), out, filters
    return s.model(x), shapes


def observe(toolkit: Toolkit, key: str, seeds: range) -> Observed:
    (family, precision), rows = key.split("/"), []
    for seed in seeds:
        model, shapes = network(seed)
        layers = built(toolkit, model, Target.of(family, precision)).log.layers
        for name in shapes:  # the compiler may split a layer, and keeps its name in the parts
            if cycles := sum(
                each.cycles for each in layers if each.name.split("_")[0].split("#")[0] == name
            ):
                rows.append((shapes[name], cycles))
    return rows


def share_within(engine: Engine, rows: Observed, margin: float) -> float:
    return float(
        np.mean([abs(engine.convolution(shapes) / cycles - 1) <= margin for shapes, cycles in rows])
    )


def fit(rows: Observed, element_bytes: int) -> Engine:
    """The whole numbers by a grid, then the memory's speed; twice, since each shifts the other."""
    engine, powers = Engine(16, 8, 16, 1, 8, 100, element_bytes), (4, 8, 16, 32, 64)

    def merit(each: Engine) -> float:
        return share_within(each, rows, 0.15) + share_within(each, rows, 0.03)

    for _ in range(2):
        speeds = itertools.product((4, 8, 16), range(20, 200, 3))
        engine = max(
            (dataclasses.replace(engine, atom=a, cycles_per_kb=c) for a, c in speeds), key=merit
        )
        grid = itertools.product(powers, powers, powers, (1, 2, 4, 8))
        engine = max(
            (Engine(*each, engine.atom, engine.cycles_per_kb, element_bytes) for each in grid),
            key=merit,
        )
    return engine
