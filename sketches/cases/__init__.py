"""A small model for every rule. The tests run each through the harness and the vendor compiler."""

from sketches.cases import arithmetic, blocks, moves, statistics, windows
from sketches.cases.case import CASES, Case

# Importing a module registers its cases.
__all__ = ["CASES", "Case", "arithmetic", "blocks", "moves", "statistics", "windows"]
