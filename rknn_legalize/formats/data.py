"""--data: finds the user's samples among arrays, pictures, sounds or the toolkit's list."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.formats import pictures, sounds
from rknn_legalize.formats.arrays import read_archive, read_array, stacked, tiled
from rknn_legalize.formats.pixels import Given, Pixels, pixel_inputs
from rknn_legalize.formats.samples import Sample, Samples, spread
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options

_KINDS = ((".npz",), pictures.SUFFIXES, sounds.SUFFIXES, (".npy",))
INSPECTED = 16  # samples, whose values tell pixels from other inputs


@dataclass(frozen=True)
class Data:
    samples: Sequence[Sample]  # as the model takes them
    pixels: Mapping[str, Pixels]
    clips: Sequence[range] = ()  # runs of samples that follow each other in time
    files: Sequence[Path] = ()
    passed_over: int = 0  # files
    sample_rate: int | None = None  # of sounds
    held: Sequence[str] = ()  # the inputs that are the same at every step of a clip


@dataclass(eq=False)
class _Stack:
    """The samples of one file, or of one line of a list."""

    read: Callable[[], Sample]  # for each input, an array of [samples, *shape]
    count: int
    forms: dict[str, Given]
    file: Path | None = None
    varying: Collection[str] = ()  # the inputs that differ between its samples


class MissingInput(UsageError):
    """The data has nothing for one of the model's inputs."""


class _Stray(UsageError):
    """A file that was never meant as a sample, such as the labels."""


def cut_to(sample: Sample, inputs: Mapping[str, Tensor]) -> Sample:
    return {name: tiled(array, inputs[name].shape) for name, array in sample.items()}


def at_size(data: Data, inputs: Mapping[str, Tensor]) -> Data:
    """A few of the samples, cut to another size."""
    cut = functools.partial(cut_to, inputs=inputs)
    return Data(Samples.mapped(spread(data.samples, INSPECTED), cut), data.pixels)


def read_data(
    options: Options,
    inputs: Mapping[str, Tensor],
    other_sizes: Sequence[Mapping[str, Tensor]] = (),
    spare: Collection[str] = (),
) -> Data:
    """Arrays of another size are repeated to fill the inputs. `spare` ones are passed over."""
    reader, given = _Reader(options, inputs, other_sizes, spare), options.data
    if isinstance(given, str | Path):
        stacks = reader.folder(Path(given)) if Path(given).is_dir() else reader.file(Path(given))
    else:
        stacks = [
            reader.stack(f"sample {number}", functools.partial(dict, arrays))
            for number, arrays in enumerate(given or ())
        ]
    if not stacks:
        raise UsageError(f"the data {given} holds no .npz, .npy or .wav file, picture or sample")
    reader.require_one_rate()
    latest = functools.lru_cache(1)(lambda stack: stack.read())

    def load(stack: _Stack, index: int) -> Sample:
        return {name: each[index % len(each), ...] for name, each in latest(stack).items()}

    stored = Samples([functools.partial(load, s, i) for s in stacks for i in range(s.count)])
    forms = {name: max(stack.forms[name] for stack in stacks) for name in inputs}
    pixels = pixel_inputs(inputs, options, forms, spread(stored, INSPECTED))

    def typed(name: str, array: np.ndarray) -> np.ndarray:
        if name in pixels and (array.dtype == np.uint8 or pixels[name].floats_are_pixels):
            array = pixels[name].normalized(array)
        return array.astype(inputs[name].dtype)

    samples = Samples.mapped(stored, lambda sample: {n: typed(n, a) for n, a in sample.items()})
    rate = next(iter(reader.rates), None)
    varying = {name for stack in stacks for name in stack.varying}
    held = [name for name in inputs if varying and name not in varying]
    return Data(samples, pixels, _clips(stacks), reader.files, reader.passed_over, rate, held)


def _clips(stacks: list[_Stack]) -> list[range]:
    """A file of several steps is a clip, and so are a folder's files of one step each."""

    def clip_of(stack: _Stack) -> object:
        return stack if stack.count > 1 else stack.file and stack.file.parent

    clips, start = [], 0
    for _, run in groupby(stacks, clip_of):
        clips.append(range(start, start := start + sum(stack.count for stack in run)))
    return clips


def _files_in(folder: Path) -> Iterator[Path]:
    """At any depth, through links too, and each folder once."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))


@dataclass
class _Reader:
    options: Options
    inputs: Mapping[str, Tensor]
    other_sizes: Sequence[Mapping[str, Tensor]]
    spare: Collection[str]
    files: list[Path] = field(default_factory=list)
    passed_over: int = 0
    rates: dict[int, Path] = field(default_factory=dict)  # each with a sound that has it

    def folder(self, folder: Path) -> list[_Stack]:
        """The kind of file that gives most samples."""
        found, kinds, problems = list(_files_in(folder)), [], list[UsageError]()
        for suffixes in _KINDS:
            files = [path for path in found if path.suffix.lower() in suffixes and path.is_file()]
            try:
                kinds.append(self.without_strays(files))
            except UsageError as problem:
                if len(files) > len(found) / 2 and not isinstance(problem, _Stray):
                    raise  # most files are of this kind, so these are the samples
                problems.append(problem)
                kinds.append([])
        stacks = max(kinds, key=lambda kind: sum(stack.count for stack in kind))
        if problems and not stacks:
            raise problems[0]
        if stacks is not kinds[_KINDS.index(sounds.SUFFIXES)]:
            self.rates.clear()
        self.files = [stack.file for stack in stacks if stack.file]
        self.passed_over = len(found) - len(stacks)
        return stacks

    def without_strays(self, files: list[Path]) -> list[_Stack]:
        stacks, strays = [], []
        for file in files:
            try:
                stacks += self.file(file)
            except _Stray as stray:
                strays.append(stray)
        if strays and not stacks:
            raise strays[0]
        return stacks

    def file(self, path: Path) -> list[_Stack]:
        self.files.append(path)
        suffix = path.suffix.lower()
        if suffix == ".txt":
            return self.listing(path)
        if suffix in (*pictures.SUFFIXES, *sounds.SUFFIXES, ".npy"):
            stack = self.row(str(path), [path], Given.ARRAYS)
        else:
            stack = self.stack(str(path), functools.partial(read_archive, path))
        stack.file = path
        return [stack]

    def listing(self, path: Path) -> list[_Stack]:
        """The toolkit's dataset.txt: a line for each sample, and in it a file for each input."""
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot read {path} as UTF-8 text: {error}") from None
        stacks = []
        for number, line in enumerate(map(str.strip, lines), 1):
            names = line.split() if len(self.inputs) > 1 else [line]
            files = [Path(name.replace("\\", "/")) for name in names]
            files = [path.parent / f if (path.parent / f).exists() else f for f in files]
            if line:
                self.files += files
                stacks.append(self.row(f"line {number} of {path}", files, Given.LISTED))
        return stacks

    def row(self, label: str, files: list[Path], form: Given) -> _Stack:
        """A file for each input."""
        if len(files) != len(self.inputs):
            raise MissingInput(
                f"{label} gives {len(files)} of the model's {len(self.inputs)} inputs: use .npz "
                "files, or a dataset.txt with a file for each input on each line"
            )
        by_input = dict(zip(self.inputs, files, strict=True))

        def arrays() -> Sample:
            return {name: self.array(file, self.inputs[name]) for name, file in by_input.items()}

        stack = self.stack(label, arrays, form)
        for name, file in by_input.items():
            if file.suffix.lower() in pictures.SUFFIXES:
                stack.forms[name] = Given.PICTURES
        return stack

    def array(self, file: Path, tensor: Tensor) -> np.ndarray:
        if file.suffix.lower() in sounds.SUFFIXES:
            windows, rate = sounds.read_sound(file, tensor, self.options.hop)
            self.rates.setdefault(rate, file)
            return windows
        if file.suffix.lower() != ".npy":
            return pictures.read_picture(file, tensor, self.options)
        array = read_array(file)
        if array.ndim < 2 <= tensor.rank and array.shape != tensor.shape[1:]:
            raise _Stray(f'{file} is {list(array.shape)}, and "{tensor.name}" {list(tensor.shape)}')
        return array

    def stack(self, label: str, read: Callable[[], Sample], form: Given = Given.ARRAYS) -> _Stack:
        """Reads once, to check the arrays and to count the samples that they hold."""

        def checked() -> Sample:
            arrays = self.by_input(label, read())
            return {
                name: self.fitted(label, name, np.asarray(arrays[name])) for name in self.inputs
            }

        arrays = checked()
        counts = {len(each) for each in arrays.values()}
        if len(counts - {1}) > 1:
            raise UsageError(f"in {label}, the inputs hold different numbers of samples")
        forms = {n: Given.BYTES if each.dtype == np.uint8 else form for n, each in arrays.items()}
        varying = [name for name, each in arrays.items() if len(each) > 1]
        if self.options.max_length:
            varying = [name for name in varying if (arrays[name] != arrays[name][0]).any()]
        return _Stack(checked, max(counts, default=1), forms, varying=varying)

    def fitted(self, label: str, name: str, array: np.ndarray) -> np.ndarray:
        tensor = self.inputs[name]
        for other in (size[name] for size in self.other_sizes if size[name].shape != tensor.shape):
            with contextlib.suppress(UsageError):
                smaller = stacked(label, array, other)
                return tiled(smaller, (len(smaller), *tensor.shape))
        return stacked(label, array, tensor)

    def by_input(self, label: str, arrays: Sample) -> Sample:
        inputs = self.inputs
        if list(arrays) == [f"arr_{index}" for index in range(len(inputs))]:  # saved without names
            return dict(zip(inputs, arrays.values(), strict=True))
        if missing := [name for name in inputs if name not in arrays]:
            kind = _Stray if len(missing) == len(inputs) else MissingInput
            raise kind(f'{label} lacks the input "{missing[0]}"; it has {", ".join(arrays)}')
        if extra := [
            n for n in arrays if n not in (*inputs, *self.spare, *self.options.fixed_inputs)
        ]:
            role = "a state" if extra[0] in self.options.states else "not an input of the model"
            raise UsageError(f'{label} has "{extra[0]}", which is {role}')
        return arrays

    def require_one_rate(self) -> None:
        if len(self.rates) > 1:
            listed = ", ".join(f"{file} has {rate} Hz" for rate, file in self.rates.items())
            raise UsageError(f"the sounds differ in rate: {listed}; resample them to the model's")
