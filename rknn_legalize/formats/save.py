"""Writes models and reports, so that a failure leaves what was there before."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.targets import spelling

INLINE_LIMIT = 2_000_000_000  # bytes of weights; protobuf stops at 2 GiB
_SMALL = 1024  # bytes; shape inference must be able to read these
_ALIGNMENT = 64


def _inline(name: str, array: np.ndarray) -> TensorProto:
    if spelling.wants_numbers(array) and array.nbytes <= _SMALL:
        return helper.make_tensor(name, TensorProto.INT64, array.shape, array.ravel().tolist())
    return numpy_helper.from_array(array, name)


def assemble(source: Source, data: BinaryIO | None = None, location: str = "") -> onnx.ModelProto:
    """The whole model. With `data`, large weights are appended to that file instead."""
    model = source.copy().model
    for name, array in source.weights.items():
        if data is None or array.nbytes <= _SMALL:
            model.graph.initializer.append(_inline(name, array))
            continue
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        data.write(bytes(-data.tell() % _ALIGNMENT))
        for key, value in {
            "location": location,
            "offset": data.tell(),
            "length": array.nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        data.write(np.ascontiguousarray(array).data)
    return model


def write_scratch(source: Source, path: Path) -> Path:
    """For a child process to read; the weights are not copied in memory."""
    with (sidecar := path.with_name(path.name + ".data")).open("wb") as data:
        path.write_bytes(assemble(source, data, sidecar.name).SerializeToString())
    return path


class Transaction:
    """Files are written aside, and all take their names when the `with` block ends well.

    On Linux they have no name until then, so even a kill leaves nothing half written.
    """

    def __init__(self) -> None:
        self._files: list[tuple[BinaryIO, Path]] = []

    def open(self, path: Path) -> BinaryIO:
        folder = path.resolve().parent
        if hasattr(os, "O_TMPFILE"):
            with contextlib.suppress(OSError):  # not every file system has it
                file = os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
                self._files.append((file, path))
                return file
        self._files.append((tempfile.TemporaryFile(dir=folder), path))  # noqa: SIM115
        return self._files[-1][0]

    def model(self, source: Source, path: Path) -> None:
        size = sum(array.nbytes for array in source.weights.values())
        if not source.external and size <= INLINE_LIMIT:
            self.open(path).write(assemble(source).SerializeToString())
            return
        sidecar = path.with_name(path.name + ".data")
        model = assemble(source, self.open(sidecar), sidecar.name)
        self.open(path).write(model.SerializeToString())

    def commit(self) -> None:
        for file, _ in self._files:
            file.flush()
        moves = []
        try:
            for file, path in self._files:
                target = path.resolve()
                moves.append((target.with_name(f".{target.name}.{os.getpid()}"), target))
                _give_name(file, moves[-1][0])
            for aside, target in moves:
                aside.replace(target)
        finally:
            for aside, _ in moves:
                aside.unlink(missing_ok=True)

    def close(self) -> None:
        for file, _ in self._files:
            with contextlib.suppress(OSError):
                file.close()


def _give_name(file: BinaryIO, path: Path) -> None:
    folder = os.open(path.parent, os.O_RDONLY)
    try:  # a folder descriptor makes Python call linkat, which can follow the link
        os.link(f"/proc/self/fd/{file.fileno()}", path.name, dst_dir_fd=folder)
    except OSError:
        file.seek(0)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
    finally:
        os.close(folder)


@contextlib.contextmanager
def transaction() -> Iterator[Transaction]:
    with contextlib.closing(Transaction()) as files:
        try:
            yield files
            files.commit()
        except OSError as error:
            raise UsageError(f"cannot write the result: {error.strerror}") from None
