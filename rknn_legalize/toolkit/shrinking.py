"""The fewest items that still have a property, where each test of it is a build."""

from collections.abc import Callable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Test = Callable[[list[Item]], bool]
OVERLAP = 4  # items that both halves hold, as many as most fused patterns have
NARROW = 6 * OVERLAP  # below this, builds are too short for guessing to save anything


def fewest(items: list[Item], holds: Test[Item]) -> list[Item]:
    """`holds` is true of all the items. Of the result, no single one can be left out."""
    if len(guess := _guessed(items, holds)) < len(items) and holds(guess):
        items = guess
    while smaller := next(filter(holds, _halves(items)), None):
        items = smaller
    size = max(len(items) // 4, 1)
    while size:
        for stop in range(len(items), 0, -size):
            if (rest := items[: max(stop - size, 0)] + items[stop:]) and holds(rest):
                items = rest
        size //= 2
    return items


def _guessed(items: list[Item], holds: Test[Item]) -> list[Item]:
    """Tests one half, and else trusts the other: all of it takes about one test of the whole."""
    while len(items) > NARROW:
        middle = len(items) // 2
        late = items[middle - OVERLAP :]  # its maps are smaller, so it builds sooner
        items = late if holds(late) else items[: middle + OVERLAP]
    return items


def _halves(items: list[Item]) -> Iterator[list[Item]]:
    """With the middle, for what lies across the two."""
    if (count := len(items)) > 3:
        yield from (items[: count // 2], items[count // 2 :], items[count // 4 : -count // 4])
