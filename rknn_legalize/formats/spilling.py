"""Keeps a large model's weights in a file, so that they take memory only while they are read."""

import mmap
import tempfile
import weakref

import numpy as np

from rknn_legalize.formats.files import Source

HEAVY = 3 << 28  # bytes of weights
_ALIGNMENT = 64
_MAPS = weakref.WeakSet[mmap.mmap]()


def _weight(*sources: Source) -> int:
    return sum(array.nbytes for each in sources for array in each.weights.values())


def is_heavy(*sources: Source) -> bool:
    """Then memory is saved at any cost in time."""
    return _weight(*sources) > HEAVY


def is_large(*sources: Source) -> bool:
    """Then it is saved where that costs little."""
    return _weight(*sources) > HEAVY // 2


def spill(source: Source) -> None:
    if not is_large(source) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    offsets = {}
    with tempfile.TemporaryFile() as file:  # the map outlives it
        for name, array in source.weights.items():
            offsets[name] = file.seek(-file.tell() % _ALIGNMENT, 1)
            file.write(np.ascontiguousarray(array).data)
        file.truncate()
        _MAPS.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for name, array in source.weights.items():
        source.weights[name] = np.frombuffer(
            mapped, array.dtype, array.size, offsets[name]
        ).reshape(array.shape)


def forget_pages() -> None:
    for mapped in _MAPS:
        mapped.madvise(mmap.MADV_DONTNEED)
