"""The command: exit statuses, files, and what it prints."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import rknn_legalize
from rknn_legalize.cli.command import main
from rknn_legalize.formats import save, spilling
from rknn_legalize.targets import PLATFORMS
from sketches.judges.harness import assert_close
from sketches.sketch import evaluate, sketch

COMMAND = [sys.executable, "-m", "rknn_legalize"]
EXAMPLE = Path(__file__).parent.parent / "examples" / "model.onnx"
REPAIRABLE = sketch(lambda s: s.Relu(s.conv(s.input(1, 8, 20, 20), 8, 8, (9, 9), 8)))
HOPELESS = sketch(lambda s: s.Sin(s.features(1, 8, 4, 4)))
OUT = ["out.onnx", "--platform", "rv1103b"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(rknn_legalize.__file__).parent.parent), os.pathsep)
    onnx.save(REPAIRABLE, "in.onnx")
    onnx.save(HOPELESS, "sin.onnx")


def files():
    return sorted(set(os.listdir()) - {"in.onnx", "sin.onnx"})


def test_example_is_repaired_and_the_summary_fits_a_screen():
    done = subprocess.run([*COMMAND, EXAMPLE, *OUT], capture_output=True, text=True)
    assert (done.returncode, done.stderr, files()) == (0, "", ["out.onnx"])
    assert "Fits rv1103b" in done.stdout
    assert "\033" not in done.stdout
    assert len(done.stdout.splitlines()) <= 24
    assert_close(evaluate(onnx.load("out.onnx")), evaluate(onnx.load(EXAMPLE)))


def test_same_input_gives_the_same_bytes():
    for seed in "12":
        command = [*COMMAND, EXAMPLE, seed, "-p", "RK3588"]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": seed})
    assert Path("1").read_bytes() == Path("2").read_bytes()


def test_model_that_does_not_fit_is_written_only_with_best_effort(capsys):
    assert (main(["sin.onnx", *OUT]), files()) == (1, [])
    assert 'Sin "sin1": rv1103b cannot run Sin [op.unsupported]' in capsys.readouterr().out
    assert (main(["sin.onnx", *OUT, "--best-effort"]), files()) == (1, ["out.onnx"])


def test_failed_verification_exits_3_and_writes_nothing():
    assert (main(["in.onnx", *OUT, "--tolerance", "0", "--best-effort"]), files()) == (3, [])


def test_check_says_what_a_run_would_repair(capsys):
    assert (main(["in.onnx", "-p", "rv1103b", "--check"]), files()) == (1, [])
    assert "kernel height is 9, the limit is 8 [depthwise.kernel]" in (
        out := capsys.readouterr().out
    )
    assert "repairs this" in out


def test_all_platforms_get_a_row(capsys):
    assert main(["sin.onnx", "-p", "all", "--check"]) == 1
    rows = {line.split()[0]: line.split()[2:] for line in capsys.readouterr().out.splitlines()[1:]}
    assert rows.keys() == PLATFORMS.keys()
    assert (rows["rv1106"], rows["rk3588"]) == (["no", "no", "Sin"], ["yes", "yes"])


def test_in_may_equal_out():
    assert main(["in.onnx", "in.onnx", "-p", "rv1103b", "-q"]) == 0
    assert main(["in.onnx", "-p", "rv1103b", "--check"]) == 0


def test_standard_output_carries_only_json(capsys):
    assert main(["in.onnx", *OUT, "--report", "-", "--report", "report.json"]) == 0
    out, err = capsys.readouterr()
    assert (report := json.loads(out)) == json.loads(Path("report.json").read_text())
    assert (report["schema_version"], report["fits"]) == (1, True)
    assert report["rewrites"][0]["rule"] == "split-kernel"
    assert "Fits" in err


def test_host_tail_is_written():
    assert main(["sin.onnx", *OUT, "--host-tail", "tail.onnx"]) == 0
    assert files() == ["out.onnx", "tail.onnx"]


@pytest.mark.parametrize("shape", ["1x8x5x6", "1,8,5,6", "[1, 8, 5, 6]", "1X8X5X6"])
def test_input_shape_in_any_spelling(shape):
    onnx.save(sketch(lambda s: s.Relu(s.input(1, 8, "H", "W"))), "in.onnx")
    assert main(["in.onnx", *OUT, "--input-shape", f"in0={shape}"]) == 0
    assert evaluate(onnx.load("out.onnx"))[0].shape == (1, 8, 5, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.onnx", "-p", "rk3558"], 'did you mean "rk3588"'),
        ([*OUT, "--ignore", "conv.kernal"], 'did you mean "conv.kernel"'),
        ([*OUT, "--precision", "fp16"], "only in int8"),
        ([*OUT, "--input-shape", "in0=big"], "NAME=1x3x224x224"),
        ([*OUT, "--fix-input", "in=1"], 'did you mean "in0"'),
        (["--check", "-p", "all", "--precision", "i8"], 'precision "i8": did you mean "int8"'),
        ([*OUT, "--fix-input", "in0=1e99"], "cannot be 1e+99"),
        ([*OUT, "--data", "in.onnx"], "not an .npz"),
        ([*OUT, "--report", "report.txt"], ".json"),
        ([*OUT, "--host-tail", "in.onnx"], "paths of their own"),
        ([*OUT, "--confirm", "--toolkit-python", "absent"], "install-toolkit.sh"),
        (["out.onnx", "-p", "all"], "needs --check"),
        (["-p", "rv1103b"], "give OUT.onnx"),
        (["absent/out.onnx", "-p", "rv1103b"], "folder does not exist"),
    ],
)
def test_bad_usage_gets_one_message(arguments, message, capsys):
    assert (main(["in.onnx", *arguments]), files()) == (2, [])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_names_are_never_control_codes(capsys):
    model = onnx.load("sin.onnx")
    model.graph.node[1].name = "[bold]\033[2J\nname"
    onnx.save(model, "sin.onnx")
    main(["sin.onnx", *OUT, "--report", "report.html"])
    assert "\033" not in Path("report.html").read_text("utf-8")
    assert r'"[bold]\x1b[2J\nname"' in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--help", "--version", "--list-limits"])
def test_listings_do_not_import_onnx(flag):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout
    assert not [line for line in done.stderr.splitlines() if line.split()[-1] in ("onnx", "numpy")]


def test_external_data_in_gives_external_data_out():
    onnx.save(onnx.load(EXAMPLE), "in.onnx", save_as_external_data=True, location="weights")
    for _ in range(2):
        assert main(["in.onnx", *OUT]) == 0
    size = Path("out.onnx.data").stat().st_size
    assert main(["out.onnx", *OUT]) == 0
    assert Path("out.onnx.data").stat().st_size == size
    assert_close(evaluate(onnx.load("out.onnx")), evaluate(onnx.load(EXAMPLE)))


def test_data_that_the_input_reads_is_never_written_over():
    onnx.save(onnx.load(EXAMPLE), "in.onnx", save_as_external_data=True, location="out.onnx.data")
    weights = Path("out.onnx.data").read_bytes()
    assert main(["in.onnx", *OUT]) == 0
    assert_close(evaluate(onnx.load("out.onnx")), evaluate(onnx.load(EXAMPLE)))
    assert main(["in.onnx", "out.onnx.data", "-p", "rv1103b"]) == 2
    with pytest.raises(rknn_legalize.UsageError, match="reads it"):
        rknn_legalize.legalize("in.onnx", "rv1103b").save("out.onnx.data")
    assert Path("out.onnx.data").read_bytes() == weights


def test_job_needs_nothing_that_windows_lacks():
    without = """
import os, signal, sys, tempfile
tempfile._O_TMPFILE_WORKS = False
del signal.SIGPIPE, os.O_DIRECTORY, os.O_TMPFILE, os.fchmod
def refusing(call):
    def checked(path, *values, **options):
        assert not any("dir_fd" in key and value for key, value in options.items())
        assert not os.path.isdir(path)
        return call(path, *values, **options)
    return checked
import rknn_legalize.formats.save as save, types
save.os = types.SimpleNamespace(**vars(os))
for name in ("open", "replace", "rename"):
    setattr(save.os, name, refusing(getattr(os, name)))
from rknn_legalize.cli import run
run()
"""
    onnx.save(onnx.load(EXAMPLE), "in.onnx", save_as_external_data=True, location="weights")
    subprocess.run([sys.executable, "-c", without, "in.onnx", *OUT], check=True)
    assert_close(evaluate(onnx.load("out.onnx")), evaluate(onnx.load(EXAMPLE)))


def test_all_missing_shapes_are_named_at_once(capsys):
    onnx.save(sketch(lambda s: s.Add(s.input(1, 8, "H"), s.input(1, 8, "W"))), "in.onnx")
    main(["in.onnx", *OUT])
    text = "".join(capsys.readouterr())
    assert all(each in text for each in ('"in0"', '"in1"', "--input-shape H=N --input-shape W=N"))


def test_replaced_file_keeps_its_mode():
    os.chmod("in.onnx", 0o600)
    assert main(["in.onnx", "in.onnx", "-p", "rk3588"]) == 0
    assert os.stat("in.onnx").st_mode & 0o777 == 0o600


def test_damaged_archive_is_named(capsys):
    np.savez_compressed("data.npz", in0=np.random.default_rng(0).random((1, 8, 20, 20)))
    content = Path("data.npz").read_bytes()
    Path("data.npz").write_bytes(content[:60] + b"\xff" * 35 + content[95:])
    assert main(["in.onnx", *OUT, "--data", "data.npz"]) == 2
    assert "data.npz" in capsys.readouterr().err


def test_integer_past_its_type_is_a_usage_error():
    model = sketch(lambda s: s.Mul(s.input(1, 4), s.Cast(s.input(1, dtype="int64"), to=1)))
    with pytest.raises(rknn_legalize.UsageError, match="cannot be 9999"):
        rknn_legalize.legalize(model, "rk3588", fixed_inputs={"in1": 10**23 - 1})


def test_misspelt_keyword_suggests_the_nearest():
    with pytest.raises(rknn_legalize.UsageError, match='did you mean "optimize"'):
        rknn_legalize.legalize(REPAIRABLE, "rk3588", optimise=True)


def test_model_too_large_for_one_file_gets_a_data_file(monkeypatch):
    monkeypatch.setattr(save, "INLINE_LIMIT", 100)
    rknn_legalize.legalize(EXAMPLE, "rv1103b").save("out.onnx")
    assert files() == ["out.onnx", "out.onnx.data"]


def test_large_model_written_in_pieces_is_the_same_model(monkeypatch):
    monkeypatch.setattr(save, "STREAM_LIMIT", 100)
    monkeypatch.setattr(spilling, "HEAVY", 100)
    (result := rknn_legalize.legalize(EXAMPLE, "rv1103b")).save("out.onnx")
    assert onnx.load("out.onnx") == result.model
    assert_close(evaluate(result.model), evaluate(onnx.load(EXAMPLE)))


def test_full_disk_leaves_out_as_it_was():
    result = rknn_legalize.legalize(EXAMPLE, "rv1103b")
    Path("out.onnx").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(rknn_legalize.UsageError, match="cannot write"):
            result.save("out.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (files(), Path("out.onnx").read_text()) == (["out.onnx"], "old")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running_in(folder):
    """The processes whose command line names the folder."""
    listed = subprocess.run(
        ["grep", "-ls", "--", str(folder), *Path("/proc").glob("[0-9]*/cmdline")],
        capture_output=True,
    )
    return listed.stdout.split()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interruption_leaves_no_file_and_no_process(how, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    onnx.save(sketch(lambda s: s.MatMul(x := s.input(1, 4, 2000, 2000), x), typed=False), "in.onnx")
    environment = os.environ | {"TMPDIR": str(scratch)}
    process = subprocess.Popen(
        [*COMMAND, "in.onnx", *OUT],
        env=environment,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job ignores it
    )
    wait_for(lambda: list(scratch.glob("*/reference.onnx")))
    process.send_signal(how)
    assert b"Traceback" not in process.communicate()[1]
    wait_for(lambda: not running_in(scratch) and not os.listdir(scratch))
    assert files() == []


def test_api_returns_the_model_and_the_report():
    model, report = rknn_legalize.legalize(REPAIRABLE, "RV1103B")
    assert report.fits
    assert rknn_legalize.check(model, "rv1103b").fits
    assert not rknn_legalize.check("in.onnx", "rv1103b").fits
    assert np.isfinite(report.cost_after.load_ms_sd)
