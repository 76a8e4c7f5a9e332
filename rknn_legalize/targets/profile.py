"""What was measured with one release of the toolkit. `python -m benchmarks.profile` writes it."""

import functools
import json
from importlib import resources
from typing import Any

_FOLDER = resources.files(__package__) / "profiles"
TOOLKITS = ("2.5.0", "2.3.2")  # the first is the default


@functools.cache
def measured(table: str, toolkit: str = TOOLKITS[0]) -> dict[str, Any]:
    """One of placement, bounds, traps and engines."""
    return dict(json.loads((_FOLDER / toolkit / f"{table}.json").read_bytes()))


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
