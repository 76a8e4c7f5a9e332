"""Reading the toolkit's log, and --confirm."""

import os
import tempfile
from pathlib import Path

import onnx
import pytest

from rknn_legalize import ToolkitError
from rknn_legalize.toolkit.log import read_log
from rknn_legalize.toolkit.runner import Toolkit
from sketches.harness import diagnose, run
from sketches.sketch import feeds_for, sketch

EXAMPLE = Path(__file__).parent.parent / "examples" / "model.onnx"
ROWS = [
    "Network Layer Information Table",
    r"0    InputOperator  INT8  CPU  \                   (1,8,4,4)  0/0/0       0  InputOperator:x",
    "1    ConvRelu       INT8  NPU  (1,8,4,4),(8,8,1,1) (1,8,4,4)  70/128/128  0%  1  Conv:a b",
    "2    Sin            INT8  CPU  (1,8,4,4)           (1,8,4,4)  0/0/0       1",
    "3    Reshape        INT8  CPU  (1,8,4,4),(2)       (1,128)    0/0/0       1  Reshape:r",
    r"4    OutputOperator INT8  CPU  (1,128)             \          0/0/0  0  OutputOperator:y",
    "Total Weight Memory Size: 1.5KB",
]


def log_of(rows):
    return "\n".join(f"D RKNN: [10:00:00.000] {row}" for row in rows)


def test_log_is_read():
    log = read_log(
        "E RKNN: Unkown op target: 0\n\033[31mE\033[0m RKNN: REGTASK: too wide\n" + log_of(ROWS)
    )
    assert [(layer.op, layer.cycles, layer.name) for layer in log.layers][0] == (
        "ConvRelu",
        128,
        "a b",
    )
    assert [layer.op for layer in log.cpu_layers] == ["Sin"]
    assert (log.errors, log.weight_bytes) == (["E RKNN: REGTASK: too wide"], 1536)


@pytest.mark.parametrize("row", [3, 5])
def test_row_that_is_not_understood_is_an_error(row):
    with pytest.raises(ToolkitError, match="not understood"):
        read_log(log_of([*ROWS[:row], ROWS[row].replace("CPU", "DSP"), *ROWS[row + 1 :]]))


@pytest.fixture
def confirm(toolkit_python):
    return {"confirm": True, "toolkit_python": toolkit_python}


def test_example_fails_alone_and_builds_once_legalized(confirm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run(sketch(lambda s: s.features(1, 8, 4, 4)))  # the shared runtime has a folder of its own
    before = set(os.listdir())
    report = run(EXAMPLE, **confirm).report
    assert (report.compiled_before.outcome, report.compiled.outcome) == ("error", "built")
    assert report.fits
    assert report.compiled.file_bytes > report.compiled.weight_bytes > 0
    assert set(os.listdir()) == before


def test_overflow_is_traced_to_its_node(confirm):
    def draw(s):
        x = s.Tanh(s.features(1, 16, 39, 39))
        return s.conv(s.Tanh(s.MaxPool(x, kernel_shape=[13, 13], strides=[13, 13])), 16, 8)

    report = run(sketch(draw), ignore=["pool.kernel", "pool.stride"], **confirm).report
    assert [(each.id, each.node) for each in report.errors] == [("toolkit.build", "maxpool2")]


def test_cpu_layer_that_the_chip_lacks_is_named(confirm):
    model = sketch(lambda s: s.Sin(s.features(1, 8, 4, 4)))
    report = diagnose(model, ignore=["op.unsupported"], **confirm)
    assert [(each.op, each.node) for each in report.errors] == [("Sin", "sin1")]


def test_build_that_hangs_is_stopped(toolkit_python, tmp_path):
    model = sketch(lambda s: s.features(1, 16, 1))  # its optimizer never finishes with this
    onnx.save(model, path := tmp_path / "model.onnx")
    with Toolkit(toolkit_python, timeout=1) as toolkit:
        assert toolkit.build(path, "rv1103b", [feeds_for(model)]).outcome == "timeout"
