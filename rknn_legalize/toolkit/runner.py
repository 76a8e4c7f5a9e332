"""The parent's side of a toolkit build."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize.emulator.machine import Emulator
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.emulator.transcript import Transcript
from rknn_legalize.errors import ToolkitError, UsageError
from rknn_legalize.formats.samples import Sample
from rknn_legalize.targets import Target, boards, runtimes
from rknn_legalize.toolkit.calibration import Calibration
from rknn_legalize.toolkit.log import Layer, Log, read_log
from rknn_legalize.toolkit.recipe import Recipe

INSTALL = (
    "`rknn-legalize --install-toolkit` (or scripts/install-toolkit.sh) sets it up, and prints the "
    "path to give as --toolkit-python or in RKNN_TOOLKIT_PYTHON"
)
_ASK_VERSION = "import importlib.metadata as m; print(m.version('rknn-toolkit2'))"
_MACHINE_ERRORS = re.compile(
    r"\[Errno \d+\]|MemoryError|bad_alloc|No space left|ImportError|ModuleNotFoundError"
)
_MODEL_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP")  # any other is from outside
SCRATCH_COPIES = 8  # of the weights: the toolkit's dumps of the graph, and the built file
KEPT_CALIBRATIONS = 3  # each holds several copies of the weights on disk
LEAST_ROOM = 1 << 24  # bytes, for the register commands and the log


@dataclass
class Build:
    outcome: str  # built, error (a file, but also an error line), refused, crashed or timeout
    log: Log
    file_bytes: int = 0
    simulated: list[Sample] = field(default_factory=list)  # the outputs, for each test sample
    file: bytes = b""  # the .rknn file
    seconds: float = 0  # of CPU time if it failed, so that a busy machine is not taken for a hang
    ranges: dict[str, list[float]] = field(default_factory=dict)  # of the ports, if it has a mix
    transcript: Transcript | None = None  # if the board's runtime library was asked

    @property
    def cycles(self) -> int:
        return sum(layer.cycles for layer in self.log.layers)

    @property
    def weight_bytes(self) -> int:
        """The log counts a weight for each layer that reads it, and the file may hold it once."""
        return min(self.log.weight_bytes, self.file_bytes)

    @property
    def command_bytes(self) -> int:
        """The register commands. The log's totals leave them out, and the file holds them."""
        return self.file_bytes - self.weight_bytes

    @property
    def memory_bytes(self) -> int:
        """To work in. If the runtime was asked, all that it took besides the file's content."""
        if self.transcript and self.transcript.pool_bytes:
            return max(self.transcript.pool_bytes - self.file_bytes, 0)
        return self.log.memory_bytes

    def cpu_instructions(self, target: Target) -> int:
        """An estimate. The compiler gives CPU layers no cycles."""
        on_cpu = (layer for layer in self.log.layers if layer.device != "NPU")
        return sum(runtimes.cpu_instructions(e.op, e.values, target.family) for e in on_cpu)

    def refused_layers(self, target: Target) -> list[tuple[Layer, str]]:
        """The CPU layers that the profile says the runtime fails on, each with its form."""
        if self.transcript and not self.transcript.errors:
            return []
        refused = []
        for layer in (each for each in self.log.layers if each.device != "NPU"):
            form = runtimes.refused_form(
                target.family, layer.op, layer.dtype, layer.operands, layer.shapes
            )
            is_lacking = layer in self.log.cpu_layers and layer.op not in target.cpu_layers
            refused += [(layer, form)] if form or is_lacking else []
        return refused

    def objections(self, target: Target) -> list[str]:
        """Why the file does not run: in the runtime's words, if it was asked."""
        if self.transcript:
            return self.transcript.errors
        refused = {f"{layer.op} {form}".strip() for layer, form in self.refused_layers(target)}
        elsewhere = set(self.log.on_cpu_at_other_sizes) - target.cpu_layers
        return [f"no {each} on the CPU" for each in sorted(refused | elsewhere)]

    def runs_on(self, target: Target) -> bool:
        return self.outcome == "built" and not self.objections(target)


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


def installed_version(given: str | Path | None) -> str | None:
    """Of the toolkit that a build would use, if there is one."""
    python = find_python(given)
    with contextlib.suppress(ToolkitError, metadata.PackageNotFoundError):
        if python == sys.executable:
            return metadata.version("rknn-toolkit2").partition("+")[0]
        return version_in(python)
    return None


class Toolkit:
    """Use it in a `with` block; it leaves no file and no process behind.

    Importing the toolkit takes seconds, so that waits for the first build.
    """

    def __init__(
        self,
        python: str | Path | None = None,
        timeout: int = 300,
        sdk: Sdk | None = None,
        version: str = "",
    ) -> None:
        self.python, self.timeout, self.sdk = find_python(python), timeout, sdk
        self.version = version or version_in(self.python)
        self._worker: subprocess.Popen[str] | None = None
        self._is_ready = False
        self._calibrations: dict[str, Calibration | Build] = {}
        self._latest: Recipe | None = None  # whose simulator is running

    def __enter__(self) -> "Toolkit":
        self._cleanup = contextlib.ExitStack()
        self.scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._emulator = Emulator(self.sdk, self.scratch) if self.sdk else None
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def emulator_for(self, target: Target) -> Emulator | None:
        return self._emulator if boards.has_public_runtime(target.family) else None

    def launch(self) -> None:
        """Starts the import, and does not wait for it."""
        if not self._worker:
            self._worker = subprocess.Popen(
                [self.python, "-B", str(Path(__file__).with_name("worker.py")), str(self.scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=_plain_environment() | {"TMPDIR": str(self.scratch)},
                start_new_session=True,  # it stops when its input closes, and cleans up
            )
            self._cleanup.callback(self._stop)

    def _stop(self) -> None:
        assert self._worker and self._worker.stdin
        with self._worker, contextlib.suppress(BrokenPipeError):
            self._worker.stdin.close()  # first, since another thread may wait for an answer
            if not self._is_ready:
                self._worker.kill()

    def _started(self) -> "subprocess.Popen[str]":
        self.launch()
        assert self._worker
        if not self._is_ready and (reason := self._answer().get("missing")):
            raise ToolkitError(f"{self.python} has no rknn-toolkit2 ({reason}): {INSTALL}")
        self._is_ready = True
        return self._worker

    def _answer(self) -> dict[str, Any]:
        assert self._worker and self._worker.stdout
        try:
            return dict(json.loads(self._worker.stdout.readline()))
        except ValueError:
            raise ToolkitError(f"{self.python} did not start rknn-toolkit2: {INSTALL}") from None

    def _ask(self, line: str) -> dict[str, Any]:
        print(line, file=self._started().stdin, flush=True)
        return self._answer()

    def _folder(self, recipe: Recipe) -> Path:
        return self.scratch / ("plain" if recipe.mix is None else recipe.fingerprint)

    def _work(self, step: str, recipe: Recipe, timeout: int | None) -> Build | None:
        """The failure, if there is one."""
        folder, self._latest = self._folder(recipe), None
        if step != "mix":
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            recipe.write(folder)
        weights = sum(array.nbytes for array in recipe.source.weights.values())
        job = {
            "step": step,
            "folder": str(folder),
            "platform": recipe.target.platform,
            "config": dict(recipe.config),
            "quantize": recipe.calibrates,
            "auto_hybrid": recipe.auto_hybrid,
            "timeout": timeout or self.timeout,
            "room": LEAST_ROOM + SCRATCH_COPIES * weights,
        }
        answer = self._ask(json.dumps(job))
        return _failure(folder, answer) if answer["code"] else None

    def calibrate(self, recipe: Recipe, timeout: int | None = None) -> Calibration | Build:
        """For a recipe with a mix. It is done once for all mixes; a Build is its failure."""
        if recipe.fingerprint not in self._calibrations:
            for old in list(self._calibrations)[:-KEPT_CALIBRATIONS]:
                del self._calibrations[old]
                shutil.rmtree(self.scratch / old, ignore_errors=True)
            failure = self._work("calibrate", recipe, timeout)
            found = failure or Calibration.read(self._folder(recipe) / "calibration.json")
            self._calibrations[recipe.fingerprint] = found
        return self._calibrations[recipe.fingerprint]

    def has_calibrated(self, recipe: Recipe) -> bool:
        return isinstance(self._calibrations.get(recipe.fingerprint), Calibration)

    def borrow_calibration(self, lender: "Toolkit", recipe: Recipe) -> None:
        """If the lender has dropped it meanwhile, it is made again when it is needed."""
        with contextlib.suppress(OSError, KeyError):
            (folder := self._folder(recipe)).mkdir(exist_ok=True)
            for name in ("model.model", "model.data"):
                os.link(lender._folder(recipe) / name, folder / name)
            self._calibrations[recipe.fingerprint] = lender._calibrations[recipe.fingerprint]

    def build(self, recipe: Recipe, timeout: int | None = None) -> Build:
        began, folder, ranges = time.monotonic(), self._folder(recipe), {}
        if recipe.mix is not None:
            if isinstance(calibration := self.calibrate(recipe, timeout), Build):
                return calibration
            (folder / "mix.cfg").write_text(json.dumps(calibration.mixed(recipe.mix)))  # is YAML
            for port in recipe.inputs + recipe.outputs:
                if known := calibration.port_range(port, recipe.mix):
                    ranges[port] = list(known)
        if failure := self._work("build" if recipe.mix is None else "mix", recipe, timeout):
            return failure
        build, self._latest = _collect(folder), recipe
        build.seconds, build.ranges = time.monotonic() - began, ranges
        if build.outcome == "built" and (emulator := self.emulator_for(recipe.target)):
            build.transcript = emulator.try_file(build.file, recipe.target)
        return build

    def holds(self, recipe: Recipe) -> bool:
        """Whether it is the latest build."""
        latest = self._latest
        return bool(latest and (latest.fingerprint, latest.mix) == (recipe.fingerprint, recipe.mix))

    def start_simulator(self, recipe: Recipe) -> None:
        if not self.holds(recipe):
            if (build := self.build(recipe)).outcome != "built":
                raise SimulatorFailure(f"the build could not be repeated: {build.outcome}")

    def simulate(self, sample: Sample) -> Sample:
        """The outputs of the latest build in the toolkit's simulator."""
        assert self._latest, "nothing is built"
        recipe, folder = self._latest, self._folder(self._latest)
        np.savez(folder / "inputs.npz", *(sample[name] for name in recipe.inputs))
        if (answer := self._ask(""))["code"]:
            self._latest, errors = None, _failure(folder, answer).log.errors
            raise SimulatorFailure(": ".join(["the toolkit's simulator failed", *errors[-1:]]))
        with np.load(folder / "outputs.npz") as outputs:
            return dict(zip(recipe.outputs, outputs.values(), strict=True))


class SimulatorFailure(ToolkitError):
    """The simulator cannot run a model that was built."""


def _plain_environment() -> dict[str, str]:
    """Without the toolkit's own variables, which change its log and are in no recipe."""
    return {name: text for name, text in os.environ.items() if not name.startswith("RKNN_")}


def _log_in(folder: Path) -> str:
    return (folder / "log").read_text(errors="replace")


def _failure(folder: Path, answer: dict[str, Any]) -> Build:
    """Raises ToolkitError if the machine is at fault and not the model."""
    text, code = _log_in(folder), answer["code"]
    stopped_by = signal.Signals(-code).name if code < 0 else ""
    if not answer["room"]:
        raise ToolkitError(f"the toolkit has no room for its files in {tempfile.gettempdir()}")
    if stopped_by not in ("", "SIGALRM", *_MODEL_SIGNALS):
        raise ToolkitError(f"the toolkit was stopped by {stopped_by}; is memory short?")
    log = read_log(text, whole=False)
    if refused := [line for line in log.errors if line.startswith("E config:")]:
        raise UsageError(f"the toolkit refuses --config: {refused[-1].removeprefix('E config: ')}")
    if cause := next(filter(_MACHINE_ERRORS.search, log.errors), None):
        raise ToolkitError(f"the toolkit cannot work on this machine: {cause}")
    outcome = {"": "refused", "SIGALRM": "timeout"}.get(stopped_by, "crashed")
    return Build(outcome, log, seconds=answer["cpu_seconds"])


def _collect(folder: Path) -> Build:
    log = read_log(_log_in(folder))
    if log.errors:
        return Build("error", log)
    if not log.layers:
        raise ToolkitError("the toolkit reported success, but its log has no layer table")
    file = (folder / "model.rknn").read_bytes()
    if not file.startswith(b"RKNN"):
        raise ToolkitError("the toolkit reported success, but did not write an RKNN file")
    return Build("built", log, len(file), file=file)
