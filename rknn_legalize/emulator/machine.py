"""Links programs with the SDK's library and driver.c, and runs them in qemu."""

import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from rknn_legalize.emulator.sdk import CROSS_COMPILER, QEMU, Sdk
from rknn_legalize.emulator.transcript import Transcript
from rknn_legalize.errors import ToolkitError
from rknn_legalize.targets import Target, boards

HERE = Path(__file__).parent
UCLIBC = "libc.so.0"  # which the library asks for; an empty one leaves its calls to glibc
PATIENCE = 600  # seconds, in which qemu gets through some hundred billion instructions


class Emulator:
    """It keeps its files in `scratch`."""

    def __init__(self, sdk: Sdk, scratch: Path) -> None:
        self.sdk, self.folder = sdk, Path(tempfile.mkdtemp(dir=scratch))

    def _gcc(self, *arguments: str | Path) -> str:
        command = [CROSS_COMPILER, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, input="", capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            causes = [line for line in done.stderr.splitlines() if "warning" not in line]
            raise ToolkitError(
                f"{CROSS_COMPILER} cannot link a program with {self.sdk.library}: "
                f"{' '.join(causes[:2])}"
            )
        return done.stdout.strip()

    @cached_property
    def _launcher(self) -> list[str | Path]:
        """Also puts the libraries where a program will look for them."""
        self._gcc("-shared", "-x", "c", "-", "-o", UCLIBC)
        (self.folder / self.sdk.library.name).symlink_to(self.sdk.library)
        system = Path(self._gcc("-print-file-name=libc.so.6")).resolve().parents[1]
        return [QEMU, "-L", system]

    def linked(self, sources: Sequence[Path], name: str) -> list[str | Path]:
        """The command that runs the program."""
        launcher, program = self._launcher, self.folder / name
        inputs: list[str | Path] = [*sources, HERE / "driver.c", self.sdk.library.name]
        linking = "-Wl,--wrap=rknn_set_io_mem,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN"
        self._gcc("-O2", f"-I{self.sdk.header.parent}", *inputs, linking, "-lm", "-o", program)
        return [*launcher, program]

    @cached_property
    def probe(self) -> list[str | Path]:
        return self.linked([HERE / "probe.c"], "probe")

    def run(
        self,
        command: Sequence[str | Path],
        target: Target,
        folder: Path,
        good_statuses: Collection[int] = (0,),
    ) -> Transcript:
        launcher, *arguments = command
        binds_pictures = boards.binds_pictures_in_emulation(target.family)
        settings = [] if binds_pictures else ["-E", "LEAVE_PICTURES_UNBOUND=1"]
        try:
            done = subprocess.run(
                [launcher, "-U", "LD_LIBRARY_PATH", "-U", "LD_PRELOAD", *settings, *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return Transcript([f"it did not finish in {PATIENCE} s"])
        transcript = Transcript.read(done.stdout)
        if done.returncode not in good_statuses and not transcript.errors:
            last_words = done.stdout.strip().splitlines()[-1:]
            transcript.errors = [": ".join([f"status {done.returncode}", *last_words])]
        return transcript

    def try_file(self, rknn: bytes, target: Target) -> Transcript:
        """Loads it, binds its ports, and runs it once."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            Path(folder, "model.rknn").write_bytes(rknn)
            return self.run([*self.probe, "model.rknn"], target, Path(folder))

    def try_selftest(self, files: Mapping[str, bytes], name: str, target: Target) -> Transcript:
        """Of a board's folder. With no NPU its answers differ, which is its status 1."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            for file in (each for each in files if each.startswith(("selftest.", f"{name}."))):
                Path(folder, file).write_bytes(files[file])
            sources = [Path(folder, "selftest.c"), Path(folder, f"{name}.c")]
            return self.run(self.linked(sources, "selftest"), target, Path(folder), (0, 1))
