"""The parent's side of a toolkit build."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize.errors import ToolkitError
from rknn_legalize.toolkit.log import Log, read_log

INSTALL = (
    "install it with scripts/install-toolkit.sh from this project's repository, and pass the "
    "path that the script prints as --toolkit-python"
)


@dataclass
class Build:
    outcome: str  # built, error (a file, but also an error line), refused, crashed or timeout
    log: Log
    file_bytes: int = 0
    simulated: list[list[np.ndarray]] = field(default_factory=list)  # per sample, per output


class Toolkit:
    """A running toolkit. Use it in a `with` block; it leaves no file and no process behind."""

    def __init__(self, python: str | Path | None = None, timeout: int = 300) -> None:
        self.python, self.timeout = str(python or sys.executable), timeout

    def __enter__(self) -> "Toolkit":
        with contextlib.ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            command = [self.python, "-B", str(Path(__file__).with_name("worker.py"))]
            try:
                self._worker = subprocess.Popen(
                    [*command, str(self.scratch)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    env=os.environ | {"TMPDIR": str(self.scratch)},
                    start_new_session=True,  # it stops when its input closes, and cleans up
                )
            except OSError as error:
                raise ToolkitError(
                    f"cannot run {self.python}: {error.strerror}; {INSTALL}"
                ) from None
            stack.enter_context(self._worker)
            if reason := self._answer().get("missing"):
                raise ToolkitError(f"{self.python} has no rknn-toolkit2 ({reason}): {INSTALL}")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _answer(self) -> dict[str, Any]:
        assert self._worker.stdout
        try:
            return dict(json.loads(self._worker.stdout.readline()))
        except ValueError:
            raise ToolkitError(f"{self.python} did not start rknn-toolkit2: {INSTALL}") from None

    def build(
        self,
        model: Path,
        platform: str,
        samples: Sequence[Mapping[str, np.ndarray]],
        quantize: bool = True,
        simulate: bool = False,
    ) -> Build:
        """Calibrates on `samples`, whose arrays stand in the order of the model's inputs."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder = Path(name)
            files = [[f"{i}_{j}.npy" for j in range(len(s))] for i, s in enumerate(samples)]
            for names, sample in zip(files, samples, strict=True):
                for file, array in zip(names, sample.values(), strict=True):
                    np.save(folder / file, array)
            job = {
                "model": str(model.resolve()),
                "folder": name,
                "platform": platform,
                "samples": files,
                "quantize": quantize,
                "simulate": simulate,
                "timeout": self.timeout,
            }
            print(json.dumps(job), file=self._worker.stdin, flush=True)
            return _collect(folder, self._answer()["code"], len(samples) if simulate else 0)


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
