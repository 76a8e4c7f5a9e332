"""What programs and files of earlier releases rely on. Each release wrote its own in released/."""

import dataclasses
import json
import shutil
from pathlib import Path

import onnx
import pytest

import rknn_legalize
from rknn_legalize.cli import main
from rknn_legalize.cli.arguments import parser
from rknn_legalize.formats.folders import require_free
from rknn_legalize.passes import RULES
from rknn_legalize.targets import LIMITS
from sketches import tasks
from sketches.sketch import sketch
from tests.standin.board import compiled, run_on_board

FOLDER = Path(__file__).with_name("released")
EXAMPLE = FOLDER.parent.parent / "examples" / "model.onnx"
RELEASES = ["0.1.0", "0.3.0"]


@pytest.fixture(params=RELEASES)
def released(request):
    lists = json.loads((FOLDER / f"{request.param}.json").read_text())
    return {key: text.split() for key, text in lists.items()}


def test_names_flags_and_ids_remain(released):
    changelog = (FOLDER.parent.parent / "CHANGELOG.md").read_text("utf-8")
    assert all(rule in RULES or f"`{rule}`" in changelog for rule in released["rules"])
    assert set(released["limits"]) <= set(LIMITS)
    assert all(flag in parser().format_help() for flag in released["flags"])
    assert all(getattr(rknn_legalize, name) for name in released["names"])


def test_options_keep_their_order(released):
    names = [field.name for field in dataclasses.fields(rknn_legalize.Options)]
    assert names[: len(released["options"])] == released["options"]


def assert_holds(new, old):
    assert type(new) is type(old)
    if isinstance(old, dict) and all(key.isidentifier() for key in old):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list) and old:
        assert_holds(new[0], old[0])


@pytest.mark.parametrize("release", RELEASES)
def test_report_keeps_every_field_and_its_type(release, tmp_path):
    path = tmp_path / "report.json"
    assert main([str(EXAMPLE), str(tmp_path / "out"), "-p", "rv1103b", "--report", str(path)]) == 0
    old, new = (json.loads(each.read_text()) for each in (FOLDER / f"report-{release}.json", path))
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


@pytest.fixture
def old_folder(tmp_path):
    """Of `sketches.tasks.detector`, for rv1106."""
    shutil.unpack_archive(FOLDER / "board-0.3.0.zip", tmp_path)
    return tmp_path / "board"


def test_files_that_the_release_deployed_are_told_from_the_users(old_folder):
    files = [str(path.relative_to(old_folder)) for path in old_folder.rglob("*") if path.is_file()]
    files.remove(".rknn-legalize.json")
    require_free(old_folder, files)
    (old_folder / "model.c").write_text("mine")
    with pytest.raises(rknn_legalize.UsageError, match=r"model\.c"):
        require_free(old_folder, files)


def test_folder_of_the_release_is_renewed_and_its_program_still_works(old_folder, toolkit):
    old = shutil.copytree(old_folder, old_folder.with_name("old"))
    (old_folder / "notes.txt").write_text("mine")
    options = {"data": tasks.pictures(), "std": 255, "toolkit_python": toolkit.python}
    result = rknn_legalize.legalize(sketch(tasks.detector), "rv1106", deploy=old_folder, **options)
    assert rknn_legalize.__version__ in (old_folder / "model.h").read_text()
    assert (old_folder / "notes.txt").read_text() == "mine"
    program = compiled([old / "selftest.c", old_folder / "model.c"], old / "selftest")
    command = [program, old_folder / "model.rknn", old / "selftest.bin"]
    assert run_on_board(command, [result], toolkit).status == 0
