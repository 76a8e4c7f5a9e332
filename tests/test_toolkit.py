"""Reading the toolkit's log, and --confirm."""

import os
import tempfile
from pathlib import Path

import pytest

from rknn_legalize import ToolkitError, UsageError
from rknn_legalize.errors import VerificationError
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.search import repair
from rknn_legalize.search.undo import verified
from rknn_legalize.targets import TOOLKITS, Target
from rknn_legalize.toolkit import install
from rknn_legalize.toolkit.findings import symptoms
from rknn_legalize.toolkit.log import read_log
from rknn_legalize.toolkit.regions import Regions
from rknn_legalize.toolkit.runner import Build, Toolkit
from sketches.cases import CASES
from sketches.judges.harness import assert_close, built, candidate, diagnose, ops, run
from sketches.probes import traps
from sketches.probes.spellings import SPELLINGS
from sketches.sketch import evaluate, sketch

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


def test_builds_fail_alike_if_their_errors_differ_only_in_names_and_numbers():
    def of(error):
        return symptoms(Build("error", read_log(f"E RKNN: {error}")), Target.of("rk3588"))

    overflow = of("REGTASK: value 0x2cff exceeds 8191, name: conv1")
    assert overflow == of("REGTASK: value 0x2007 exceeds 255, name: pool")
    assert not overflow & of("illegal shape, name: conv1")


def test_install_takes_no_cuda_and_keeps_the_wheels_pins():
    declared = ["torch<=2.2.0,>=1.10.1", "opencv-python>=4.5", "protobuf==3.20.3"]
    assert install.requirements(declared, "x86_64")[0].endswith("+cpu")
    assert {declared[0], declared[2]} <= set(install.requirements(declared, "aarch64"))


def test_install_refuses_a_python_without_wheels_before_it_fetches(monkeypatch, tmp_path):
    monkeypatch.setattr(install, "PYTHONS", ((2, 7),))
    with pytest.raises(install.Unsupported, match="needs Python"):
        install.install(TOOLKITS[0], tmp_path / "toolkit")
    assert not os.listdir(tmp_path)


def test_release_defaults_to_the_installed_one(toolkit, monkeypatch):
    monkeypatch.setenv("RKNN_TOOLKIT_PYTHON", toolkit.python)
    assert run(EXAMPLE).report.toolkit == toolkit.version


def test_region_holds_a_node_that_reads_nothing():
    model = sketch(lambda s: s.Add(s.features(1, 8, 4, 4), s.RandomNormal(shape=[4], seed=1.0)))
    made = candidate(model, "rk3588", Plan()).rewritten
    regions = Regions(made.graph, made.main, compiler=None)
    part, inputs = regions.cut([node for node in regions.nodes if node.op != "Conv"])
    assert (ops(part.model), len(inputs)) == (["RandomNormal", "Reshape", "Add"], 1)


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


def overflowing(s):
    x = s.Tanh(s.features(1, 16, 39, 39))
    return s.conv(s.Tanh(s.MaxPool(x, kernel_shape=[13, 13], strides=[13, 13])), 16, 8)


UNPREDICTED = {"ignore": ["pool.kernel", "pool.stride"]}


def test_overflow_is_repaired_and_a_second_run_builds_nothing(confirm):
    first, second = (run(sketch(overflowing), **UNPREDICTED, **confirm) for _ in "ab")
    (made,) = first.report.repairs
    assert (first.report.fits, made.nodes, bool(made.cure)) == (True, ["maxpool2"], True)
    assert (second.report.builds, second.model) == (0, first.model)
    assert_close(evaluate(first.model), evaluate(sketch(overflowing)))


def test_refusal_is_repaired_by_search_alone(confirm):
    report = run(SPELLINGS["shifted-sum-as-output"](), ignore=["lay-out"], **confirm).report
    assert report.fits and "refused" in report.repairs[0].failure


def test_overflow_without_a_cure_is_traced_to_its_node(confirm):
    rules = [each.id for each in RULES.values() if "MaxPool" in (each.ops or ["MaxPool"])]
    result = run(sketch(overflowing), ignore=UNPREDICTED["ignore"] + rules, **confirm)
    assert [(each.id, each.node) for each in result.report.errors] == [
        ("toolkit.build", "maxpool2")
    ]
    assert ops(result.failing_region) == ["MaxPool"]
    assert "maxpool2" not in str(result.failing_region)


def test_cure_that_computes_something_else_is_passed_over(confirm, monkeypatch):
    def spoiled_once(candidate):
        monkeypatch.setattr(repair, "verified", verified)
        raise VerificationError("the outputs differ")

    monkeypatch.setattr(repair, "verified", spoiled_once)
    model = SPELLINGS["shifted-sum-as-output"]()
    report = run(model, ignore=["lay-out"], **confirm).report
    assert report.fits and report.repairs[-1].cure
    assert sum("but the outputs differ" in each for each in report.repairs[-1].tried) == 1


def test_search_stops_at_its_budget(confirm):
    report = run(sketch(overflowing), confirm_builds=2, **UNPREDICTED, **confirm).report
    assert not report.fits and any("--confirm-builds" in note for note in report.notes)


def test_optimizing_with_the_compiler_is_no_worse_than_the_original(confirm):
    report = run(CASES["deconv-by-phases optimized"].model(), optimize=True, **confirm).report
    assert report.compiled.cycles < report.compiled_before.cycles


def test_conflicting_release_is_a_usage_error(confirm, toolkit):
    other = next(each for each in TOOLKITS if each != toolkit.version)
    with pytest.raises(UsageError, match=f"has rknn-toolkit2 {toolkit.version}"):
        run(sketch(overflowing), toolkit=other, **confirm)


def test_cpu_layer_that_the_chip_lacks_is_named(confirm):
    model = sketch(lambda s: s.Sin(s.features(1, 8, 4, 4)))
    report = diagnose(model, ignore=["op.unsupported"], **confirm)
    assert [(each.op, each.node) for each in report.errors] == [("Sin", "sin1")]


def test_build_that_hangs_is_stopped(toolkit_python):
    with Toolkit(toolkit_python, timeout=1) as toolkit:
        assert built(toolkit, traps.TRAPS["high-map"](), Target.of("rk3576")).outcome == "timeout"
