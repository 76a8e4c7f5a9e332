"""What programs written against version 0.1.0 rely on. The lists were taken from that release."""

import dataclasses
import json
from pathlib import Path

import onnx

import rknn_legalize
from rknn_legalize.cli import main
from rknn_legalize.cli.arguments import parser
from rknn_legalize.passes import RULES
from rknn_legalize.targets import LIMITS
from sketches.sketch import sketch

FOLDER = Path(__file__).with_name("released")
EXAMPLE = FOLDER.parent.parent / "examples" / "model.onnx"
RELEASED = {
    key: text.split() for key, text in json.loads((FOLDER / "0.1.0.json").read_text()).items()
}


def test_names_flags_and_ids_remain():
    changelog = (FOLDER.parent.parent / "CHANGELOG.md").read_text("utf-8")
    assert all(rule in RULES or f"`{rule}`" in changelog for rule in RELEASED["rules"])
    assert set(RELEASED["limits"]) <= set(LIMITS)
    assert all(flag in parser().format_help() for flag in RELEASED["flags"])
    assert all(getattr(rknn_legalize, name) for name in RELEASED["names"])


def test_options_keep_their_order():
    names = [field.name for field in dataclasses.fields(rknn_legalize.Options)]
    assert names[: len(RELEASED["options"])] == RELEASED["options"]


def assert_holds(new, old):
    assert type(new) is type(old)
    if isinstance(old, dict) and all(key.isidentifier() for key in old):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list) and old:
        assert_holds(new[0], old[0])


def test_report_keeps_every_field_and_its_type(tmp_path):
    path = tmp_path / "report.json"
    assert main([str(EXAMPLE), str(tmp_path / "out"), "-p", "rv1103b", "--report", str(path)]) == 0
    old, new = (json.loads(each.read_text()) for each in (FOLDER / "report-0.1.0.json", path))
    assert_holds(new, old)
    assert new["schema_version"] == old["schema_version"] == 1


def test_library_calls_of_the_release(tmp_path):
    model = sketch(lambda s: s.Sin(s.Relu(s.conv(s.Floor(s.input(1, 8, "H", 6)), 8, 8))))
    steps = []
    result = rknn_legalize.legalize(
        model,
        "rv1103b",
        input_shapes={"in0": [1, 8, 6, 6]},
        host_head=True,
        host_tail=True,
        progress=steps.append,
    )
    result.save(*(tmp_path / name for name in "abc"))
    legal, report = result
    assert [onnx.load(tmp_path / name, "protobuf") for name in "abc"] == [
        legal,
        result.head,
        result.tail,
    ]
    assert report.fits and rknn_legalize.check(legal, "rv1103b").fits
    assert steps and json.loads(report.to_json()) == report.to_dict()
