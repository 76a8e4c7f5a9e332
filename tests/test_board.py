"""--deploy: the folder, and its C against a stand-in for the runtime."""

import ast
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile

from rknn_legalize import UsageError, legalize
from rknn_legalize.cli import main
from sketches import tasks
from sketches.sketch import evaluate, sketch
from tests.programs import (
    AWKWARD,
    detector,
    fixed_point_maps,
    listener,
    maps,
    options_for,
    python_module,
    reader,
    selftest,
    sentry,
)
from tests.standin.board import HERE, STRICT, Chip, compiled, run_on_board

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is absent")


def lowest_decibels(outcome):
    lines = [line for line in outcome.output.splitlines() if " dB against" in line]
    return min(float(line.partition(" dB against")[0].split()[-1]) for line in lines)


class Remembering(Chip):
    """Asks the simulator once for each input."""

    known = {}

    def run(self, data):
        key = self.program.recipe.fingerprint, *(each.tobytes() for each in self.feeds.values())
        if key not in self.known:
            super().run(data)
            self.known[key] = self.answers
        self.answers = self.known[key]


@pytest.mark.parametrize(
    ("model", "platform"),
    [
        (detector, "rv1103b"),
        (detector, "rv1106"),
        (detector, "rk2118"),
        (detector, "rk3588"),
        (listener, "rv1106"),
        (listener, "rk3566"),
        (reader, "rk3588"),
        (maps, "rv1103b"),
        (maps, "rv1106"),
        (maps, "rk2118"),
        (maps, "rk3588"),
        (fixed_point_maps, "rv1106"),
    ],
)
def test_c_gives_the_simulators_answers_and_reports_each_failure(
    model, platform, deployed, toolkit
):
    result, folder = deployed(model, platform)
    command = selftest(result, folder)
    passed = run_on_board(command, [result], toolkit, chip=Remembering)
    assert passed.status == 0 and "PASSED" in passed.output and "runtime stand-in" in passed.output
    assert lowest_decibels(passed) > 55
    early, late = range(passed.calls.index("run") + 8), range(len(passed.calls))[-6:]
    for failing in sorted({*early, *late} & set(range(len(passed.calls)))):
        failed = run_on_board(command, [result], toolkit, failing, Remembering)
        assert failed.status == 2 and "FAILED" in failed.output, passed.calls[failing]


@pytest.mark.parametrize(
    ("model", "platform", "right", "wrong"),
    [
        (maps, "rk3588", "to[column * rows + row]", "to[row * columns + column]"),
        (maps, "rv1106", "(plane + unit - 1) / unit * unit", "plane + 0 * unit"),
        (maps, "rv1106", "attr->w_stride ? attr->w_stride : port->width", "port->width"),
        (fixed_point_maps, "rv1106", "((const int16_t *)memory)", "((const int8_t *)memory)"),
        (fixed_point_maps, "rv1106", "ldexpf(1, -attr->fl)", "ldexpf(2, -attr->fl)"),
    ],
)
def test_selftest_fails_once_the_c_misreads_a_port(
    model, platform, right, wrong, deployed, toolkit, tmp_path
):
    result, folder = deployed(model, platform)
    source = shutil.copytree(folder, tmp_path / "board") / f"{result.name}.c"
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    outcome = run_on_board(selftest(result, source.parent), [result], toolkit)
    assert outcome.status == 1 and "DIFFERENT" in outcome.output


def test_failure_to_open_names_the_port_and_the_reason(deployed, toolkit):
    class Unscaled(Chip):
        def native(self, port):
            native = super().native(port)
            return replace(native, scale=-1) if (port.role, port.index) == ("input", 1) else native

    result, folder = deployed(maps, "rv1106")
    outcome = run_on_board(selftest(result, folder), [result], toolkit, chip=Unscaled)
    assert outcome.status == 2 and 'port "in1": its scale is not positive' in outcome.output


def test_float16_chip_gets_no_bytes(deployed):
    result, _ = deployed(detector, "rk2118")
    assert [(port.dtype, port.pixels) for port in result.report.ports[:1]] == [("float16", False)]


def test_python_module_suits_python_3_7(deployed):
    tree = ast.parse(
        (deployed(reader, "rk3588")[1] / "reader.py").read_text(), feature_version=(3, 7)
    )
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.BitOr)]


def test_output_of_a_cpu_layer_is_reported_in_planes(toolkit_python):
    def draw(s):
        x = s.features(1, 16, 6, 12)
        return [s.Div(x, s.Softplus(x)), s.conv(x, 16, 8)]

    report = legalize(sketch(draw), "rv1103b", confirm=True, toolkit_python=toolkit_python).report
    assert report.compiled.cpu_layers
    outputs = [port for port in report.ports if port.role == "output"]
    assert [port.layout for port in outputs] == ["NCHW", "NC1HWC2"]


def test_selftest_notices_a_board_that_computes_something_else(deployed, toolkit):
    class Mirrored(Chip):
        def run(self, data):
            super().run(data)
            self.answers = {name: array[..., ::-1] for name, array in self.answers.items()}

    result, folder = deployed(detector, "rv1106")
    outcome = run_on_board(selftest(result, folder), [result], toolkit, chip=Mirrored)
    assert outcome.status == 1 and "DIFFERENT" in outcome.output


class Deaf(Chip):
    """It gets no input."""

    def run(self, data):
        self.feeds = {name: np.zeros_like(array) for name, array in self.feeds.items()}
        super().run(data)


class OneStepOff(Chip):
    def run(self, data):
        super().run(data)
        port = self.ports[1][0]
        answer = self.answers[port.name] = self.answers[port.name].copy()
        answer.flat[answer.argmax()] -= port.scale


@pytest.mark.parametrize("model", [detector, listener, sentry])
@pytest.mark.parametrize(("chip", "status"), [(Deaf, 1), (OneStepOff, 0)])
def test_selftest_tells_no_input_from_other_rounding(model, chip, status, deployed, toolkit):
    result, folder = deployed(model, "rv1106")
    assert run_on_board(selftest(result, folder), [result], toolkit, chip=chip).status == status


def test_second_model_is_refused_a_folder_before_the_work(deployed, toolkit_python):
    (_, folder), steps = deployed(detector, "rv1106"), []
    options = {"toolkit_python": toolkit_python, "progress": steps.append, **options_for(maps)}
    with pytest.raises(UsageError, match="another model.*detector.rknn"):
        legalize(maps(), "rv1106", deploy=folder, **options)
    assert (folder / "detector.rknn").exists() and "Rewriting" not in steps


def test_decoding_moves_to_the_host_and_the_answers_are_the_models(deployed):
    result, _ = deployed(detector, "rv1106")
    assert [part.role for part in result.report.host_parts] == ["tail"]
    assert result.report.search.met and not result.report.compiled.cpu_layers
    feeds = tasks.pictures(11)[-1]
    with result.simulator() as run:
        got, (want,) = run(feeds)[AWKWARD], evaluate(detector(), feeds)
    np.testing.assert_allclose(got, want, rtol=0.05)


def test_two_models_link_into_one_program_and_refuse_each_others_file(deployed, toolkit, tmp_path):
    (first, one), (second, other) = deployed(detector, "rv1106"), deployed(listener, "rv1106")
    (source := tmp_path / "main.c").write_text(
        f"""#include "{one}/detector.h"
        #include "{other}/listener.h"
        int main(void) {{
          static float window[LISTENER_IN0_COUNT] = {{1}}, a[3], b[3], c[3];
          struct detector *eye;
          struct listener *ear;
          if (detector_open(&eye, "{other}/listener.rknn") != DETECTOR_WRONG_FILE || eye) return 1;
          if (detector_open(&eye, "{one}/detector.rknn")) return 2;
          if (listener_open(&ear, "{other}/listener.rknn")) return 3;
          if (listener_run(ear, window, a) || listener_run(ear, window, b)) return 4;
          listener_reset(ear);
          if (listener_run(ear, window, c) || a[0] == b[0] || a[0] != c[0]) return 5;
          return detector_close(eye) || listener_close(ear);
        }}
        """
    )
    program = compiled([source, one / "detector.c", other / "listener.c"], tmp_path / "both")
    assert run_on_board([program], [first, second], toolkit).status == 0


@pytest.mark.parametrize("compiler", ["arm-linux-gnueabihf-gcc", "aarch64-linux-gnu-gcc"])
def test_cmake_cross_compiles(compiler, deployed, tmp_path):
    if not (shutil.which(compiler) and shutil.which("cmake")):
        pytest.skip(f"{compiler} or cmake is absent")
    shutil.copytree(HERE, tmp_path / "include")
    (tmp_path / "lib").mkdir()
    for platform, library in (("rv1106", "rknnmrt"), ("rk3588", "rknnrt")):
        shared = [
            f"-I{HERE}",
            HERE / "runtime.c",
            "-shared",
            "-fPIC",
            "-o",
            tmp_path / f"lib/lib{library}.so",
        ]
        subprocess.run([compiler, *shared], check=True)
        settings = [f"-DRKNN_SDK={tmp_path}", f"-DCMAKE_C_COMPILER={compiler}"]
        settings.append(f"-DCMAKE_C_FLAGS={' '.join(STRICT)}")
        folder, build = deployed(detector, platform)[1], tmp_path / platform
        subprocess.run(["cmake", "-S", folder, "-B", build, *settings], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        assert (build / f"lib/lib{library}.so").is_file()
        readelf = [compiler.replace("gcc", "readelf"), "-d", build / "selftest"]
        dynamic = subprocess.run(readelf, check=True, capture_output=True, text=True).stdout
        assert "rpath: [$ORIGIN/lib]" in dynamic and str(tmp_path) not in dynamic


@pytest.mark.parametrize(("model", "platform"), [(detector, "rv1106"), (reader, "rk3588")])
def test_c_works_with_the_vendors_header(model, platform, deployed, toolkit, sdk):
    result, folder = deployed(model, platform)
    assert run_on_board(selftest(result, folder, sdk.header.parent), [result], toolkit).status == 0


@pytest.mark.parametrize(("model", "platform"), [(reader, "rk3588"), (listener, "rk3566")])
def test_python_module_gives_the_simulators_answers(
    model, platform, deployed, toolkit, monkeypatch
):
    result, folder = deployed(model, platform)
    module = python_module(result, folder, toolkit, monkeypatch)
    given, states = options_for(model)["data"][0]["in0"], result.program.feedback.states
    feeds = {"in0": given} | {name: np.zeros((1, 24), "f") for name in states}
    with module.Model() as on_board, result.simulator() as run:
        (got,) = on_board.run(given if states else np.rint(given * 255).transpose(0, 2, 3, 1))
        np.testing.assert_allclose(got, next(iter(run(feeds).values())), atol=1e-6)


def test_folder_keeps_the_users_files(toolkit_python, tmp_path):
    folder = tmp_path / "board"
    options = {"deploy": folder, "toolkit_python": toolkit_python, **options_for(detector)}
    assert not legalize(detector(), "rv1106", memory="1K", **options).report.fits
    assert not folder.exists()
    folder.mkdir()
    (folder / "main.c").write_text("mine")
    for _ in range(2):
        legalize(detector(), "rv1106", **options)
    (folder / "model.c").write_text("changed")
    with pytest.raises(UsageError, match="model.c would be replaced"):
        legalize(detector(), "rv1106", **options)
    assert [(folder / name).read_text() for name in ("main.c", "model.c")] == ["mine", "changed"]


def test_wav_files_of_any_width_deploy_and_other_rates_are_named(toolkit_python, tmp_path, capsys):
    onnx.save(model := listener(), path := tmp_path / "in.onnx")
    (sounds := tmp_path / "sounds").mkdir()
    clip = np.random.default_rng(0).uniform(-0.9, 0.9, (640, 2))
    for width in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT"):
        soundfile.write(sounds / f"{width}.WAV", clip, 16000, width, format="WAV")
    command = [str(path), "-p", "rv1106", "--data", str(sounds), "--deploy", str(tmp_path / "out")]
    command += ["--hop", "32", "--toolkit-python", toolkit_python]
    assert main(command) == 2
    assert (pair := f"--state in1={model.graph.output[1].name}") in capsys.readouterr().err
    assert main(command + pair.split()) == 0
    assert "76 samples" in capsys.readouterr().out
    soundfile.write(sounds / "slow.wav", clip, 8000)
    assert main(command + pair.split()) == 2
    assert "slow.wav" in capsys.readouterr().err
