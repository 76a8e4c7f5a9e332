"""Reads .npy and .npz files, and fits arrays to a model's inputs."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.pictures import channel_axis
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor

_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    AttributeError,
    RuntimeError,
    SyntaxError,
    MemoryError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextlib.contextmanager
def _reading(file: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}") from None
    except _DAMAGE:
        raise UsageError(f"{file} {problem}") from None


def read_array(file: Path) -> np.ndarray:
    with _reading(file, "is not an .npy array, or is damaged"):
        return np.asarray(np.load(file, mmap_mode="r"))


def read_archive(file: Path) -> Sample:
    problem = "is not an .npz archive, or is damaged; write it with numpy.savez"
    with _reading(file, problem), np.load(file) as archive:
        return dict(archive)


def _in_layout(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Bytes may be pictures with their channels last, or with no axis for their one channel."""
    if array.dtype != np.uint8 or not (axis := channel_axis(shape)):
        return array
    plane = shape[2:] if axis == 1 else shape[1:3]
    if array.shape[-3:] == shape[1:]:
        return array
    if axis == 1 and array.shape[-3:] == (*plane, shape[1]):
        return np.moveaxis(array, -1, -3)
    if shape[axis] == 1 and array.shape[-2:] == plane:
        return array.reshape(*array.shape[:-2], *shape[1:])
    return array


def tiled(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Repeated or cut off along each axis."""
    places = (np.arange(wanted) % size for wanted, size in zip(shape, array.shape, strict=True))
    return array if array.shape == shape else array[np.ix_(*places)]


def stacked(label: str, given: np.ndarray, tensor: Tensor) -> np.ndarray:
    """As [samples, *shape]. They may lie along the batch or a new axis, or have no batch."""
    shape, array = tensor.shape, _in_layout(given, tensor.shape)
    along_new_axis = array.ndim == len(shape) + 1 and array.shape[1:] == shape
    along_batch = (
        shape
        and array.ndim == len(shape)
        and array.shape[1:] == shape[1:]
        and not len(array) % max(shape[0], 1)
    )
    is_one = shape in (array.shape, (1, *array.shape))
    fits = is_one or (array.size and (along_new_axis or along_batch))
    if not fits or not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
        raise UsageError(
            f'in {label}, "{tensor.name}" is {given.dtype} {list(given.shape)}, '
            f"and the model takes {tensor.dtype} {list(shape)}"
        )
    return array.reshape(1 if is_one else -1, *shape)
