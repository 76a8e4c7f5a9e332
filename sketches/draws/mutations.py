"""Seeded damage to valid models, and what must hold whatever the damage."""

import numpy as np
import onnx

from rknn_legalize import LegalizeError
from sketches.cases import CASES
from sketches.judges.harness import assert_sound, run
from sketches.sketch import evaluate, feeds_for

SMALL = [name for name, case in CASES.items() if np.prod(case.shape) < 5000]
NUMBERS = (0, -1, 1, 2, 3, 7, 32, -(2**31), 2**31, 2**62)


def mutated(seed):
    random = np.random.default_rng(seed)

    def pick(items):
        return items[random.integers(len(items))]

    model = CASES[pick(SMALL)].model()
    graph, node = model.graph, pick(model.graph.node)
    lists = [
        attribute.ints for each in graph.node for attribute in each.attribute if attribute.ints
    ]
    lists += [tensor.dims for tensor in graph.initializer if tensor.dims]
    match random.integers(9):
        case 0:
            (values := pick(lists))[random.integers(len(values))] = pick(NUMBERS)
        case 1:
            pick(lists).pop() if seed % 2 else pick(lists).append(1)
        case 2:
            node.op_type = pick(CASES[pick(SMALL)].model().graph.node).op_type
        case 3:
            node.input[random.integers(len(node.input))] = pick(["", *pick(graph.node).output])
        case 4:
            pick(graph.input[0].type.tensor_type.shape.dim).dim_value = pick(NUMBERS)
        case 5:
            model.opset_import[0].version = random.integers(0, 32)
        case 6:
            tensor = pick(graph.initializer)
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.flat[random.integers(values.size)] = np.array(pick(NUMBERS)).astype(values.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case _:
            data = bytearray(model.SerializeToString())
            structure = min(len(data), 600)  # the weights lie in the middle
            for _ in range(random.integers(1, 4)):
                data[pick([1, -1]) * random.integers(structure)] = random.integers(256)
            return bytes(data)
    return model.SerializeToString()


def outcome(seed, path):
    """Raises on a traceback, on an internal fault, and on a result that computes otherwise."""
    path.write_bytes(mutated(seed))
    try:
        result = run(path)
    except LegalizeError as error:
        assert "fault of rknn-legalize" not in str(error), error
        assert not str(error).startswith(("the result differs", "exact ties")), error
        return type(error).__name__
    assert_sound(result.report)
    try:
        feeds = feeds_for(result.model, seed)
        wanted = evaluate(onnx.load(path), feeds)
    except Exception:  # damage that the tool repairs, such as a stale shape; or no memory
        return "verified by the tool alone"
    for got, want in zip(evaluate(result.model, feeds), wanted, strict=True):
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale + 1e-30)
    return "equal"
