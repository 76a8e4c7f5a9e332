"""Sets rknn-toolkit2 up in an environment of its own. Only the standard library is used here.

The toolkit needs older numpy, onnx and protobuf than most projects use. Its own pin on torch would
fetch gigabytes of CUDA that converting ONNX never runs, so its dependencies are listed here.
"""

import os
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = """numpy==1.26.4 onnx==1.18.0 protobuf==4.25.4 torch==2.13.0 setuptools<80
    opencv-python-headless<4.12 fast-histogram onnxruntime psutil ruamel.yaml scipy tqdm""".split()


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rknn-legalize")


def install(version: str, folder: str | Path | None = None) -> Path:
    """The environment's Python. Raises CalledProcessError after pip has said what is wrong."""
    python = Path(folder or home() / f"toolkit-{version}").absolute() / "bin" / "python"
    release = "importlib.metadata.version('rknn-toolkit2')"
    works = f"import importlib.metadata, rknn.api; assert {release} == {version!r}"
    if not python.exists() or subprocess.run([python, "-c", works], capture_output=True).returncode:
        pip: list[str | Path] = [python, "-m", "pip", "install", "--quiet"]
        commands: list[list[str | Path]] = [
            [sys.executable, "-m", "venv", python.parent.parent],
            [*pip, *REQUIREMENTS],
            [*pip, "--no-deps", f"rknn-toolkit2=={version}"],
            [python, "-c", works],
        ]
        for command in commands:
            subprocess.run(command, check=True, stdout=2)
    return python


if __name__ == "__main__":
    print(install(*sys.argv[1:]))
