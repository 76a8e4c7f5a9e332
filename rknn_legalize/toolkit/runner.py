"""The parent's side of a toolkit build."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize.errors import ToolkitError
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.log import Log, read_log

INSTALL = (
    "`rknn-legalize --install-toolkit` (or scripts/install-toolkit.sh) sets it up, and prints the "
    "path to give as --toolkit-python or in RKNN_TOOLKIT_PYTHON"
)
_ASK_VERSION = "import importlib.metadata as m; print(m.version('rknn-toolkit2'))"
Scaling = Sequence[tuple[list[float], list[float]]]  # the mean and the deviation, for each input


@dataclass
class Build:
    outcome: str  # built, error (a file, but also an error line), refused, crashed or timeout
    log: Log
    file_bytes: int = 0
    simulated: list[list[np.ndarray]] = field(default_factory=list)  # per sample, per output
    file: bytes = b""  # the .rknn file, if it was asked for
    seconds: float = 0

    def lacking(self, target: Target) -> list[str]:
        """The CPU layers that the chip's runtime does not have."""
        return sorted({layer.op for layer in self.log.cpu_layers} - target.cpu_layers)

    def runs_on(self, target: Target) -> bool:
        return self.outcome == "built" and not self.lacking(target)


def find_python(given: str | Path | None) -> str:
    return str(given or os.environ.get("RKNN_TOOLKIT_PYTHON") or sys.executable)


def version_in(python: str) -> str:
    try:
        done = subprocess.run(
            [python, "-c", _ASK_VERSION], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise ToolkitError(f"cannot run {python}: {error.strerror}; {INSTALL}") from None
    if done.returncode or not done.stdout.strip():
        raise ToolkitError(f"{python} has no rknn-toolkit2: {INSTALL}")
    return done.stdout.split()[-1].partition("+")[0]


class Toolkit:
    """Use it in a `with` block; it leaves no file and no process behind.

    Importing the toolkit takes seconds, so that waits for the first build.
    """

    def __init__(self, python: str | Path | None = None, timeout: int = 300) -> None:
        self.python, self.timeout = find_python(python), timeout
        self.version = version_in(self.python)
        self._worker: subprocess.Popen[str] | None = None

    def __enter__(self) -> "Toolkit":
        self._cleanup = contextlib.ExitStack()
        self.scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _started(self) -> "subprocess.Popen[str]":
        if not self._worker:
            self._worker = subprocess.Popen(
                [self.python, "-B", str(Path(__file__).with_name("worker.py")), str(self.scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"TMPDIR": str(self.scratch)},
                start_new_session=True,  # it stops when its input closes, and cleans up
            )
            self._cleanup.enter_context(self._worker)
            if reason := self._answer().get("missing"):
                raise ToolkitError(f"{self.python} has no rknn-toolkit2 ({reason}): {INSTALL}")
        return self._worker

    def _answer(self) -> dict[str, Any]:
        assert self._worker and self._worker.stdout
        try:
            return dict(json.loads(self._worker.stdout.readline()))
        except ValueError:
            raise ToolkitError(f"{self.python} did not start rknn-toolkit2: {INSTALL}") from None

    def build(
        self,
        model: Path,
        platform: str,
        samples: Iterable[Mapping[str, np.ndarray]],
        quantize: bool = True,
        tests: Iterable[Mapping[str, np.ndarray]] = (),
        scaling: Scaling = (),
        keep: bool = False,
        timeout: int | None = None,
    ) -> Build:
        """Calibrates on `samples`, and simulates on `tests`.

        Their arrays stand in the order of the model's inputs, and before any `scaling`.
        """
        worker, folder = self._started(), Path(tempfile.mkdtemp(dir=self.scratch))
        files, simulated = _saved(samples, folder, "sample"), _saved(tests, folder, "test")
        job = {
            "model": str(model.resolve()),
            "folder": str(folder),
            "platform": platform,
            "samples": files,
            "quantize": quantize,
            "simulated": simulated,
            "scaling": list(scaling),
            "timeout": timeout or self.timeout,
        }
        began = time.monotonic()
        print(json.dumps(job), file=worker.stdin, flush=True)
        build = _collect(folder, self._answer()["code"], len(simulated))
        build.seconds = time.monotonic() - began
        if keep and build.outcome == "built":
            build.file = (folder / "model.rknn").read_bytes()
        shutil.rmtree(folder)
        return build


def _saved(samples: Iterable[Mapping[str, np.ndarray]], folder: Path, stem: str) -> list[list[str]]:
    files = []
    for index, sample in enumerate(samples):
        files.append([f"{stem}{index}_{position}.npy" for position in range(len(sample))])
        for file, array in zip(files[-1], sample.values(), strict=True):
            np.save(folder / file, array)
    return files


def _collect(folder: Path, code: int, simulated: int) -> Build:
    log = read_log((folder / "log").read_text(errors="replace"))
    if code:
        return Build({1: "refused", -signal.SIGALRM: "timeout"}.get(code, "crashed"), log)
    if log.errors:
        return Build("error", log)
    if not log.layers:
        raise ToolkitError("the toolkit reported success, but its log has no layer table")
    with (folder / "model.rknn").open("rb") as file:
        if file.read(4) != b"RKNN":
            raise ToolkitError("the toolkit reported success, but did not write an RKNN file")
    outputs = [list(np.load(folder / f"simulated{i}.npz").values()) for i in range(simulated)]
    return Build("built", log, (folder / "model.rknn").stat().st_size, outputs)
