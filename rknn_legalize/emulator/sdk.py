"""--sdk: a board's runtime library and its header, and the programs that it takes to run them."""

import hashlib
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rknn_legalize.errors import ToolkitError

QEMU, CROSS_COMPILER = "qemu-arm", "arm-linux-gnueabihf-gcc"
DEBIAN_PACKAGES = {QEMU: "qemu-user", CROSS_COMPILER: "gcc-arm-linux-gnueabihf"}
IN_REPOSITORY = "rknpu2/runtime/Linux/librknn_api"
SOURCE = (
    "a copy of github.com/airockchip/rknn-toolkit2, or a folder with the board's librknnmrt "
    "and rknn_api.h"
)


@dataclass(frozen=True)
class Sdk:
    header: Path
    library: Path

    @classmethod
    def at(cls, given: str | Path) -> "Sdk":
        """Raises ToolkitError if anything is missing, with what to install."""
        folder = Path(given).expanduser().resolve()
        if not folder.is_dir():
            raise ToolkitError(f"the SDK {given} is no folder: give {SOURCE}")
        root = folder / IN_REPOSITORY if (folder / IN_REPOSITORY).is_dir() else folder
        header = _first(root, ["include", "."], ["rknn_api.h"])
        library = _first(root, ["armhf-uclibc", "lib", "."], ["librknnmrt.so", "librknnmrt.a"])
        if not header or not library:
            missing = "librknnmrt.so" if header else "rknn_api.h"
            raise ToolkitError(f"the SDK {given} has no {missing}: give {SOURCE}")
        if absent := [program for program in DEBIAN_PACKAGES if not shutil.which(program)]:
            packages = " ".join(DEBIAN_PACKAGES[program] for program in absent)
            raise ToolkitError(
                f"running the SDK's library needs {' and '.join(absent)}: "
                f"on Debian or Ubuntu, apt-get install {packages}"
            )
        return cls(header, library)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.library.read_bytes()).hexdigest()


def _first(root: Path, folders: list[str], names: list[str]) -> Path | None:
    paths = (root / folder / name for folder in folders for name in names)
    return next(filter(Path.is_file, paths), None)
