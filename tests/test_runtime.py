"""The runtime library of RV110x: what is predicted of it and, with RKNN_SDK, what it does."""

import json
import shutil
from dataclasses import replace

import onnx
import pytest

from rknn_legalize import ToolkitError, UsageError, legalize
from rknn_legalize.cli import main
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.emulator.transcript import NativePort, Transcript
from rknn_legalize.targets import Target, runtimes
from sketches import tasks
from sketches.judges.harness import legalized, run
from sketches.probes import cpu_layers
from sketches.probes.traps import TRAPS
from sketches.sketch import sketch
from tests.programs import detector, fixed_point_maps, listener, maps, options_for
from tests.standin.board import HERE, Chip


def on_each_family(probes):
    return [(name, family) for name, probe in probes.items() for family in probe.families]


def normed():
    def draw(s):
        rows = s.Transpose(s.features(1, 32, 5, 7), perm=[0, 2, 3, 1])
        return s.LayerNormalization(rows, s.noise(32), s.noise(32), axis=-1, epsilon=1e-5)

    return sketch(draw)


def command(model, platform, folder, *options):
    onnx.save(model, folder / "in.onnx")
    paths = [folder / "in.onnx", folder / "out.onnx", "--report", folder / "report.json"]
    return main([*map(str, [*paths, *options]), "-p", platform])


@pytest.mark.parametrize("platform", ["rv1106", "rv1103b"])
@pytest.mark.parametrize("release", ["2.3.2", "2.5.0"])
def test_norm_divides_no_constant(platform, release):
    graph = legalized(normed(), platform, toolkit=release).model.graph
    (div,) = (node for node in graph.node if node.op_type == "Div")
    assert {each.name for each in graph.initializer}.isdisjoint(div.input)


def test_result_says_what_the_stock_runtime_lacks_and_what_the_cpu_costs():
    report = run(normed(), "rv1106").report
    assert [each for each in report.warnings if "1.6.0" in each and "Div" in each]
    assert report.cost_after.cpu_instructions == runtimes.cpu_instructions("Div", 35, "rv1106")
    plain = run(sketch(lambda s: s.features(1, 8, 4, 4)), "rv1106").report
    assert not plain.warnings and not plain.cost_after.cpu_instructions


@pytest.mark.parametrize(("name", "family"), on_each_family(cpu_layers.RUNNING))
def test_form_that_runs_is_known_by_the_log_alone(name, family, toolkit):
    probe, target = cpu_layers.RUNNING[name], Target.of(family, toolkit=toolkit.version)
    build = cpu_layers.build_of(probe, toolkit, target)
    assert probe.layer in [layer.op for layer in build.log.layers if layer.device == "CPU"]
    assert build.runs_on(target) and replace(build, transcript=None).runs_on(target)


@pytest.mark.parametrize(("name", "family"), on_each_family(cpu_layers.REFUSED))
def test_form_that_fails_is_known_by_the_log_alone(name, family, toolkit):
    probe, target = cpu_layers.REFUSED[name], Target.of(family, toolkit=toolkit.version)
    build = cpu_layers.build_of(probe, toolkit, target)
    assert build.outcome == "built" and not build.runs_on(target)
    assert replace(build, transcript=None).objections(target)


@pytest.mark.parametrize(("name", "family"), on_each_family(cpu_layers.RUNNING))
def test_library_computes_the_layer_to_half_a_step(name, family, toolkit, sdk, tmp_path):
    probe, target = cpu_layers.RUNNING[name], Target.of(family, toolkit=toolkit.version)
    build = cpu_layers.build_of(probe, toolkit, target)
    assert cpu_layers.error_in_steps(probe, build, toolkit, target, tmp_path) < 0.51


@pytest.mark.parametrize(
    ("model", "platform"),
    [
        (detector, "rv1106"),
        (detector, "rv1103b"),
        (listener, "rv1106"),
        (maps, "rv1106"),
        (maps, "rv1103b"),
        (fixed_point_maps, "rv1106"),
    ],
)
def test_stand_in_answers_as_the_library_does(model, platform, deployed, toolkit, sdk):
    (result, _), target = deployed(model, platform), Target.of(platform)
    emulator, chip = toolkit.emulator_for(target), Chip(result, toolkit)
    real = emulator.try_file(result.rknn, target).ports
    for port, theirs in zip(result.report.ports, real, strict=True):
        ours = chip.native(port)
        assert (ours.dtype, ours.layout, ours.shape) == (theirs.dtype, theirs.layout, theirs.shape)
        if ours.layout == "NC1HWC2" or (ours.layout, platform) == ("NHWC", "rv1106"):
            assert (ours.stored_bytes, ours.row_stride) == (theirs.stored_bytes, theirs.row_stride)
        if ours.dtype != "int16" and not port.pixels:
            assert (ours.scale, ours.zero_point) == pytest.approx((theirs.scale, theirs.zero_point))
    assert not emulator.try_selftest(result.board, result.name, target).errors


def test_deploy_asks_the_library_and_takes_its_figures(toolkit_python, sdk_folder, tmp_path):
    options = {"toolkit_python": toolkit_python, "sdk": sdk_folder, **options_for(maps)}
    report = legalize(maps(), "rv1106", deploy=tmp_path / "board", **options).report
    assert report.fits and report.runtime.version and report.runtime.ran_selftest
    assert report.runtime.pool_bytes > report.compiled.weight_bytes
    assert [port.layout for port in report.ports] == ["NC1HWC2", "NHWC", "NC1HWC2", "NC1HWC2"]


@pytest.mark.parametrize("asks", [False, True])
def test_what_the_runtime_rejects_is_repaired(asks, toolkit_python, request, tmp_path, capsys):
    options = ["--confirm", "--toolkit-python", toolkit_python, "--ignore", "div-of-planes"]
    options += ["--sdk", request.getfixturevalue("sdk_folder")] if asks else []
    assert command(TRAPS["div-of-planes"](), "rv1106", tmp_path, *options) == 0
    repairs = json.loads((tmp_path / "report.json").read_text())["repairs"]
    assert "div" in repairs[0]["failure"].lower() and all(each["cure"] for each in repairs)
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert ("was asked, and ran it" if asks else "was not asked") in last_line


def test_other_chips_runtime_cannot_be_asked(toolkit_python, tmp_path, capsys):
    options = ["--confirm", "--toolkit-python", toolkit_python, "--sdk", tmp_path]
    assert command(sketch(tasks.maps), "rk3588", tmp_path, *options) == 0
    assert "cannot be asked" in capsys.readouterr().out.splitlines()[-1]


def test_missing_part_of_the_sdk_is_named(tmp_path, capsys, monkeypatch):
    def message():
        assert command(normed(), "rv1106", tmp_path, "--sdk", tmp_path / "sdk") == 2
        return capsys.readouterr().err

    assert "is no folder" in message()
    (tmp_path / "sdk").mkdir()
    assert "has no rknn_api.h" in message()
    shutil.copy(HERE / "rknn_api.h", tmp_path / "sdk")
    assert "has no librknnmrt.so" in message()
    (tmp_path / "sdk/librknnmrt.so").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolkitError, match="apt-get install qemu-user gcc-arm-linux-gnueabihf"):
        Sdk.at(tmp_path / "sdk")


def test_transcript_keeps_complaints_and_gives_floats_no_scale():
    lines = [
        "version\t2.3.2 (abc@2025)",
        "port\toutput\tFP16\tNC1HWC2\tAFFINE\t8256\t13\t0\t0\t0\t1 3 1 172 8 ",
        "port\toutput\tINT16\tUNDEFINED\tDFP\t64\t0\t0\t0\t3\t1 7 ",
        "E RKNN: invalid rknn_device_sync params, fd: 4, size: 0, flags: 0x2",
        "E RKNN: unsupport cpu Min op, op name: Min:a in current, please try updating",
    ]
    assert Transcript.read("\n".join(lines)) == Transcript(
        ["unsupport cpu Min op, op name: Min:a"],
        "2.3.2",
        [
            NativePort("output", "float16", "NC1HWC2", [1, 3, 1, 172, 8], 8256, 13, None, None),
            NativePort("output", "int16", "UNDEFINED", [1, 7], 64, 0, 0.125, 0),
        ],
    )


@pytest.mark.parametrize("chip", ["rk1820", "RK1828", "rk3572"])
def test_chip_of_another_toolkit_is_told_so(chip):
    with pytest.raises(UsageError, match="needs RKNN3"):
        Target.of(chip)
