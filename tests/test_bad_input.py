"""Each of these exits 2 with one line that names the cause, and leaves OUT as it was."""

import os
from pathlib import Path

import onnx
import pytest
from onnx import helper

from rknn_legalize.cli.command import main
from sketches.draws.mutations import outcome
from sketches.parts import branch, loop
from sketches.sketch import Sketch, sketch


def valid(**attrs):
    return sketch(lambda s: s.Relu(s.conv(s.input(1, 32, 8, 8), 32, 32, **attrs)), typed=False)


def edited(edit):
    edit((model := valid()).graph)
    return model.SerializeToString()


def nested(s, depth):
    if not depth:
        return s.Relu("in0")
    deeper, plain = (
        branch(lambda t: nested(t, depth - 1), f"a{depth}"),
        branch(lambda t: t.Neg("in0"), f"b{depth}"),
    )
    return s.If("in1", then_branch=deeper, else_branch=plain)


def deep():
    s = Sketch()
    s.input(4), s.input(dtype="bool")
    return s.model(nested(s, 20), typed=False)


def exploding():
    s = Sketch()
    model = s.model(s.node("F40", s.input(4), domain="local"), typed=False)
    for level in range(41):
        op, domain = (f"F{level - 1}", "local") if level else ("Relu", "")
        body = [helper.make_node(op, [a], [z], domain=domain) for a, z in ("xy", "yz")]
        model.functions.append(
            helper.make_function("local", f"F{level}", "x", "z", body, model.opset_import)
        )
    return model


FILES = {
    "is empty": b"",
    "truncated or damaged": valid().SerializeToString()[:999],
    "no opset list": valid().SerializeToString()[:-6],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch": b"PK\x03\x04" + bytes(60),
    ".rknn": b"RKNN" + bytes(60),
    "cycle": edited(lambda graph: graph.node[0].input.__setitem__(0, "relu1.0")),
    "nothing produces it": edited(lambda graph: graph.node[1].input.__setitem__(0, "ghost")),
    "do not match its bytes": edited(lambda graph: graph.initializer[0].dims.append(10**6)),
    "not an ONNX operator": edited(lambda graph: setattr(graph.node[1], "op_type", "Rule")),
    "strides is [0, 0]": valid(strides=[0, 0]),
    "pads has 3 entries": valid(pads=[1, 1, 1]),
    "the limit is 2147483648 elements": sketch(
        lambda s: s.Add(s.input(1), s.ConstantOfShape([200_000] * 2)), typed=False
    ),
    "runs more than 100000 times": sketch(
        lambda s: loop(s, s.input(1, 16, 2, 2), 2**40), typed=False
    ),
    "nested more than 16": deep(),
    "expand to more than": exploding(),
}


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("out.onnx").write_text("old")

    def check(path, message):
        assert main([path, "out.onnx", "-p", "rv1103b"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert Path("out.onnx").read_text() == "old"

    return check


@pytest.mark.parametrize("message", FILES)
def test_bad_file(message, refused):
    content = FILES[message]
    Path("in.onnx").write_bytes(
        content if isinstance(content, bytes) else content.SerializeToString()
    )
    refused("in.onnx", message)


def test_missing_file(refused):
    refused("absent.onnx", "cannot read absent.onnx")


@pytest.fixture
def external(refused):
    Path("model").mkdir()
    onnx.save(valid(), "model/in.onnx", save_as_external_data=True, location="data")


def test_missing_external_data(external, refused):
    os.remove("model/data")
    refused("model/in.onnx", "is missing")


def test_truncated_external_data(external, refused):
    os.truncate("model/data", 100)
    refused("model/in.onnx", "is truncated")


@pytest.mark.parametrize("location", ["../data", "{cwd}/data", "data"])
def test_external_data_outside_the_folder(location, external, refused):
    os.rename("model/data", "data")
    os.symlink("../data", "model/data")
    model = onnx.load("model/in.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(cwd=os.getcwd())
    Path("model/in.onnx").write_bytes(model.SerializeToString())
    refused("model/in.onnx", "outside the model's folder")


def test_cache_snapshot_whose_files_link_into_one_folder(external):
    Path("blobs").mkdir()
    for name, blob in (("in.onnx", "1f"), ("data", "2e")):
        os.rename(f"model/{name}", f"blobs/{blob}")
        os.symlink(f"../blobs/{blob}", f"model/{name}")
    assert main(["model/in.onnx", "out.onnx", "-p", "rv1103b"]) == 0


def test_mutated_models_are_refused_or_stay_equal(tmp_path):
    outcomes = {outcome(seed, tmp_path / "model.onnx") for seed in range(150)}
    assert {"equal", "ModelError"} <= outcomes
