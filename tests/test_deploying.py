"""From pictures to files for the board: --data, --rknn, --memory and host parts in C."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from rknn_legalize import Options, UsageError
from rknn_legalize.cli import main
from rknn_legalize.flow.job import Job
from sketches.cases import CASES
from sketches.judges.harness import assert_close, run, shared_runtime, through
from sketches.parts import stage
from sketches.sketch import evaluate, feeds_for, sketch

NCHW, NHWC = (
    sketch(lambda s, shape=shape: s.Relu(s.input(*shape)))
    for shape in ((1, 3, 8, 12), (1, 8, 12, 3))
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()


def samples(model=NCHW, data="pictures", **options):
    return [
        each["in0"]
        for each in Job.load(model, Options(data=data, **options), shared_runtime()).samples
    ]


def test_folder_of_pictures_of_every_kind_with_strays():
    Image.new("RGB", (50, 31), (200, 100, 0)).save("pictures/a b.JPG", quality=100)
    Image.new("RGBA", (5, 90), (200, 100, 0, 9)).save("pictures/b.png")
    Image.new("L", (7, 7), 77).save("pictures/c.PNG")
    Image.fromarray(np.full((4, 4), 77 * 257, np.uint16)).save("pictures/d.png")
    for stray in ("notes.txt", "Thumbs.db", "._a.jpg"):
        Path("pictures", stray).write_text("x")
    np.savez("pictures/labels.npz", labels=[1, 2])
    colours = [each[0, :, 4, 6] for each in samples(mean=[100, 50, 0], std=2)]
    np.testing.assert_allclose(colours, [[50, 25, 0]] * 2 + [[-11.5, 13.5, 38.5]] * 2, atol=1)


def test_orientation_order_layout_and_letterbox():
    picture, exif = Image.new("RGB", (8, 12), (255, 0, 0)), Image.Exif()
    picture.paste((0, 0, 255), (0, 0, 8, 6))
    exif[0x0112] = 6  # its top is to be shown on the right
    picture.save("pictures/turned.png", exif=exif)
    assert samples()[0][0, :, 0, -1].tolist() == [0, 0, 255]
    assert samples(NHWC, bgr=True)[0][0, 0, -1].tolist() == [255, 0, 0]
    Image.new("RGB", (12, 4), (9, 9, 9)).save("pictures/turned.png")
    assert samples(letterbox=True)[0][0, 0, :, 0].tolist() == [114] * 2 + [9] * 4 + [114] * 2


def test_arrays_stacks_and_the_toolkits_list():
    stack = np.arange(4 * 288, dtype="f").reshape(4, 3, 8, 12)
    np.save("pictures/stack.npy", stack)
    np.savez("stack.npz", in0=stack[:, None])
    for data in ("pictures", "stack.npz"):
        assert np.array_equal(np.concatenate(samples(data=data)), stack)
    np.save("pictures/one.npy", stack[:1])
    Image.new("RGB", (3, 3), (4, 4, 4)).save("pictures/two 2.png")
    Path("pictures/dataset.txt").write_text("\ufeffone.npy\r\n\r\n./two 2.png\r\n", "utf-8")
    first, second = samples(data="pictures/dataset.txt", std=2)
    assert np.array_equal(first, stack[:1] / 2) and (second == 2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "cannot read the picture pictures/a.jpg"), ({"std": [1, 0, 1]}, "--std")],
)
def test_bad_data_is_named(options, message):
    Path("pictures/a.jpg").write_text("not a picture")
    with pytest.raises(UsageError, match=message):
        samples(**options)


def classifier(s, channels_last=False):
    x = (
        s.Transpose(s.input(1, 32, 32, 3), perm=[0, 3, 1, 2])
        if channels_last
        else s.input(1, 3, 32, 32)
    )
    x = s.Relu(s.conv(x, 3, 16, (3, 3), strides=[2, 2]))
    return s.Gemm(s.Flatten(s.GlobalAveragePool(x)), s.noise(5, 16), transB=1)


def draw_pictures():
    for index, colour in enumerate(np.random.default_rng(0).integers(0, 256, (7, 3)).tolist()):
        Image.new("RGB", (40 + index, 30), tuple(colour)).save(f"pictures/{index}.jpg")


def readme_command(marker):
    text = (Path(__file__).parent.parent / "README.md").read_text("utf-8").replace("\\\n", " ")
    return next(
        line for line in text.splitlines() if line.startswith("rknn-legalize") and marker in line
    ).split()[1:]


@pytest.mark.parametrize("channels_last", [False, True])
def test_readme_takes_a_classifier_to_an_rknn_file(
    channels_last, toolkit_python, monkeypatch, capsys
):
    monkeypatch.setenv("RKNN_TOOLKIT_PYTHON", toolkit_python)
    onnx.save(sketch(lambda s: classifier(s, channels_last)), "resnet18.onnx")
    draw_pictures()
    assert main(readme_command("resnet18.rknn")) == 0
    out = capsys.readouterr().out
    assert Path("resnet18.rknn").read_bytes().startswith(b"RKNN")
    assert "1x32x32x3  NHWC" in out and "uint8 RGB pixels" in out
    assert "7 samples read" in out and "2-D" not in out
    assert "was confirmed" in out.splitlines()[-1]


def test_detectors_scores_are_split_off_in_the_rknn_file(toolkit_python, monkeypatch, capsys):
    monkeypatch.setenv("RKNN_TOOLKIT_PYTHON", toolkit_python)
    head = CASES["decode-boxes-per-scale"].draw
    onnx.save(sketch(lambda s: head(s, s.conv(s.input(1, 3, 12, 20), 3, 16))), "yolov8n.onnx")
    draw_pictures()
    command = "yolov8n.onnx legal.onnx -p rv1106 --data pictures --std 255 --letterbox"
    assert main([*command.split(), "--split-outputs", "--rknn", "yolov8n.rknn"]) == 0
    assert Path("yolov8n.rknn").exists() and "(scores)" in capsys.readouterr().out


@pytest.mark.parametrize("example", ["detector", "listener"])
def test_readme_deploys_its_example(example, toolkit_python, monkeypatch):
    monkeypatch.setenv("RKNN_TOOLKIT_PYTHON", toolkit_python)
    script = Path(__file__).parent.parent / "examples" / f"{example}.py"
    subprocess.run([sys.executable, script], check=True)
    assert main(readme_command(f"{example}.onnx")) == 0
    report = json.loads(Path(f"{example}_board", "report.json").read_text())
    assert report["search"]["met"] and not report["compiled"]["cpu_layers"]


def test_linked_class_folders_are_read_whatever_lies_beside_them():
    for name in ("elsewhere", "pictures/cats"):
        Path(name).mkdir()
        for index in range(3):
            Image.new("RGB", (9, 9), (index, 0, 0)).save(f"{name}/{index}.png")
    Path("pictures/dogs").symlink_to(Path("elsewhere").resolve())
    np.save("pictures/labels.npy", np.arange(6))
    read = run(NCHW, data="pictures").report.data
    assert (read.samples, read.passed_over) == (6, 1)


def test_pictures_are_resized_without_antialiasing_as_by_the_toolkit():
    stripes = np.zeros((24, 36, 3), np.uint8)
    stripes[:, 1::3] = 240
    Image.fromarray(stripes).save("pictures/stripes.png")
    assert (samples()[0] == 240).all()


def test_mean_and_std_go_to_the_picture_alone():
    model = sketch(lambda s: s.Mul(s.input(1, 3, 8, 8), s.input(1, 3, 8, 8)))
    levels = np.random.default_rng(0).integers(0, 256, (4, 1, 3, 8, 8))
    np.savez("told.npz", in0=levels.astype(np.uint8), in1=levels / 255)
    job = Job.load(model, Options(data="told.npz", std=255), shared_runtime())
    assert list(job.pixels) == ["in0"]
    assert_close([job.samples[0]["in0"]], [job.samples[0]["in1"]])
    np.savez("alike.npz", in0=levels / 255, in1=levels / 255)
    with pytest.raises(UsageError, match="unclear which"):
        run(model, data="alike.npz", std=255)


def test_scale_of_an_output_is_the_step_of_the_simulator(toolkit_python):
    model = sketch(lambda s: s.Sigmoid(s.Sub(s.Mul(s.features(1, 8, 16, 16), 0.3), 2.0)))
    data = [feeds_for(model, seed) for seed in range(6)]
    result = run(model, "rv1106", data=data, rknn=True, toolkit_python=toolkit_python)
    with result.simulator() as simulated:
        (values,) = simulated(data[0]).values()
    port = result.report.ports[-1]
    levels = values / port.scale + port.zero_point
    assert np.abs(levels - np.rint(levels)).max() < 0.01 and np.ptp(levels) < 256
    assert port.layout == "NC1HWC2"


def test_scores_are_found_behind_joined_and_reshaped_levels():
    def level(s, side):
        rows = s.Sigmoid(s.Transpose(s.features(1, 7, side, side), perm=[0, 2, 3, 1]))
        boxes, scores = (s.Slice(rows, [start], [stop], [3]) for start, stop in ((0, 4), (4, 7)))
        return s.Reshape(s.Concat(s.Mul(boxes, 640.0), scores, axis=3), [1, -1, 7])

    model = sketch(lambda s: s.Concat(level(s, 8), level(s, 4), axis=1))
    (boxes, scores), (want,) = evaluate(run(model, split_outputs=True).model), evaluate(model)
    assert_close([boxes, scores], [want[..., :4], want[..., 4:]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.rknn"], "--rknn x.rknn"),
        (["out.onnx", "--memory", "lots"], "like 24M"),
        (["out.onnx", "--toolkit", "1.6"], "2.3.2"),
    ],
)
def test_usage_errors_show_the_way(arguments, message, capsys):
    onnx.save(NCHW, "in.onnx")
    assert main(["in.onnx", *arguments, "-p", "rv1106"]) == 2
    assert message in capsys.readouterr().err


def test_rknn_is_not_calibrated_on_noise_unasked_nor_written_for_a_misfit(toolkit_python):
    onnx.save(sketch(lambda s: s.Sin(s.features(1, 8, 4, 4))), "in.onnx")
    command = [
        "in.onnx",
        "out.onnx",
        "-p",
        "rv1106",
        "--rknn",
        "x.rknn",
        "--toolkit-python",
        toolkit_python,
    ]
    assert main(command) == 2
    assert main([*command, "--calibrate-on-noise", "--best-effort"]) == 1
    assert Path("out.onnx").exists() and not Path("x.rknn").exists()


LARGE = sketch(lambda s: stage(s, s.conv(s.input(1, 3, 640, 640), 3, 16)))


def test_model_past_the_pool_is_warned_of_and_fits_in_strips():
    (warning,) = run(LARGE, "rv1103").report.warnings
    assert "pool of 24 MB" in warning and '"relu2.0"' in warning
    report = run(LARGE, "rv1103", memory="24M").report
    assert report.fits and report.cost_after.memory_bytes < 24 << 20
    assert [each.id for each in run(LARGE, "rv1103", memory="1M").report.errors] == ["model.memory"]


def test_compiler_agrees_that_strips_need_less(toolkit_python):
    report = run(LARGE, "rv1103", memory="16M", confirm=True, toolkit_python=toolkit_python).report
    assert report.fits
    assert report.compiled.memory_bytes < 16 << 20 < report.compiled_before.memory_bytes


def test_what_inputs_and_outputs_cut_away_is_written_with_its_dynamic_shapes():
    model = sketch(lambda s: s.Sin(s.Relu(s.conv(s.Floor(s.input(1, 8, "T")), 8, 8, [1]))))
    cut = {"inputs": ["floor0.0"], "outputs": ["relu2.0"], "input_shapes": {"floor0.0": [1, 8, 5]}}
    result, feeds = (
        run(model, host_head=True, host_tail=True, **cut),
        {"in0": np.ones((1, 8, 5), "f")},
    )
    assert_close(
        [through([result.head, result.model, result.tail], feeds)["sin3.0"]], evaluate(model, feeds)
    )
    assert evaluate(result.head, {"in0": np.ones((1, 8, 77), "f")})[0].shape == (1, 8, 77)


def test_head_and_tail_in_c_link_together_and_keep_names_as_text(capsys):
    if not shutil.which("gcc"):
        pytest.skip("gcc is absent")
    model = sketch(lambda s: s.LogSoftmax(s.conv(s.Sin(s.input(1, 8, 4, 4)), 8, 8), axis=1))
    model.doc_string = model.graph.name = model.graph.node[-1].name = "*/ int intruder; /*"
    model.graph.output[0].name = model.graph.node[-1].output[0] = model.doc_string
    onnx.save(model, "in.onnx")
    parts = ["--host-head", "my head.c", "--host-tail", "2-tail.c", "--report", "report.json"]
    assert main(["in.onnx", "out.onnx", "-p", "rv1106", *parts]) == 0
    subprocess.run("gcc -shared -fPIC *.c -o both.so -lm", shell=True, check=True)
    library, records = ctypes.CDLL("./both.so"), json.loads(Path("report.json").read_text())

    def call(record, x):
        y, function = np.zeros_like(x), getattr(library, record["function"])
        assert function(*(ctypes.c_void_p(each.ctypes.data) for each in (x, y))) == 0
        return y

    (head, tail), main_part = records["host_parts"], onnx.load("out.onnx")
    feeds = {main_part.graph.input[0].name: call(head, feeds_for(model)["in0"])}
    assert_close([call(tail, *evaluate(main_part, feeds))], evaluate(model))
    assert not hasattr(library, "intruder") and tail["c_error"] < 1e-5


HOST_OPERATORS = {
    "sum of large exponentials": lambda s, x: s.ReduceLogSumExp(s.Mul(x, 100.0), [1]),
    "best class": lambda s, x: s.ArgMax(x, axis=1),
    "broadcast": lambda s, x: s.Div(s.Exp(x), s.Add(s.Abs(s.noise(8, 1, 4)), 1.0)),
    "moves": lambda s, x: s.Concat(
        s.Transpose(s.Slice(x, [7], [0], [1], [-2])), s.Transpose(x), axis=2
    ),
    "product": lambda s, x: s.MatMul(x, s.Transpose(x, perm=[0, 1, 3, 2])),
    "choice": lambda s, x: s.Where(s.Greater(x, 0.1), s.Floor(x), s.Sqrt(s.Abs(x))),
}


@pytest.mark.parametrize("name", HOST_OPERATORS)
def test_c_is_compiled_and_compared(name):
    if not shutil.which("gcc"):
        pytest.skip("gcc is absent")
    model = sketch(lambda s: HOST_OPERATORS[name](s, s.Sin(s.features(1, 8, 4, 4))))
    result = run(model, "rv1106", host_tail=True)
    result.save("out.onnx", tail="tail.c")
    assert result.report.host_parts[0].c_error < 1e-5
