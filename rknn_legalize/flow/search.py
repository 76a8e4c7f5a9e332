"""The one loop of every search. They differ in their moves and their judge."""

from collections.abc import Callable, Iterable
from typing import TypeVar

State = TypeVar("State")
Move = Callable[[State], Iterable[State]]  # the states to try, from the best so far


def improved(
    best: State,
    moves: Iterable[Move[State]],
    is_better: Callable[[State, State], bool],
    is_done: Callable[[State], bool] = lambda state: False,
) -> State:
    for move in moves:
        for candidate in () if is_done(best) else move(best):
            best = candidate if is_better(candidate, best) else best
            if is_done(best):
                break
    return best
