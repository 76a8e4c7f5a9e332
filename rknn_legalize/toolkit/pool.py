"""Several processes of the toolkit, so that builds run side by side."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Toolkit

Answer = TypeVar("Answer")


class Pool:
    """Use it in a `with` block, from one thread. It starts a process only if the rest are busy."""

    def __init__(self, first: Toolkit, size: int) -> None:
        self.toolkits, self.size = [first], size
        self._busy: dict[Toolkit, Future] = {}  # until their work is asked for, the oldest first

    def __enter__(self) -> "Pool":
        self._cleanup = contextlib.ExitStack()
        self._threads = self._cleanup.enter_context(ThreadPoolExecutor(self.size))
        self._cleanup.enter_context(self.toolkits[0]).launch()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def free_for(self, recipe: Recipe) -> Toolkit:
        """The one that has done most towards this recipe."""
        if len(self._busy) == len(self.toolkits) < self.size:
            first = self.toolkits[0]
            another = Toolkit(first.python, first.timeout, first.sdk, first.version)
            self.toolkits.append(self._cleanup.enter_context(another))
        elif len(self._busy) == len(self.toolkits):
            wait([self._busy.pop(next(iter(self._busy)))])
        free = (each for each in self.toolkits if each not in self._busy)
        chosen = max(free, key=lambda each: (each.holds(recipe), each.has_calibrated(recipe)))
        lenders = [each for each in self.toolkits if each.has_calibrated(recipe)]
        if lenders and chosen not in lenders:
            chosen.borrow_calibration(lenders[0], recipe)
        return chosen

    def start(self, recipe: Recipe, work: Callable[[Toolkit], Answer]) -> Callable[[], Answer]:
        toolkit = self.free_for(recipe)
        future = self._busy[toolkit] = self._threads.submit(work, toolkit)

        def finished() -> Answer:
            answer = future.result()
            if self._busy.get(toolkit) is future:
                del self._busy[toolkit]
            return answer

        return finished
