"""Rewrites ONNX models to fit Rockchip NPUs, and checks that they compute the same."""

import importlib
from typing import TYPE_CHECKING, Any

from rknn_legalize.errors import (
    LegalizeError,
    ModelError,
    ToolkitError,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from rknn_legalize.api import Options, Report, Result, check, legalize

__version__ = "0.4.0"
__all__ = [
    "LegalizeError",
    "ModelError",
    "Options",
    "Report",
    "Result",
    "ToolkitError",
    "UsageError",
    "VerificationError",
    "check",
    "legalize",
]


def __getattr__(name: str) -> Any:
    """The API imports onnx, which takes a second that `--help` should not spend."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("rknn_legalize.api"), name)
