"""What was measured with one release of the toolkit. `python -m benchmarks.profile` writes it."""

import functools
import json
import re
from importlib import resources
from typing import Any

from rknn_legalize.errors import UsageError

_FOLDER = resources.files(__package__) / "profiles"
TOOLKITS = ("2.5.0", "2.3.2")  # newest first, and that is the default


@functools.cache
def measured(table: str, toolkit: str = TOOLKITS[0]) -> dict[str, Any]:
    """One of placement, bounds, traps and engines."""
    return dict(json.loads((_FOLDER / toolkit / f"{table}.json").read_bytes()))


def toolkit_named(text: str) -> str:
    if (release := text.strip().lower().removeprefix("v")) not in TOOLKITS:
        raise UsageError(
            f'there is no profile for the toolkit "{text}": use {" or ".join(TOOLKITS)}'
        )
    return release


def nearest_toolkit(release: str) -> str:
    """The newest profile that is no newer than this release, or else the oldest."""

    def numbers(text: str) -> list[int]:
        return [int(each) for each in re.findall(r"\d+", text)[:3]]

    ordered = sorted(TOOLKITS, key=numbers, reverse=True)
    return next((each for each in ordered if numbers(each) <= numbers(release)), ordered[-1])


def form(name: str) -> str:
    """The name of a measured form. Modules ask at import, so that a misspelling fails there."""
    if name not in measured("placement")["forms"]:
        raise LookupError(f'no form is called "{name}"')
    return name


def trap(name: str) -> str:
    """Likewise, the name of a measured trap."""
    if name not in measured("traps"):
        raise LookupError(f'no trap is called "{name}"')
    return name
