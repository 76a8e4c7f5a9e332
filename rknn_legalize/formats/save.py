"""Writes models and reports, so that a failure leaves what was there before."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.folders import Folder
from rknn_legalize.targets import spelling

INLINE_LIMIT = 2_000_000_000  # bytes of weights; protobuf stops at 2 GiB
STREAM_LIMIT = 1 << 26  # bytes of weights, past which a file is written in pieces
_SMALL = 1024  # bytes; shape inference must be able to read these
_ALIGNMENT = 64
_GRAPH_FIELD = bytes([7 << 3 | 2])  # ModelProto's field 7, which its length follows


def _inline(name: str, array: np.ndarray) -> TensorProto:
    if spelling.wants_numbers(array) and array.nbytes <= _SMALL:
        return helper.make_tensor(name, TensorProto.INT64, array.shape, array.ravel().tolist())
    return numpy_helper.from_array(array, name)


Place = Callable[[np.ndarray], tuple[str, int]]  # stores an array, and gives its file and offset


def assemble(source: Source, place: Place | None = None) -> onnx.ModelProto:
    """The whole model. With `place`, large weights are stored outside it."""
    model = source.copy().model
    for name, array in source.weights.items():
        if place is None or array.nbytes <= _SMALL:
            model.graph.initializer.append(_inline(name, array))
            continue
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        entries = zip(("location", "offset", "length"), (*place(array), array.nbytes), strict=True)
        for key, value in entries:
            tensor.external_data.add(key=key, value=str(value))
    return model


def _append(data: BinaryIO, location: str, array: np.ndarray) -> tuple[str, int]:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset = data.tell()
    data.write(np.ascontiguousarray(array).data)
    return location, offset


def _varint(number: int) -> bytes:
    """As protobuf writes the one number of this message, after a byte for its field."""
    return onnx.ModelProto(ir_version=number).SerializeToString()[1:]


def _write_inline(source: Source, file: BinaryIO) -> None:
    """One weight at a time, since a whole model and its bytes would be two more copies of all."""

    def fields() -> Iterator[bytes]:
        yield source.model.graph.SerializeToString()
        for name, array in source.weights.items():
            yield onnx.GraphProto(initializer=[_inline(name, array)]).SerializeToString()

    rest = source.copy().model
    rest.ClearField("graph")
    file.write(rest.SerializeToString() + _GRAPH_FIELD + _varint(sum(map(len, fields()))))
    file.writelines(fields())


def write_scratch(source: Source, path: Path) -> Path:
    """For a child process to read; the weights are not copied in memory."""
    with (sidecar := path.with_name(path.name + ".data")).open("wb") as data:
        path.write_bytes(assemble(source, partial(_append, data, sidecar.name)).SerializeToString())
    return path


class Store:
    """Scratch models that share one file of weights, in which each array stands once."""

    def __init__(self, folder: Path) -> None:
        self.data, self.users = folder / "weights", 0
        self._places: dict[int, tuple[np.ndarray, tuple[str, int]]] = {}  # the array keeps its id
        self._paths: list[Path] = []

    def write(self, source: Source, label: str) -> Path:
        def place(array: np.ndarray) -> tuple[str, int]:
            if id(array) not in self._places:
                self._places[id(array)] = array, _append(data, self.data.name, array)
            return self._places[id(array)][1]

        self._paths.append(self.data.with_name(f"{label}{len(self._paths) or ''}.onnx"))
        with self.data.open("ab") as data:
            self._paths[-1].write_bytes(assemble(source, place).SerializeToString())
        return self._paths[-1]

    def leave(self) -> None:
        """The last user to leave frees the disk."""
        self.users -= 1
        if not self.users:
            for path in (self.data, *self._paths):
                path.unlink(missing_ok=True)
            self._places, self._paths = {}, []


class Transaction:
    """Files are written aside, and all take their names when the `with` block ends well.

    On Linux they have no name until then, so even a kill leaves nothing half written.
    """

    def __init__(self) -> None:
        self._files: list[tuple[BinaryIO, Path]] = []
        self._folders: list[Folder] = []
        self._modes: dict[Path, int] = {}
        self.spared: set[Path] = set()  # what the input reads

    def spare(self, paths: Iterable[Path]) -> None:
        self.spared.update(path.resolve() for path in paths)

    def _taken(self, path: Path) -> bool:
        return path.resolve() in self.spared.union(each.resolve() for _, each in self._files)

    def open(self, path: Path, like: Path | None = None) -> BinaryIO:
        """The file keeps the mode of the one that it replaces, or else takes that of `like`."""
        if self._taken(path):
            raise UsageError(
                f"cannot write {path}: this run reads it, or writes another file there"
            )
        if earlier := next((each for each in (path, like) if each and each.exists()), None):
            self._modes[path] = stat.S_IMODE(earlier.stat().st_mode)
        folder = path.resolve().parent
        if hasattr(os, "O_TMPFILE"):
            with contextlib.suppress(OSError):  # not every file system has it
                file = os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
                self._files.append((file, path))
                return file
        self._files.append((tempfile.TemporaryFile(dir=folder), path))  # noqa: SIM115
        return self._files[-1][0]

    def folder(self, path: Path, files: Mapping[str, bytes]) -> None:
        if clash := next(filter(self._taken, (path / name for name in files)), None):
            raise UsageError(
                f"cannot write {clash}: this run reads it, or writes another file there"
            )
        self._folders.append(Folder(path, files))
        self.spare(path / name for name in files)

    def model(self, source: Source, path: Path) -> None:
        size = sum(array.nbytes for array in source.weights.values())
        if not source.external and size <= INLINE_LIMIT:
            if size > STREAM_LIMIT:
                return _write_inline(source, self.open(path))
            self.open(path).write(assemble(source).SerializeToString())
            return
        suffixes = (f".{number}.data" if number else ".data" for number in count())
        sidecars = (path.with_name(path.name + suffix) for suffix in suffixes)
        sidecar = next(each for each in sidecars if not self._taken(each))
        model = assemble(source, partial(_append, self.open(sidecar, like=path), sidecar.name))
        self.open(path).write(model.SerializeToString())

    def commit(self) -> None:
        for file, _ in self._files:
            file.flush()
        moves = []
        try:
            for folder in self._folders:
                folder.prepare()
            for file, path in self._files:
                target = path.resolve()
                moves.append((target.with_name(f".{target.name}.{os.getpid()}"), target))
                _give_name(file, moves[-1][0], self._modes.get(path))
            for folder in self._folders:
                folder.commit()
            for aside, target in moves:
                aside.replace(target)
        finally:
            for folder in self._folders:
                folder.discard()
            for aside, _ in moves:
                aside.unlink(missing_ok=True)

    def close(self) -> None:
        for file, _ in self._files:
            with contextlib.suppress(OSError):
                file.close()


def _linked(file: BinaryIO, path: Path) -> bool:
    """Whether the open file could take this name, as it can only on Linux."""
    if not hasattr(os, "O_TMPFILE"):
        return False
    folder = os.open(path.parent, os.O_RDONLY)
    try:  # a folder descriptor makes Python call linkat, which can follow the link
        os.link(f"/proc/self/fd/{file.fileno()}", path.name, dst_dir_fd=folder)
    except OSError:
        return False
    finally:
        os.close(folder)
    return True


def _give_name(file: BinaryIO, path: Path, mode: int | None) -> None:
    if not _linked(file, path):
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
    if mode is not None:
        path.chmod(mode)


@contextlib.contextmanager
def transaction() -> Iterator[Transaction]:
    with contextlib.closing(Transaction()) as files:
        try:
            yield files
            files.commit()
        except OSError as error:
            raise UsageError(f"cannot write the result: {error.strerror}") from None
