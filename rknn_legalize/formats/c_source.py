"""A part for the host as C, for a board that has no room for onnxruntime."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.save import assemble


def require_generator() -> None:
    if not importlib.util.find_spec("emx_onnx_cgen"):
        raise UsageError('writing C needs emx-onnx-cgen: install this package with its extra "c"')


def as_c(part: Source, name: str) -> bytes:
    """One file with the weights in it. Its function has this name, as far as C allows."""
    require_generator()
    function = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "part.onnx").write_bytes(assemble(part).SerializeToString())
        command = [sys.executable, "-m", "emx_onnx_cgen", "compile", "part.onnx", "part.c"]
        command += ["--model-name", function, "--large-weight-threshold", "0", "--color", "never"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            reason = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise UsageError(f"emx-onnx-cgen cannot write {name} as C ({reason}): ask for .onnx")
        return Path(folder, "part.c").read_bytes()
