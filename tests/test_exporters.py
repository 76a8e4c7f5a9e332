"""Models as exporters really write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from packaging.version import Version

from rknn_legalize import ModelError, UsageError
from rknn_legalize.ir.operators import schema_of
from sketches.judges.harness import assert_close, diagnose, legalized, ops, run
from sketches.parts import branch
from sketches.sketch import Sketch, evaluate, feeds_for, sketch


def illegal(s, x=None):
    return s.conv(x or s.input(1, 8, 14, 14), 8, 8, (9, 9), 8, pads=[4] * 4)


def image(s):
    return s.input(1, 8, 6, 10)


SCALES = [1.0, 1.0, 2.5, 2.0]
OPSETS = {
    "7 upsample": lambda s: s.Upsample(image(s), scales=SCALES, mode="linear"),
    "9 upsample": lambda s: s.Upsample(image(s), SCALES),
    "9 dropout": lambda s: s.Relu(s.Dropout(image(s), ratio=0.3, count=2)[0]),
    "9 attributes": lambda s: s.Pad(
        s.Slice(s.Clip(image(s), min=-0.5), starts=[1], ends=[4], axes=[2]),
        pads=[0, 0, 1, 1] * 2,
        value=2.0,
    ),
    "10 resize": lambda s: s.Resize(image(s), SCALES, mode="linear"),
    "10 shrink": lambda s: s.Resize(image(s), [1.0, 1.0, 0.6, 0.7]),
    "11 softmax": lambda s: s.Softmax(image(s), axis=2),
    "11 hardmax": lambda s: s.Hardmax(s.Reshape(image(s), [1, 8, 6, 10])),
    "12 axes": lambda s: s.Squeeze(
        s.ReduceSum(s.Split(image(s), axis=1, count=2)[1], axes=[2]), axes=[2]
    ),
    "13 sequence": lambda s: s.SequenceAt(s.SplitToSequence(image(s), 3, axis=1), 2),
    "20 gelu": lambda s: s.Gelu(s.Gelu(image(s)), approximate="tanh"),
    "21 group norm": lambda s: s.GroupNormalization(image(s), s.noise(8), s.noise(8), num_groups=2),
    "23 rms norm": lambda s: s.RMSNormalization(image(s), s.noise(10)),
    "23 attention": lambda s: s.Attention(image(s), image(s), image(s), is_causal=1),
    "23 rotary": lambda s: s.RotaryEmbedding(image(s), s.noise(1, 6, 5), s.noise(1, 6, 5)),
    "24 swish": lambda s: s.Swish(image(s), alpha=1.5),
}


@pytest.mark.parametrize("name", OPSETS)
def test_opset_comes_out_at_19_with_the_same_results(name):
    opset = int(name.split()[0])
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"this onnx has no opset {opset}")
    if opset > 23 and Version(onnxruntime.__version__) < Version("1.24"):
        pytest.skip(f"this onnxruntime has no opset {opset}")
    model = legalized(sketch(OPSETS[name], opset), "rk3588").model
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 19)]
    assert all(schema_of(op) for op in ops(model))


def test_newest_opset_is_verified_although_onnxruntime_lags():
    model = sketch(illegal)
    want = model.SerializeToString()
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    assert [each.id for each in diagnose(model).errors][0] == "model.opset"
    legalized(model, expected=lambda feeds: evaluate(onnx.load_from_string(want), feeds))


def test_symbolic_batch_becomes_one_and_shape_arithmetic_folds():
    def draw(s):
        x = s.Identity(s.input("N", 8, 4, 4))
        return s.Reshape(s.Relu(x), s.Concat(s.Slice(s.Shape(x), [0], [1]), [-1], axis=0))

    model, report = legalized(sketch(draw))
    assert ops(model) == ["Relu", "Reshape"]
    assert any("batch" in note for note in report.notes)


def test_other_symbolic_sizes_must_be_given():
    model = sketch(lambda s: s.Add(s.input(1, 8, "H", -1), s.input(1, 8, "H", 1)), typed=False)
    with pytest.raises(UsageError, match="--input-shape in0="):
        run(model)
    with pytest.raises(UsageError, match="cannot be 1x9x5x6"):
        run(model, input_shapes={"in0": [1, 9, 5, 6]})
    result = legalized(model, input_shapes={"in0": [1, 8, 5, 6]})
    assert feeds_for(result.model)["in1"].shape == (1, 8, 5, 1)


def test_fixed_input_decides_an_if():
    def draw(s):
        x, rate = image(s), s.input(dtype="int64")
        one, other = branch(lambda t: t.Tanh(x), "a/"), branch(lambda t: t.Sin(x), "b/")
        return s.If(s.Equal(rate, 16000), then_branch=one, else_branch=other)

    model = run(sketch(draw), fixed_inputs={"in1": 16000}).model
    assert (ops(model), [value.name for value in model.graph.input]) == (["Tanh"], ["in0"])


def test_local_function_is_inlined():
    s = Sketch()
    model = s.model(illegal(s, s.node("Twice", s.input(1, 8, 14, 14), domain="local")), typed=False)
    body = [helper.make_node("Add", ["x", "x"], ["y"])]
    model.functions.append(
        helper.make_function("local", "Twice", ["x"], ["y"], body, model.opset_import[:1])
    )
    assert not legalized(model, rule="split-kernel").model.functions


def as_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    model.graph.ClearField("initializer")
    model.graph.node.extend(nodes)


def as_ir3(model):
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )


def with_stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("conv0.0", 1, [7, 7]))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 999


def with_names(name):
    def change(model):
        for node in model.graph.node:
            node.name = name

    return change


def with_sparse_weights(model):
    dense = model.graph.initializer.pop(0)
    values = numpy_helper.from_array(numpy_helper.to_array(dense).ravel(), dense.name)
    indices = numpy_helper.from_array(np.arange(values.dims[0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dense.dims))


@pytest.mark.parametrize(
    "untidy",
    [
        as_constant_nodes,
        as_ir3,
        with_stale_shapes,
        with_sparse_weights,
        with_names(""),
        with_names("same"),
        with_names("卷积/é"),
        lambda model: model.graph.node.reverse(),
        lambda model: model.graph.output[0].ClearField("type"),
        lambda model: setattr(model.opset_import[0], "domain", "ai.onnx"),
    ],
)
def test_untidy_model_gives_the_same_result(untidy):
    clean, model = (sketch(lambda s: s.Relu(illegal(s))) for _ in range(2))
    untidy(model)
    result = legalized(model, expected=lambda feeds: evaluate(clean, feeds))
    assert ops(result.model) == ops(run(clean).model)


def test_interface_and_metadata_are_kept():
    def draw(s):
        keep, index = s.input(1, 8, 14, 14, dtype="bool"), s.input(2, dtype="int32")
        y = illegal(s, s.Transpose(s.input(1, 14, 14, 8), perm=[0, 3, 1, 2]))
        return [s.Where(keep, y, 0.0), y, s.Gather(y, index, axis=1)]

    model = sketch(draw)
    model.producer_name, model.doc_string, model.model_version = "exporter", "about", 7
    model.graph.input[0].doc_string = "a mask"
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    result = legalized(model, rule="split-kernel").model
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    for field in ("producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(result, field) == getattr(model, field)


def test_new_nodes_and_tensors_are_named_after_the_one_they_replace():
    nodes = legalized(sketch(illegal)).model.graph.node
    assert len(nodes) > 1
    assert all(name.startswith("conv0") for node in nodes for name in (node.name, *node.output))


def test_float16_model_keeps_its_interface():
    def draw(s):
        weight = s.noise(8, 1, 9, 9).astype("float16")
        return s.Relu(s.Conv(s.input(1, 8, 14, 14, dtype="float16"), weight, group=8))

    model = sketch(draw)
    result, feeds = run(model).model, feeds_for(model)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert_close(evaluate(result, feeds), evaluate(model, feeds), tolerance=2**-10)
    assert run(result).model == result


def test_bfloat16_weights_are_read_exactly():
    s = Sketch()
    weight = s.random.integers(-64, 64, (8, 1, 9, 9)).astype("f") / 64
    halves = (weight.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    s.graph.initializer.add(
        name="w", data_type=TensorProto.BFLOAT16, dims=weight.shape, raw_data=halves
    )
    model = s.model(s.Conv(s.input(1, 8, 14, 14), s.Cast("w", to=1), group=8), typed=False)
    plain = sketch(lambda t: t.Conv(t.input(1, 8, 14, 14), weight, group=8))
    legalized(model, rule="split-kernel", expected=lambda feeds: evaluate(plain, feeds))


def quantized(op, kernel, **attrs):
    def rounded(s, x):
        return s.DequantizeLinear(s.QuantizeLinear(x, 0.03, np.int8(5)), 0.03, np.int8(5))

    def draw(s):
        levels = s.random.integers(-127, 127, (8, 8, *kernel)).astype(np.int8)
        scales = np.linspace(1e-4, 2e-4, 8)
        weight = s.DequantizeLinear(levels, scales, np.zeros(8, np.int8), axis=int(op != "Conv"))
        return rounded(s, s.node(op, rounded(s, s.input(1, 8, 40, 40)), weight, **attrs))

    return sketch(draw)


def test_quantized_model_that_fits_keeps_every_parameter():
    model = quantized("Conv", (3, 3))
    result = legalized(model).model
    assert sorted(ops(result)) == sorted(ops(model))
    stored = [{t.name: t.raw_data for t in each.graph.initializer} for each in (model, result)]
    assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        (quantized("Conv", (3, 3), pads=[20] * 4), "extract-pads"),
        (quantized("Conv", (8, 8), strides=[8, 8]), "fold-stride"),
        (quantized("ConvTranspose", (3, 3), strides=[2, 2], dilations=[3, 3]), "insert-zeros"),
    ],
)
def test_quantized_layer_is_rewritten_and_stays_quantized(model, rule):
    result = run(model)
    assert result.report.fits
    assert [each.rule for each in result.report.rewrites] == [rule]
    makers = {node.output[0]: node.op_type for node in result.model.graph.node}
    layers = [node for node in result.model.graph.node if node.op_type.startswith("Conv")]
    assert {makers[name] for node in layers for name in node.input} == {"DequantizeLinear"}


def test_quantized_large_kernel_is_reported():
    (finding,) = run(quantized("Conv", (33, 1)), ignore=["stack-taps"]).report.errors
    assert any("before quantizing" in reason for reason in finding.declined)


def test_operator_with_no_form_at_opset_19_is_named():
    model = sketch(lambda s: s.ImageDecoder(s.input(9, dtype="uint8")), 20, typed=False)
    with pytest.raises(ModelError, match="ImageDecoder.*no form at opset 19"):
        run(model)


def test_uint8_input_is_reported_with_advice():
    report = run(
        sketch(lambda s: illegal(s, s.Cast(s.input(1, 8, 14, 14, dtype="uint8"), to=1))), "rk3588"
    ).report
    assert report.errors[0].id == "model.input_type"
    assert "--host-head" in report.errors[0].advice
