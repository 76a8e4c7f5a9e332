"""Sets rknn-toolkit2 up in an environment of its own. Only the standard library is used here.

The toolkit needs older numpy, onnx and protobuf than most projects use, so they are taken from its
wheel. On x86-64 its pin on torch would fetch gigabytes of CUDA, which converting ONNX never runs.
"""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

PYTHONS = ((3, 10), (3, 11), (3, 12))  # for which there are wheels of it and of its numpy
MACHINES = ("x86_64", "aarch64")
CPU_TORCH, CPU_TORCH_INDEX = "torch==2.13.0+cpu", "https://download.pytorch.org/whl/cpu"
# It imports pkg_resources, and onnx.mapping, which newer releases lack.
UNDECLARED = ["setuptools<80", "onnx<=1.18.0"]
_ASK = "import importlib.metadata as m; print(*m.requires('rknn-toolkit2'), sep='\\n')"


class Unsupported(Exception):
    """The toolkit has no wheel for this machine."""


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rknn-legalize")


def require_support() -> None:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise Unsupported(f"rknn-toolkit2 needs Linux on {' or '.join(MACHINES)}")
    if tuple(sys.version_info[:2]) not in PYTHONS:
        oldest, newest, this = (
            "{}.{}".format(*each) for each in (PYTHONS[0], PYTHONS[-1], sys.version_info)
        )
        raise Unsupported(f"rknn-toolkit2 needs Python {oldest} to {newest}, and this is {this}")


def requirements(declared: list[str], machine: str) -> list[str]:
    """The wheel's own, with OpenCV that needs no display. Its torch for aarch64 has no CUDA."""
    headless = [each.replace("opencv-python", "opencv-python-headless") for each in declared]
    if machine == "x86_64":
        headless = [CPU_TORCH if re.match(r"torch\b", each) else each for each in headless]
    return headless + UNDECLARED


def install(version: str, folder: str | Path | None = None) -> Path:
    """The environment's Python. Raises CalledProcessError after pip has said what is wrong."""
    require_support()
    python = Path(folder or home() / f"toolkit-{version}").absolute() / "bin" / "python"
    release = "importlib.metadata.version('rknn-toolkit2')"
    works = f"import importlib.metadata, rknn.api; assert {release} == {version!r}"
    if (
        python.exists()
        and not subprocess.run([python, "-c", works], capture_output=True).returncode
    ):
        return python

    def run(*command: str | Path) -> None:
        subprocess.run(command, check=True, stdout=2)

    pip: list[str | Path] = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    run(sys.executable, "-m", "venv", python.parent.parent)
    run(*pip, "--no-deps", f"rknn-toolkit2=={version}")
    declared = subprocess.check_output([python, "-c", _ASK], text=True).splitlines()
    wanted = requirements(declared, platform.machine())
    if CPU_TORCH in wanted:  # the user's own index may have it; PyPI has not
        if subprocess.run([*pip, "--no-deps", CPU_TORCH], capture_output=True).returncode:
            run(*pip, "--no-deps", "--index-url", CPU_TORCH_INDEX, CPU_TORCH)
    run(*pip, *wanted)
    run(python, "-c", works)
    return python


if __name__ == "__main__":
    try:
        print(install(*sys.argv[1:]))
    except Unsupported as reason:
        sys.exit(str(reason))
