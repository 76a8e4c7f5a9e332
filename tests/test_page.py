"""The HTML report, as a browser shows it."""

import os
import re
import shutil
import subprocess

import pytest

from rknn_legalize.reports.page import page
from sketches.judges.harness import diagnose, run
from sketches.sketch import sketch

NAME = '</code><script>document.title = "run"</script><img src=x>'


@pytest.fixture(scope="module")
def model():
    model = sketch(lambda s: s.Sin(s.conv(s.input(1, 8, 20, 20), 8, 8, (9, 9), 8)))
    for node in model.graph.node:
        node.name = NAME
    return model


def test_page_is_self_contained(model):
    for report in (run(model).report, diagnose(model)):
        assert not re.search(r"<(script|link|img)|https?:|url\(", page(report, NAME))


def test_browser_shows_the_report_with_names_as_text(model, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is absent")
    (path := tmp_path / "report.html").write_text(page(run(model).report, "model.onnx"), "utf-8")
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom".split()
    )
    flags += ["--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        [browser, *flags, path.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert "<title>model.onnx on rv1103b</title>" in dom
    assert "Does not fit rv1103b (int8): 1 node left" in dom
    assert "&lt;script&gt;" in dom
    assert "<script" not in re.sub(r'title="[^"]*"', "", dom)
    assert (dom.count("<svg"), dom.count('class="bar"')) == (2, 1)
