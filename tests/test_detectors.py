"""Ends that select rows, --nms, and frames."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rknn_legalize import UsageError, legalize
from rknn_legalize.emulator.machine import Emulator
from rknn_legalize.formats import pictures, ultralytics
from rknn_legalize.formats.files import read
from rknn_legalize.formats.save import assemble
from rknn_legalize.ir.graph import Tensor
from sketches import detectors
from sketches.judges.harness import run, shared_runtime
from sketches.sketch import evaluate, sketch
from tests.programs import python_module, selftest
from tests.standin.board import SANITIZERS, STRICT, Chip, compiled, run_on_board

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is absent")
BY_ULTRALYTICS = json.loads(Path(__file__).with_name("ultralytics_rows.json").read_text())["cases"]
FORMATS = ["nv12", "rgb", "bgr", "grey"]


def suppressed(task, raw, least, overlap):
    source = read(detectors.stock(task, raw.shape[1] - 4 - detectors.EXTRAS[task]))
    outputs = {value.name: Tensor.of_type(value.type) for value in source.model.graph.output}
    found = ultralytics.detector_in(source.model, outputs)
    end = ultralytics.suppression(found, source, shared_runtime().evaluate, True, found.anchors)
    thresholds = dict(zip(ultralytics.THRESHOLDS, np.float32([[least], [overlap]]), strict=True))
    return evaluate(assemble(end), {found.output: raw} | thresholds)[0]


@pytest.mark.parametrize(("task", "seed", "thresholds", "rows"), BY_ULTRALYTICS)
def test_rows_are_those_of_ultralytics(task, seed, thresholds, rows):
    got = suppressed(task, detectors.raw_output(task, seed), *thresholds)
    np.testing.assert_allclose(got, np.reshape(rows, (-1, got.shape[1])), atol=1e-4)


@pytest.mark.parametrize("least", [0.0, 0.3, 2.0])
@pytest.mark.parametrize("model", [detectors.suppressing, detectors.padded, detectors.peaks])
def test_tail_in_c_selects_all_some_or_no_rows_as_onnxruntime_does(model, least, tmp_path):
    result = run(model(least), "rv1106", host_tail=True, data=detectors.pictures(3), std=255)
    result.save(tmp_path / "out.onnx", tail=tmp_path / "tail.c")
    assert result.report.fits and result.report.host_parts[0].c_error < 1e-4
    assert "alloc" not in (tmp_path / "tail.c").read_text()
    subprocess.run(["gcc", *STRICT, *SANITIZERS, "-c", "tail.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("task", detectors.EXTRAS)
def test_host_tail_takes_the_end_of_the_option(task, tmp_path):
    result = run(
        detectors.stock(task), "rv1106", nms=True, host_tail=True, data=detectors.pictures(3)
    )
    result.save(tmp_path / "out.onnx", tail=tmp_path / "tail.c")
    assert result.report.fits and result.tail.graph.output[0].name == ultralytics.ROWS


def with_other_classes():
    model = detectors.stock()
    model.metadata_props[1].value = "{0: 'one'}"
    return model


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (lambda: sketch(lambda s: s.features(1, 8, 4, 4)), {"host_tail": True}, "nms=True"),
        (with_other_classes, {"host_tail": True}, r"\[1, 5, anchors\].*NonMaxSuppression"),
        (detectors.stock, {}, "give --deploy or --host-tail"),
    ],
)
def test_option_says_what_to_do_where_it_cannot_help(model, options, said):
    with pytest.raises(UsageError, match=said):
        run(model(), nms=True, **options)


@pytest.fixture(scope="module")
def deployed_detector(tmp_path_factory, toolkit_python):
    @functools.cache
    def deploy(kind, platform, classes=3, **options):
        folder, is_stock = tmp_path_factory.mktemp("detector") / "board", kind in detectors.EXTRAS
        model = detectors.stock(kind, classes) if is_stock else getattr(detectors, kind)()
        options |= {"data": detectors.pictures(), "nms": is_stock, "toolkit_python": toolkit_python}
        result = legalize(model, platform, deploy=folder, std=255, **options)
        assert result.report.fits, result.report.errors
        return result, folder

    return deploy


def sources_with(folder, statements):
    (source := folder.parent / "main.c").write_text(
        f"""#include <stdio.h>
        #include <string.h>
        #include "{folder}/model.h"
        #define SHOW(array, count) do {{ \\
          for (int i = 0; i < (count); i++) printf("%.9g ", (double)(array)[i]); \\
          puts(""); }} while (0)
        static uint8_t data[1 << 20];
        int main(void) {{
          struct model *model;
          FILE *file = fopen("{folder.parent}/data", "rb");
          if (!fread(data, 1, sizeof data, file) || fclose(file)) return 90;
          if (model_open(&model, "{folder}/model.rknn")) return 91;
          {statements}
          return model_close(model);
        }}
        """
    )
    return [source, folder / "model.c"]


def printed(result, folder, toolkit, statements, chip=Chip):
    """What a program with these statements prints as numbers, line by line."""
    program = compiled(sources_with(folder, statements), folder.parent / "main")
    outcome = run_on_board([program], [result], toolkit, chip=chip)
    assert outcome.status == 0
    return [np.array(line.split(), "f") for line in outcome.output.splitlines()]


def give_picture(folder):
    picture = detectors.pictures(1, seed=7)[0]["in0"]
    picture.transpose(0, 2, 3, 1).tofile(folder.parent / "data")
    return {"in0": picture / np.float32(255)}


STOCK = [("detect", "rv1103b"), ("pose", "rv1106"), ("segment", "rk3588"), ("obb", "rk3566")]


@pytest.mark.parametrize(
    ("task", "platform", "more"),
    [*((*each, {}) for each in STOCK), ("detect", "rv1106", {"classes": 22})],
)
def test_c_gives_the_rows_of_its_raw_output_at_any_thresholds(
    task, platform, more, deployed_detector, toolkit
):
    result, folder = deployed_detector(task, platform, letterbox=True, **more)
    feeds = give_picture(folder)
    thresholds = [(0.25, 0.7), (0.0, 0.2), (0.6, 1.0), (0.97, 1.0), (0.995, 1.0), (1.0, 0.5)]
    planes = "static float planes[MODEL_OUT1_COUNT];" if task == "segment" else ""
    runs = "".join(
        f"""if (model_set_thresholds(model, {least}f, {overlap}f)) return 1;
        count = model_run(model, data, rows{planes and ", planes"});
        SHOW(rows, count * MODEL_ROW_LENGTH);"""
        for least, overlap in thresholds
    )
    *found, raw = printed(
        result,
        folder,
        toolkit,
        f"""static float rows[MODEL_OUT0_COUNT], raw[MODEL_RAW0_COUNT]; {planes} int count; {runs}
        if (model_set_thresholds(model, 2, 0) != MODEL_BAD_ARGUMENT) return 2;
        if (model_raw(model, raw)) return 3;
        SHOW(raw, MODEL_RAW0_COUNT);""",
    )
    for rows, pair in zip(found, thresholds, strict=True):
        want = suppressed(task, raw.reshape(1, -1, len(detectors.ANCHORS.T)), *pair)
        np.testing.assert_allclose(rows, want.ravel(), atol=1e-4)
    assert found[0].size and not found[-1].size
    with result.simulator() as simulated:
        assert simulated(feeds)[ultralytics.ROWS].size == found[0].size
    assert run_on_board(selftest(result, folder), [result], toolkit).status == 0


def test_end_of_the_graph_gives_its_rows_and_their_number(deployed_detector, toolkit):
    result, folder = deployed_detector("suppressing", "rv1106")
    feeds = give_picture(folder)
    statements = """static float boxes[MODEL_OUT0_COUNT], scores[MODEL_MAX_ROWS];
        static int64_t classes[MODEL_MAX_ROWS];
        const int rows = model_run(model, data, boxes, scores, classes);
        SHOW(boxes, 4 * rows); SHOW(scores, rows); SHOW(classes, rows);"""
    with result.simulator() as simulated:
        wanted = simulated(feeds).values()
    for got, want in zip(printed(result, folder, toolkit, statements), wanted, strict=True):
        assert want.size
        np.testing.assert_allclose(got, want.ravel(), atol=1e-3)
    assert run_on_board(selftest(result, folder), [result], toolkit).status == 0


def frame_of(layout, width, height, stride):
    """Noise, whose colours NV12 often cannot hold. Gives its bytes, and its RGB."""
    rows = height * 3 // 2 if layout == "nv12" else height
    lines = np.random.default_rng(width).integers(0, 256, (rows, stride), np.uint8)
    if layout == "nv12":
        u, v = (lines[height:, n:width:2].repeat(2, 0).repeat(2, 1) - 128.0 for n in range(2))
        light = 1.164 * (lines[:height, :width].clip(16) - 16.0)
        colours = np.dstack([light + 1.596 * v, light - 0.391 * u - 0.813 * v, light + 2.018 * u])
        return lines, np.rint(colours).clip(0, 255)
    if layout == "grey":
        return lines, lines[:, :width, None].repeat(3, 2)
    colours = lines[:, : 3 * width].reshape(height, width, 3)
    return lines, colours[..., ::-1] if layout == "bgr" else colours


SHOWING_THE_INPUT = """struct model_buffer buffer;
    if (model_input(model, &buffer) || buffer.fd < 0) return 3;
    for (int y = 0; y < MODEL_INPUT_HEIGHT; y++)
      SHOW((uint8_t *)buffer.address + y * buffer.stride, 3 * MODEL_INPUT_WIDTH);"""


@pytest.mark.parametrize(("width", "height"), [(250, 102), (20, 34), (192, 144)])
@pytest.mark.parametrize("layout", FORMATS)
def test_frame_is_letterboxed_as_the_pictures_are_and_boxes_return_to_it(
    layout, width, height, deployed_detector, toolkit
):
    result, folder = deployed_detector("pose", "rv1106", letterbox=True)
    lines, colours = frame_of(layout, width, height, stride := 3 * width + 5)
    lines.tofile(folder.parent / "data")
    in_frame, in_input, placement, *got = printed(
        result,
        folder,
        toolkit,
        f"""static float rows[MODEL_OUT0_COUNT];
        const struct model_frame frame = {{
          data, {width}, {height}, {stride}, MODEL_{layout.upper()}, NULL}};
        struct model_placement at;
        model_set_thresholds(model, 0.05f, 0.7f);
        int count = model_run_frame(model, &frame, rows, &at);
        SHOW(rows, count * MODEL_ROW_LENGTH);
        count = model_run_in_place(model, rows);
        SHOW(rows, count * MODEL_ROW_LENGTH);
        printf("%.9g %.9g %d %d\\n", at.scale_x, at.scale_y, at.left, at.top);
        {SHOWING_THE_INPUT}""",
    )
    want = pictures.letterboxed(colours, detectors.HEIGHT, detectors.WIDTH)
    assert np.abs(np.reshape(got, want.shape) - want).max() <= 1
    assert in_input.size
    for x in (0, 2, 6, 9):
        before, after = (each.reshape(-1, 12)[:, x : x + 2] for each in (in_input, in_frame))
        moved = ((before - placement[2:]) / placement[:2]).clip(0, [width, height])
        np.testing.assert_allclose(after, moved, atol=1e-3)


def test_frame_is_stretched_into_blue_first_and_bad_ones_are_refused(deployed_detector, toolkit):
    result, folder = deployed_detector("padded", "rk3588", bgr=True)
    lines, colours = frame_of("nv12", 90, 70, 96)
    np.concatenate([lines[:70], lines[:6], lines[70:]]).tofile(folder.parent / "data")
    got = printed(
        result,
        folder,
        toolkit,
        f"""static float rows[MODEL_OUT0_COUNT];
        const struct model_frame frames[] = {{
          {{data, 90, 70, 96, MODEL_NV12, data + 76 * 96}}, {{data, 0, 70, 96, MODEL_GREY, NULL}},
          {{data, 89, 70, 96, MODEL_NV12, NULL}}, {{data, 90, 69, 96, MODEL_NV12, NULL}},
          {{data, 90, 70, 89, MODEL_NV12, NULL}}, {{data, 90, 70, 269, MODEL_RGB, NULL}},
          {{NULL, 90, 70, 96, MODEL_GREY, NULL}}, {{data, 90, 70, 96, 7, NULL}}}};
        for (int i = 0; i < 8; i++)
          if (model_run_frame(model, &frames[i], rows, NULL) != (i ? MODEL_BAD_ARGUMENT : 0))
            return 1;
        if (model_set_cores(model, 4) || model_set_cores(model, 8) != MODEL_BAD_ARGUMENT) return 2;
        {SHOWING_THE_INPUT}""",
    )
    want = pictures.resized(colours, detectors.HEIGHT, detectors.WIDTH)[..., ::-1]
    assert np.abs(np.reshape(got, want.shape) - want).max() <= 1


def test_frame_reaches_the_buffer_of_the_real_runtime(deployed_detector, sdk, tmp_path):
    """On 32-bit ARM, where the loops become vector instructions."""
    _, folder = deployed_detector("pose", "rv1106", letterbox=True)
    lines, colours = frame_of("nv12", 250, 102, 256)
    lines.tofile(folder.parent / "data")
    sources = sources_with(
        folder,
        f"""static float rows[MODEL_OUT0_COUNT];
        const struct model_frame frame = {{data, 250, 102, 256, MODEL_NV12, NULL}};
        if (model_run_frame(model, &frame, rows, NULL) < 0) return 2;
        {SHOWING_THE_INPUT}""",
    )
    command = Emulator(sdk, tmp_path).linked(sources, "main")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    got = [line.split() for line in done.stdout.splitlines()[-detectors.HEIGHT :]]
    want = pictures.letterboxed(colours, detectors.HEIGHT, detectors.WIDTH)
    assert np.abs(np.array(got, "f").reshape(want.shape) - want).max() <= 1


def test_demo_prints_the_names_as_text(deployed_detector, toolkit, monkeypatch):
    result, folder = deployed_detector("detect", "rv1103b", letterbox=True)
    give_picture(folder)
    program = compiled([folder / "demo.c", folder / "model.c"], folder.parent / "demo")
    monkeypatch.chdir(folder)
    *lines, last = run_on_board(
        [program, "../data", "64", "48", "RGB"], [result], toolkit
    ).output.splitlines()
    assert last == f"{len(lines)} found" and lines
    assert {line.rpartition(" 0.")[0] for line in (each.partition(":")[0] for each in lines)} <= {
        name.replace("\x1b", "_") for name in detectors.NAMES
    }
    assert run_on_board([program, "../data", "640", "480"], [result], toolkit).status == 2


@pytest.mark.parametrize(("task", "platform"), STOCK[2:])
def test_python_module_finds_in_a_frame_what_the_c_does(
    task, platform, deployed_detector, toolkit, monkeypatch
):
    result, folder = deployed_detector(task, platform, letterbox=True)
    lines, _ = frame_of("bgr", 192, 108, 600)
    lines.tofile(folder.parent / "data")
    planes = "static float planes[MODEL_OUT1_COUNT];" if task == "segment" else ""
    (want,) = printed(
        result,
        folder,
        toolkit,
        f"""static float rows[MODEL_OUT0_COUNT]; {planes}
        const struct model_frame frame = {{data, 192, 108, 600, MODEL_BGR, NULL}};
        model_set_thresholds(model, 0.4f, 0.5f);
        const int count = model_run_frame(model, &frame, rows{planes and ", planes"}, NULL);
        SHOW(rows, count * MODEL_ROW_LENGTH);""",
    )
    with python_module(result, folder, toolkit, monkeypatch).Model() as model:
        model.set_thresholds(0.4, 0.5)
        (rows, *_), placement = model.run_frame(lines.tobytes(), 192, 108, "BGR", 600)
        assert want.size and (placement.left, placement.top) == (0, 6)
        np.testing.assert_allclose(rows.ravel(), want, atol=1e-2)
        lines, colours = frame_of("nv12", 90, 70, 96)
        model.run_frame(lines, 90, 70, stride=96)
        assert np.abs(model.input - 1.0 * pictures.letterboxed(colours, 48, 64)).max() <= 1
        with pytest.raises(ValueError, match="even"):
            model.run_frame(lines, 89, 70, stride=96)


def test_near_ties_ahead_of_a_topk_do_not_fail_the_check_of_the_c(tmp_path):
    """The last bits of a Sigmoid differ between libm and onnxruntime."""

    def draw(s):
        logits = s.Reshape(s.conv(s.input(1, 3, 48, 64), 3, 16), [1, -1])
        scores = s.Sigmoid(s.Sin(s.Mul(logits, 9.0)))
        return s.Cast(s.TopK(scores, [300], count=2)[1], to=1)

    result = run(sketch(draw), "rv1106", host_tail=True, data=detectors.pictures(3), std=255)
    result.save(tmp_path / "out.onnx", tail=tmp_path / "tail.c")
    assert result.report.host_parts[0].c_error < 1e-4
