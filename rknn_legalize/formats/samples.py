"""The user's inputs: arrays, pictures, or the toolkit's list of them. Each is read when needed."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.formats import pixels
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options

Sample = dict[str, np.ndarray]
Loader = Callable[[], Sample]
_KINDS = ((".npz",), pixels.SUFFIXES, (".npy",))  # of which a folder's first that suits is taken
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


@dataclass
class Samples(Sequence[Sample]):
    loaders: list[Loader]
    files: tuple[Path, ...] = ()

    @classmethod
    def mapped(cls, samples: Sequence[Sample], change: Callable[[Sample], Sample]) -> Samples:
        def load(index: int) -> Sample:
            return change(samples[index])

        return cls([partial(load, index) for index in range(len(samples))])

    def __len__(self) -> int:
        return len(self.loaders)

    def __getitem__(self, index: Any) -> Any:
        return Samples(self.loaders[index]) if isinstance(index, slice) else self.loaders[index]()


def spread(samples: Sequence[Sample], most: int) -> Sequence[Sample]:
    """At most this many, from all over, since a folder is often sorted by class."""
    chosen = np.linspace(0, len(samples) - 1, min(most, len(samples))).round().astype(int)
    return Samples([partial(samples.__getitem__, int(index)) for index in chosen])


def given_samples(options: Options, inputs: Mapping[str, Tensor]) -> Samples:
    reader, data = _Reader(options, inputs), options.data
    if isinstance(data, str | Path):
        loaders = reader.folder(Path(data)) if Path(data).is_dir() else reader.file(Path(data))
    else:
        loaders = [
            each
            for i, arrays in enumerate(data or ())
            for each in reader.stack(f"sample {i}", partial(dict, arrays))
        ]
    if not loaders:
        raise UsageError(f"the data {data} holds no .npz file, .npy file, picture or sample")
    return Samples(loaders, tuple(reader.files))


class _Reader:
    def __init__(self, options: Options, inputs: Mapping[str, Tensor]) -> None:
        self.options, self.inputs, self.files = options, inputs, list[Path]()

    def folder(self, folder: Path) -> list[Loader]:
        """Its own files or, if none of them is a sample, those of the folders in it."""
        problems = []
        for pattern in ("*", "**/*"):
            visible = [
                p
                for p in sorted(folder.glob(pattern))
                if p.is_file() and not p.name.startswith(".")
            ]
            for suffixes in _KINDS:
                if files := [path for path in visible if path.suffix.lower() in suffixes]:
                    try:
                        first = self.file(files[0])
                    except UsageError as problem:  # such as labels.npz among the pictures
                        problems.append(problem)
                        continue
                    return first + [each for file in files[1:] for each in self.file(file)]
            if problems:
                raise problems[0]
        return []

    def file(self, path: Path) -> list[Loader]:
        self.files.append(path)
        suffix = path.suffix.lower()
        if suffix == ".txt":
            return self.listing(path)
        if suffix in (*pixels.SUFFIXES, ".npy"):
            return self.row(str(path), [path], raw=False)
        return self.stack(str(path), partial(_archive, path))

    def listing(self, path: Path) -> list[Loader]:
        """The toolkit's dataset.txt: a line for each sample, and in it a file for each input."""
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot read {path} as UTF-8 text: {error}") from None
        loaders = []
        for number, line in enumerate(map(str.strip, lines), 1):
            names = line.split() if len(self.inputs) > 1 else [line]
            files = [Path(name.replace("\\", "/")) for name in names]
            files = [path.parent / f if (path.parent / f).exists() else f for f in files]
            if line:
                self.files += files
                loaders += self.row(f"line {number} of {path}", files, raw=True)
        return loaders

    def row(self, label: str, files: list[Path], raw: bool) -> list[Loader]:
        """A file for each input. `raw` arrays are pixels, as the toolkit's list means them."""
        if len(files) != len(self.inputs):
            raise UsageError(
                f"{label} gives {len(files)} of the model's {len(self.inputs)} inputs: use .npz "
                "files, or a dataset.txt with a file for each input on each line"
            )
        pairs = list(zip(self.inputs.items(), files, strict=True))

        def arrays() -> dict[str, Any]:
            return {name: self.array(file, tensor) for (name, tensor), file in pairs}

        return self.stack(label, arrays, raw)

    def array(self, file: Path, tensor: Tensor) -> np.ndarray:
        if file.suffix.lower() != ".npy":
            return pixels.read_picture(file, tensor, self.options)
        try:
            return np.asarray(np.load(file, mmap_mode="r"))
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror or error}") from None
        except _DAMAGE:
            raise UsageError(f"{file} is not an .npy array, or is damaged") from None

    def stack(
        self, label: str, read: Callable[[], dict[str, Any]], raw: bool = False
    ) -> list[Loader]:
        """Reads once, to check the arrays and to count the samples that they hold."""

        def load(index: int) -> Sample:
            stacks = self.stacks(label, read())
            return {
                name: self.typed(name, stack[index % len(stack), ...], raw)
                for name, stack in stacks.items()
            }

        counts = {len(stack) for stack in self.stacks(label, read()).values()}
        if len(counts - {1}) > 1:
            raise UsageError(f"in {label}, the inputs hold different numbers of samples")
        return [partial(load, index) for index in range(max(counts, default=1))]

    def stacks(self, label: str, arrays: dict[str, Any]) -> Sample:
        inputs = self.inputs
        if list(arrays) == [f"arr_{index}" for index in range(len(inputs))]:  # saved without names
            arrays = dict(zip(inputs, arrays.values(), strict=True))
        if missing := [name for name in inputs if name not in arrays]:
            raise UsageError(f'{label} lacks the input "{missing[0]}"; it has {", ".join(arrays)}')
        if extra := [n for n in arrays if n not in inputs and n not in self.options.fixed_inputs]:
            raise UsageError(f'{label} has "{extra[0]}", which is not an input of the model')
        return {
            name: _stacked(label, name, np.asarray(arrays[name]), t) for name, t in inputs.items()
        }

    def typed(self, name: str, array: np.ndarray, raw: bool) -> np.ndarray:
        tensor = self.inputs[name]
        if raw or array.dtype == np.uint8:
            return pixels.normalized(array, tensor, self.options)
        return array.astype(tensor.dtype)


def _stacked(label: str, name: str, array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """As [samples, *shape]. Bytes may also be pictures with their channels last."""
    shape = tensor.shape
    if (
        array.dtype == np.uint8
        and pixels.channel_axis(shape) == 1
        and array.shape[-3:] == (*shape[2:], shape[1]) != shape[1:]
    ):
        array = np.moveaxis(array, -1, -3)
    along_new_axis = array.ndim == len(shape) + 1 and array.shape[1:] == shape
    along_batch = (
        shape
        and array.ndim == len(shape)
        and array.shape[1:] == shape[1:]
        and not len(array) % max(shape[0], 1)
    )
    fits = array.shape == shape or (array.size and (along_new_axis or along_batch))
    if not fits or not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
        raise UsageError(
            f'in {label}, "{name}" is {array.dtype} {list(array.shape)}, '
            f"and the model takes {tensor.dtype} {list(shape)}"
        )
    return array[None] if array.shape == shape else array.reshape(-1, *shape)


def _archive(file: Path) -> dict[str, Any]:
    try:
        with np.load(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}") from None
    except _DAMAGE:
        raise UsageError(
            f"{file} is not an .npz archive, or is damaged; write it with numpy.savez"
        ) from None
