"""The errors that the library raises, each with the exit status that the command gives it."""

from collections.abc import Iterable
from difflib import get_close_matches


class LegalizeError(Exception):
    exit_status = 2


class UsageError(LegalizeError):
    """An option is wrong, or does not match the model."""


class ModelError(LegalizeError):
    """The file is not a usable ONNX model, or is past a resource limit."""


class ToolkitError(LegalizeError):
    """rknn-toolkit2 is missing, or wrote a log that is not understood."""


class VerificationError(LegalizeError):
    """The result differs from the original, or equality could not be established."""

    exit_status = 3


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error for a misspelt name, which suggests the nearest."""
    choices = sorted(known)
    nearest = get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f'did you mean "{nearest[0]}"?' if nearest else f"choose from {', '.join(choices[:12])}"
    return UsageError(f'unknown {kind} "{name}": {hint}')
