"""A decoder's ports, and how a step of its fixed form stands for one of the original."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor

Run = Callable[[Sample], Sample]


def resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Cache(NamedTuple):
    input: str
    output: str  # in the fixed form, only the new row
    axis: int

    def rows(self, array: np.ndarray, start: int, stop: int | None = None) -> np.ndarray:
        """A view."""
        return array[(*[slice(None)] * self.axis, slice(start, stop))]

    def with_row(self, array: np.ndarray, position: int, row: np.ndarray) -> np.ndarray:
        written = array.copy()
        self.rows(written, position, position + 1)[...] = row
        return written


class Follower(NamedTuple):
    """An input of the original that the position decides: itself, or a mask that hides nothing."""

    dtype: np.dtype
    shape: tuple[int, ...]
    axis: int | None = None  # along which a mask grows
    fill: int = 1  # of a mask; 0 if it is added

    def at(self, position: int) -> np.ndarray:
        if self.axis is None:
            return np.full(self.shape, position, self.dtype)
        return np.full(resized(self.shape, self.axis, position + 1), self.fill, self.dtype)


@dataclass(frozen=True)
class Decoder:
    original: Source  # with symbolic sizes
    length: int
    caches: Sequence[Cache]
    followers: Mapping[str, Follower]
    position: str  # the fixed form's input
    inputs: Mapping[str, Tensor]  # of the fixed form
    unread: Mapping[str, Tensor]  # inputs of the original, whose values count for nothing
    constants: Mapping[str, np.ndarray]  # its outputs that depend on nothing
    grows: bool = True  # otherwise the original's cache has a fixed length too

    @property
    def made(self) -> list[str]:
        """The inputs of the fixed form that no caller gives."""
        return [self.position, *(cache.input for cache in self.caches)]

    def position_in(self, feeds: Sample) -> int:
        return int(feeds[self.position].item())

    def at(self, position: int) -> Sample:
        like = self.inputs[self.position]
        return {self.position: np.full(like.shape, position, like.dtype)}

    def as_it_was(self, later: Sample, position: int) -> Sample:
        """The caches at an earlier position."""
        caches = {cache.input: later[cache.input].copy() for cache in self.caches}
        for cache in self.caches:
            cache.rows(caches[cache.input], position)[...] = 0
        return caches

    def for_original(self, feeds: Sample) -> Sample:
        """The same step, from the inputs of the fixed form."""
        position = self.position_in(feeds)
        given = feeds | {name: np.zeros(t.shape, t.dtype) for name, t in self.unread.items()}
        given |= {name: each.at(position) for name, each in self.followers.items()}
        if self.grows:
            given |= {c.input: c.rows(feeds[c.input], 0, position) for c in self.caches}
        return given

    def _position_of(self, feeds: Sample) -> int:
        if not self.grows:
            return self.position_in(feeds)
        lengths = {np.shape(feeds[cache.input])[cache.axis] for cache in self.caches}
        if len(lengths) > 1:
            raise UsageError("the caches must all have one length")
        return int(lengths.pop())

    def _for_fixed(self, feeds: Sample) -> Sample:
        wanted = (name for name in self.inputs if name != self.position or not self.grows)
        if missing := [name for name in wanted if name not in feeds]:
            raise UsageError(f'the simulator needs the input "{missing[0]}"')
        if not 0 <= (position := self._position_of(feeds)) < self.length:
            raise UsageError(f"the position is {position}, and must be below {self.length}")
        for name, follower in self.followers.items():
            if name in feeds and not np.array_equal(feeds[name], follower.at(position)):
                raise UsageError(f'"{name}" must follow the position, and hide nothing')
        given = feeds | self.at(position)
        for cache in self.caches if self.grows else ():
            like = self.inputs[cache.input]
            given[cache.input] = full = np.zeros(like.shape, like.dtype)
            cache.rows(full, 0, position)[...] = feeds[cache.input]
        return given

    def as_original(self, fixed: Run) -> Run:
        """With the original's inputs and outputs."""

        def run(feeds: Sample) -> Sample:
            outputs = fixed(given := self._for_fixed(feeds))
            position = self.position_in(given)
            for cache in self.caches:
                whole = cache.with_row(
                    np.asarray(given[cache.input]), position, outputs[cache.output]
                )
                outputs[cache.output] = cache.rows(whole, 0, position + 1) if self.grows else whole
            return outputs | dict(self.constants)

        return run
