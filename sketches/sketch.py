"""Writes small ONNX models for tests, probes and benchmarks, without the product's own graph."""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from rknn_legalize.verify.padding import with_safe_padding

OLDEST_RUNTIME = onnxruntime.__version__.startswith("1.23.")  # it cannot run a few valid models


class Sketch:
    """`s.Relu(x)` appends a node. Anything but a tensor's name becomes an initializer."""

    def __init__(self, opset=19, seed=0, scope=""):
        self.opset, self.scope, self.random = opset, scope, np.random.default_rng(seed)
        self.graph = onnx.GraphProto(name="sketch")

    def __getattr__(self, op):
        return functools.partial(self.node, op)

    def node(self, op, *operands, count=1, **attributes):
        name = f"{self.scope}{op.lower()}{len(self.graph.node)}"
        outputs = [f"{name}.{index}" for index in range(count)]
        inputs = [x if isinstance(x, str) else self.initializer(x) for x in operands]
        self.graph.node.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0] if count == 1 else outputs

    def initializer(self, values):
        array = np.asarray(values)
        name = f"{self.scope}k{len(self.graph.initializer)}"
        array = array.astype("f") if array.dtype == float else array
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def input(self, *shape, dtype="float32"):
        name = f"in{len(self.graph.input)}"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def noise(self, *shape):
        return self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f")

    def conv(self, x, channels, filters, kernel=(1, 1), group=1, **attributes):
        weight = self.noise(filters, channels // group, *kernel)
        return self.Conv(x, weight, self.noise(filters) / 8, group=group, **attributes)

    def features(self, *shape):
        """A tensor of this shape that comes from a layer, not straight from an input."""
        return self.conv(self.input(*shape), shape[1], shape[1], [1] * (len(shape) - 2))

    def subgraph(self, *outputs):
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return self.graph

    def model(self, outputs, typed=True):
        """The model so far. With `typed`, a run in onnxruntime fills in the outputs' types."""
        model = helper.make_model(
            self.graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        for domain in sorted({node.domain for node in self.graph.node} - {""}):
            model.opset_import.append(helper.make_opsetid(domain, 1))
        names = [outputs] if isinstance(outputs, str) else outputs
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        if typed:
            for value, array in zip(model.graph.output, evaluate(model), strict=True):
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                value.type.CopyFrom(helper.make_tensor_type_proto(element, array.shape))
        return model


def sketch(draw, opset=19, **options):
    s = Sketch(opset)
    return s.model(draw(s), **options)


def feeds_for(model, seed=0):
    random, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        if value.name not in {tensor.name for tensor in model.graph.initializer}:
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
            data = random.normal(size=shape) if dtype.kind == "f" else random.integers(0, 2, shape)
            feeds[value.name] = np.asarray(data).astype(dtype)
    return feeds


def evaluate(model, feeds=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(with_safe_padding(model).SerializeToString(), options)
    return session.run(None, feeds_for(model) if feeds is None else feeds)
