"""ONNX's own operator tests, with every input but the first made constant."""

import functools
import re
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

from rknn_legalize import LegalizeError, VerificationError
from rknn_legalize.formats.opsets import _CONVERTERS, _MOVED
from rknn_legalize.ir.operators import schema_of
from rknn_legalize.passes import RULES
from sketches.judges.harness import assert_sound, run
from sketches.sketch import evaluate

EXPANDED = {"RotaryEmbedding", "AffineGrid"}
OPS = {op for rule in RULES.values() for op in rule.ops}.union(_CONVERTERS, _MOVED, EXPANDED)
ABOUT_THE_ORIGINAL = (
    "onnxruntime cannot load the original",
    "onnxruntime cannot run the original",
    "the original model gives NaN",
)
NO_CASES = {
    "Upsample",
    "Scatter",
    "SequenceAt",
    "SequenceLength",
    "ConcatFromSequence",
    "RMSNorm",
    "MishFormula",
    "GlobalLpPool",
}
# Its expected output counts what ceil_mode adds as padding; onnxruntime does not.
DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
if Version(onnx.__version__) < Version("1.24"):  # whose expected outputs were since corrected
    DISPUTED += "|attention_3d|attention_4d_gqa|resize_downsample_scales_.*_align_corners"
ONLY_WITH_NAN = {"Cast", "CastLike"}  # which verification refuses
OLDER = Version(onnxruntime.__version__) < Version("1.32") or Version(onnx.__version__) < Version(
    "1.24"
)


@functools.cache
def cases():
    # The cases of onnx 1.18 use np.bool, which the numpy beside the toolkit lacks.
    with warnings.catch_warnings(), mock.patch.dict(vars(np), bool=np.bool_):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def data_of(case):
    """The inputs and the expected outputs. Some cases store them as tensors."""
    return [
        [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays]
        for arrays in case.data_sets[0]
    ]


def is_plain(arrays):
    return all(
        isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "fiub" and a.dtype.isbuiltin == 1
        for a in arrays
    )


def frozen(case):
    (inputs, _), model = data_of(case), onnx.ModelProto()
    model.CopyFrom(case.model)
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[1:]
    # A case has its operator's own opset, which for Not is older than onnxruntime supports.
    opset, at_7 = model.opset_import[0], schema_of(model.graph.node[0].op_type, 7)
    if at_7 and at_7.since_version <= opset.version < 7:
        opset.version = 7
    return model, {model.graph.input[0].name: np.asarray(inputs[0])}


def agrees(got, want, case):
    loose = 2**-9 if any(array.dtype == np.float16 for array in want) else 1e-5
    return all(
        one.shape == other.shape
        and np.allclose(
            one,
            other,
            case.rtol,
            loose * np.abs(other[np.isfinite(other)].astype(float)).max(initial=1),
            True,
        )
        for one, other in zip(got, map(np.asarray, want), strict=True)
    )


def refusal_is_due(error):
    """Only a model with no form at opset 19, or that onnxruntime cannot judge, may be refused."""
    if isinstance(error, VerificationError):
        return str(error).startswith(ABOUT_THE_ORIGINAL)
    return "fault of rknn-legalize" not in str(error)


@pytest.mark.parametrize("platform", ["rv1103b", "rk3588"])
def test_no_written_model_differs_from_the_expected_outputs(platform):
    written = set()
    for case in cases():
        op, (inputs, outputs) = case.model.graph.node[0].op_type, data_of(case)
        if (
            op not in OPS
            or not inputs
            or not is_plain([*inputs, *outputs])
            or re.search("training|BFLOAT16", case.name)  # random; stored as integers
        ):
            continue
        model, feeds = frozen(case)
        try:
            result = run(model, platform, data=[feeds])
        except LegalizeError as error:
            assert refusal_is_due(error), (case.name, error)
            continue
        assert_sound(result.report)
        written.add(op)
        if not agrees(got := evaluate(result.model, feeds), outputs, case):
            # Where onnx and onnxruntime disagree on the original, we follow the latter.
            assert re.search(DISPUTED, case.name), case.name
            assert agrees(got, evaluate(model, feeds), case), case.name
    known = {
        op for op in OPS - NO_CASES - ONLY_WITH_NAN if schema_of(op, onnx.defs.onnx_opset_version())
    }
    assert len(known - written) <= (2 if OLDER else 0)  # older releases lack a few cases
