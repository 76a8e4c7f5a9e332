"""--deploy: the folder, and its C against a stand-in for the runtime."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from rknn_legalize import UsageError, legalize
from rknn_legalize.cli import main
from sketches import tasks
from sketches.sketch import evaluate, sketch
from tests.standin.board import HERE, STRICT, Chip, compiled, run_on_board

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is absent")
AWKWARD = 'a */ "b"\\\n??/ %s """'


def detector():
    model = sketch(tasks.detector)
    model.graph.output[0].name = model.graph.node[-1].output[0] = AWKWARD
    return model


def listener():
    return sketch(tasks.listener)


def reader():
    def draw(s):
        x = s.Relu(s.conv(s.input(1, 3, 8, "W"), 3, 16, (8, 2), strides=[1, 2]))
        return s.Softmax(s.Transpose(s.Squeeze(s.conv(x, 16, 7), [2]), perm=[0, 2, 1]), axis=2)

    model = sketch(draw, typed=False)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [1, "T", 7]))
    return model


def options_for(model):
    if model is listener:
        clip = np.random.default_rng(0).normal(size=(60, 1, 64)).astype("f")
        states = {"in1": listener().graph.output[1].name}
        return {"data": [{"in0": window} for window in clip], "states": states}
    if model is reader:
        shapes = {"in0": [[1, 3, 8, width] for width in (16, 40)]}
        return {"data": tasks.pictures(10, 8, 40), "std": 255, "input_shapes": shapes}
    return {"data": tasks.pictures(), "std": 255}


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, toolkit_python):
    @functools.cache
    def deploy(model, platform):
        folder = tmp_path_factory.mktemp("deployed")
        onnx.save(model(), path := folder / f"{model.__name__}.onnx")
        options = options_for(model) | {"toolkit_python": toolkit_python}
        result = legalize(path, platform, deploy=folder / "board", **options)
        assert result.report.fits, result.report.errors
        return result, folder / "board"

    return deploy


def selftest(result, folder, headers=HERE):
    sources = [folder / "selftest.c", folder / f"{result.name}.c"]
    program = compiled(sources, folder.parent / "selftest", headers)
    return [program, folder / f"{result.name}.rknn", folder / "selftest.bin"]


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


def test_output_of_a_cpu_layer_is_reported_in_planes(deployed):
    result, _ = deployed(detector, "rv1103b")
    assert result.report.compiled.cpu_layers
    outputs = [port for port in result.report.ports if port.role == "output"]
    assert [port.layout for port in outputs] == ["NCHW", "NC1HWC2"]


def test_selftest_notices_a_board_that_computes_something_else(deployed, toolkit):
    class Mirrored(Chip):
        def run(self, data):
            super().run(data)
            self.answers = {name: array[..., ::-1] for name, array in self.answers.items()}

    result, folder = deployed(detector, "rv1106")
    outcome = run_on_board(selftest(result, folder), [result], toolkit, chip=Mirrored)
    assert outcome.status == 1 and "DIFFERENT" in outcome.output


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
        assert (build / "selftest").read_bytes().startswith(b"\x7fELF")


@pytest.mark.skipif("RKNN_SDK" not in os.environ, reason="RKNN_SDK names no copy of the SDK")
@pytest.mark.parametrize(("model", "platform"), [(detector, "rv1106"), (reader, "rk3588")])
def test_c_works_with_the_vendors_header(model, platform, deployed, toolkit):
    header = next(Path(os.environ["RKNN_SDK"]).rglob("rknn_api.h"))
    result, folder = deployed(model, platform)
    assert run_on_board(selftest(result, folder, header.parent), [result], toolkit).status == 0


@pytest.mark.parametrize(("model", "platform"), [(reader, "rk3588"), (listener, "rk3566")])
def test_python_module_gives_the_simulators_answers(
    model, platform, deployed, toolkit, monkeypatch
):
    result, folder = deployed(model, platform)

    class Lite:
        load_rknn = init_runtime = release = staticmethod(lambda *path: 0)

        def inference(self, inputs):
            recipe = result.program.recipe
            toolkit.start_simulator(recipe)
            arrays = (x.transpose(0, 3, 1, 2).astype("f") if x.ndim == 4 else x for x in inputs)
            return list(toolkit.simulate(dict(zip(recipe.inputs, arrays, strict=True))).values())

    monkeypatch.setitem(sys.modules, "rknnlite.api", types.SimpleNamespace(RKNNLite=Lite))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("generated", folder / f"{result.name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    given, states = options_for(model)["data"][0]["in0"], result.program.states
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
