"""A folder that we write. It lists what we wrote, so that nothing of the user's is replaced."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rknn_legalize.errors import UsageError

MANIFEST = ".rknn-legalize.json"
_OF_ONE_MODEL = (".rknn", ".c", ".h")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _untouched(folder: Path) -> set[str]:
    """The files of an earlier run that nobody has changed since."""
    try:
        listed = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
    found = {path.relative_to(folder).as_posix() for path in folder.glob("*/*")}
    found |= {path.name for path in folder.iterdir()}
    present = (name for name in found & listed.keys() if (folder / name).is_file())
    return {name for name in present if _digest((folder / name).read_bytes()) == listed[name]}


def require_free(folder: Path, names: Iterable[str]) -> None:
    if not folder.resolve().parent.is_dir() or (folder.exists() and not folder.is_dir()):
        raise UsageError(
            f"cannot write the folder {folder}: it is a file, or its parent is missing"
        )
    ours, names = _untouched(folder), list(names)
    if others := sorted(name for name in ours.difference(names) if name.endswith(_OF_ONE_MODEL)):
        raise UsageError(
            f"{folder} holds another model ({', '.join(others)}), whose files would be lost: "
            "name another folder, or delete this one"
        )
    for name in names:
        if os.path.lexists(folder / name) and name not in ours:
            raise UsageError(
                f"{folder / name} would be replaced, and it is not as rknn-legalize wrote it: "
                "move it away, or name another folder"
            )


@dataclass
class Folder:
    """It is written aside, and then takes its place."""

    path: Path
    files: Mapping[str, bytes]

    def __post_init__(self) -> None:
        place = self.path.resolve()
        self.aside = (place if place.is_dir() else place.parent) / f".{place.name}.{os.getpid()}"

    def prepare(self) -> None:
        require_free(self.path, self.files)
        manifest = {name: _digest(content) for name, content in self.files.items()}
        for name, content in {
            **self.files,
            MANIFEST: json.dumps(manifest, indent=1).encode(),
        }.items():
            (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.aside / name).write_bytes(content)

    def commit(self) -> None:
        if not self.path.is_dir():
            self.aside.rename(self.path.resolve())
            return
        outdated = _untouched(self.path) - self.files.keys()
        for name in (*self.files, MANIFEST):
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.aside / name).replace(self.path / name)
        for name in outdated:
            (self.path / name).unlink()

    def discard(self) -> None:
        shutil.rmtree(self.aside, ignore_errors=True)
