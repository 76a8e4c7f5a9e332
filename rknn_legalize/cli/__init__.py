"""The command."""

from rknn_legalize.cli.command import main, run

__all__ = ["main", "run"]
