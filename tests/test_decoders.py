"""--max-length, symbolic sizes and masks. Nothing here needs the toolkit."""

from functools import partial

import numpy as np
import onnx
import pytest

from rknn_legalize import UsageError, VerificationError
from rknn_legalize.cli import main
from sketches import decoders
from sketches.judges.harness import assert_builds, assert_close, assert_sound, ops, run, through
from sketches.sketch import evaluate, sketch

LENGTH = 7
DECODERS = {
    "rotary": decoders.decoder,
    "counted": partial(decoders.decoder, "learned", crosses=True),
    "learned": partial(decoders.decoder, "learned", follows=True),
    "relative": partial(decoders.decoder, "relative"),
    "stacked": partial(decoders.decoder, "stacked"),
    "merged": decoders.merged,
}


def names(values):
    return [value.name for value in values]


def shape_of(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def logits_of_original(model, clip, caches):
    inputs = {value.name: value for value in model.graph.input}
    feeds = {name: np.ones(1, bool) for name in inputs} | clip
    for cache in caches:
        shape = [size or 1 for size in shape_of(inputs[cache.input])]
        shape[cache.axis] = 0
        feeds[cache.input] = np.zeros(shape, "f")
    for position, token in enumerate(clip["in0"]):
        if inputs["in1"].type.tensor_type.elem_type == onnx.TensorProto.INT64:
            feeds |= {"in1": np.ones((1, position + 1), int), "in2": np.array([[position]])}
        logits, *grown = evaluate(model, feeds | {"in0": token})
        feeds |= zip((cache.input for cache in caches), grown, strict=True)
        yield logits


def logits_of_result(result, clip, litter):
    record, feeds = result.report.decoder, dict(clip)
    first = result.head or result.model
    inputs = {value.name: value for part in (result.model, first) for value in part.graph.input}
    feeds |= {c.input: np.full(shape_of(inputs[c.input]), litter, "f") for c in record.caches}
    for position, token in enumerate(clip["in0"]):
        step = feeds | {"in0": token, record.position: np.array([position])}
        known = through([result.head, result.model, result.tail], step)
        for cache in record.caches:
            row = known[cache.output].squeeze(cache.axis)
            np.moveaxis(feeds[cache.input], cache.axis, 0)[position] = row
        yield known[result.report.verification.tensors[0].tensor]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("platform", ["rk3588", "rv1106"])
def test_fixed_cache_gives_the_originals_logits_whatever_its_unused_rows_hold(name, platform):
    model = DECODERS[name]()
    result = run(model, platform, max_length=LENGTH, host_head=platform == "rv1106")
    assert result.report.fits and result.report.decoder.sequence_error < 1e-4
    assert_sound(result.report)
    (clip,) = decoders.clips(model, 1, LENGTH)
    want = list(logits_of_original(model, clip, result.report.decoder.caches))
    for litter in (0, -3e38):
        assert_close(list(logits_of_result(result, clip, litter)), want)


def test_out_takes_whole_caches_and_the_position_and_gives_rows():
    model = decoders.decoder()
    result = run(model, "rk3588", max_length=LENGTH)
    graph = result.model.graph
    assert names(graph.input) == ["in0", "in3", "in4", "in5", "in6", "position"]
    assert names(graph.output) == names(model.graph.output)
    assert (shape_of(graph.input[1]), shape_of(graph.output[1])) == (
        [1, 2, LENGTH, 8],
        [1, 2, 1, 8],
    )
    assert result.report.decoder.followers == ["in1", "in2"]
    assert not run(result.model, "rk3588").report.rewrites


def test_norms_of_a_decoder_stay_on_the_npu(toolkit):
    result = run(decoders.decoder(), "rk3588", max_length=8, toolkit=toolkit.version)
    on_cpu = {layer.op for layer in assert_builds(toolkit, result).log.cpu_layers}
    assert on_cpu.isdisjoint(("Sqrt", "Div", "Pow", "ReduceMean"))


@pytest.mark.parametrize("model", [decoders.decoder, decoders.merged])
def test_decoder_without_the_option_is_told_what_to_pass(model, tmp_path, capsys):
    onnx.save(model(), path := tmp_path / "in.onnx")
    assert main([str(path), str(tmp_path / "out.onnx"), "-p", "rk3588"]) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert "is a decoder" in line and "--max-length" in line


def test_decoder_at_one_length_is_still_an_ordinary_model():
    result = run(decoders.decoder("learned"), "rk3588", input_shapes={"past": 3, "tokens": 1})
    assert result.report.fits and not result.report.decoder


@pytest.mark.parametrize(
    ("model", "length", "said"),
    [
        (partial(decoders.decoder, "learned"), 41, "does not reach"),
        (decoders.decoder, 2, "4 or more"),
        (lambda: sketch(lambda s: s.features(1, 8, 4, 4)), 8, "is for a decoder"),
        (decoders.at_offset, 9, "has 8 rows"),
    ],
)
def test_length_that_cannot_be_had_is_refused(model, length, said):
    with pytest.raises(UsageError, match=said):
        run(model(), "rk3588", max_length=length)


def test_cache_that_is_averaged_is_refused_and_not_miscomputed():
    def draw(s):
        whole = s.Concat(s.input(1, "past", 8), s.Tanh(s.input(1, 1, 8)), axis=1)
        return [s.Tanh(s.ReduceMean(whole, [1])), whole]

    with pytest.raises(VerificationError, match="some other way"):
        run(sketch(draw), "rk3588", max_length=LENGTH)


@pytest.mark.parametrize("platform", ["rk3588", "rv1106"])
def test_cache_that_is_written_at_an_offset_has_fixed_sizes(platform):
    model = decoders.at_offset()
    result = run(model, platform, host_head=platform == "rv1106")
    assert result.report.fits and "ScatterND" not in ops(result.model)
    feeds = {
        name: np.random.default_rng(0).normal(size=(1, 8, 16)).astype("f")
        for name in ("in2", "in3")
    }
    for offset in range(8):
        feeds |= {"in0": np.array([[5]]), "in1": np.array([offset])}
        known = through([result.head, result.model], feeds)
        assert_close([known[name] for name in names(model.graph.output)], evaluate(model, feeds))


def test_cache_that_is_written_at_an_offset_gives_rows_with_the_option():
    result = run(decoders.at_offset(), "rk3588", max_length=8)
    assert result.report.fits and result.report.decoder.position == "in1"
    assert shape_of(result.model.graph.output[1]) == [1, 1, 16]


@pytest.mark.parametrize("shapes", [{"sequence_length": 6}, {"in0": [1, 6]}])
def test_symbolic_size_is_fixed_wherever_it_occurs(shapes):
    graph = run(decoders.encoder(), "rk3588", input_shapes=shapes).model.graph
    assert [shape_of(value) for value in graph.input] == [[1, 6], [1, 6]]


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ({}, "--input-shape sequence_length=N"),
        ({"sequence_length": [2, 3]}, "one positive number"),
        ({"sequence_lenght": 6}, "sequence_length"),
    ],
)
def test_symbolic_size_is_named_in_the_error(shapes, said):
    with pytest.raises(UsageError, match=said):
        run(decoders.encoder(), "rk3588", input_shapes=shapes)


def sentences(count=6):
    ids = np.random.default_rng(0).integers(0, decoders.WORDS, (count, 1, 6))
    return [{"in0": e, "in1": (np.arange(6) <= n % 6).astype(int)[None]} for n, e in enumerate(ids)]


@pytest.mark.parametrize(("data", "lowest"), [(sentences(), -100), (None, -1e4)])
def test_mask_is_only_as_low_as_it_must_be_and_hides_as_well(data, lowest):
    model, shapes = decoders.encoder(), {"sequence_length": 6}
    result = run(model, "rv1106", input_shapes=shapes, host_head=True, data=data)
    for feeds in (*sentences(), sentences()[0] | {"in1": np.zeros((1, 6), int)}):
        known = through([result.head, result.model], feeds)
        assert min(known[name].min() for name in names(result.model.graph.input)) >= lowest
        assert_close([known[model.graph.output[0].name]], evaluate(model, feeds))
