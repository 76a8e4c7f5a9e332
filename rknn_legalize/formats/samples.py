"""The inputs that both models are run on."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.ir.graph import Tensor

Sample = dict[str, np.ndarray]


def given_samples(
    data: str | Path | Sequence[Mapping[str, Any]],
    inputs: Mapping[str, Tensor],
    ignored: Sequence[str],
) -> list[Sample]:
    if isinstance(data, str | Path):
        path = Path(data)
        files = sorted(path.glob("*.[nN][pP][zZ]")) if path.is_dir() else [path]
        labelled = [(str(file), _read(file)) for file in files]
    else:
        labelled = [(f"sample {index}", dict(sample)) for index, sample in enumerate(data)]
    if not labelled:
        raise UsageError(f"the data {data} holds no .npz file or sample")
    return [_matched(label, arrays, inputs, ignored) for label, arrays in labelled]


def _read(file: Path) -> dict[str, Any]:
    try:
        with np.load(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}") from None
    except (
        ValueError,
        TypeError,
        EOFError,
        AttributeError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        SyntaxError,
        TokenError,
        MemoryError,
    ):
        raise UsageError(
            f"{file} is not an .npz archive, or is damaged; write it with numpy.savez"
        ) from None


def _matched(
    label: str, arrays: dict[str, Any], inputs: Mapping[str, Tensor], ignored: Sequence[str]
) -> Sample:
    if list(arrays) == [f"arr_{index}" for index in range(len(inputs))]:  # saved without names
        arrays = dict(zip(inputs, arrays.values(), strict=True))
    if missing := [name for name in inputs if name not in arrays]:
        raise UsageError(f'{label} lacks the input "{missing[0]}"; it has {", ".join(arrays)}')
    if extra := [name for name in arrays if name not in inputs and name not in ignored]:
        raise UsageError(f'{label} has "{extra[0]}", which is not an input of the model')
    sample = {}
    for name, tensor in inputs.items():
        array = np.asarray(arrays[name])
        if array.shape != tensor.shape or not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
            raise UsageError(
                f'in {label}, "{name}" is {array.dtype} {list(array.shape)}, '
                f"and the model takes {tensor.dtype} {list(tensor.shape)}"
            )
        sample[name] = array.astype(tensor.dtype)
    return sample
