"""Breaks each rule in turn, by scaling its result, and shows that its tests notice.

    python -m benchmarks.sabotage

The tests are those of sketches/cases/, through the harness that the test suite uses.
"""

import dataclasses
import os
import sys
from unittest import mock

import numpy as np

from rknn_legalize import LegalizeError
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.rules import Rule, RuleSet
from sketches.cases import CASES

FACTOR = 1.01


def scaled(rule: Rule) -> Rule:
    def rewrite(node, target, b, *way):
        if (results := rule.rewrite(node, target, b, *way)) is None:
            return None
        results = [results] if isinstance(results, Tensor) else results
        return [
            b.Mul(each, FACTOR if each.dtype.kind == "f" else np.array(2, each.dtype))
            for each in results
        ]

    return dataclasses.replace(rule, rewrite=rewrite)


def fails(case) -> bool:
    try:
        case.check()
    except (AssertionError, LegalizeError):
        return True
    return False


def main() -> None:
    os.environ.pop("RKNN_TOOLKIT_PYTHON", None)  # it would choose the release of each case
    unnoticed = []
    for rule in RULES.values():
        own = [case for case in CASES.values() if case.rule == rule.id]
        assert not any(map(fails, own)), f"a case of {rule.id} fails as it is"
        broken = RuleSet(scaled(each) if each is rule else each for each in RULES.values())
        with mock.patch("rknn_legalize.flow.rewriting.RULES", broken):
            unnoticed += [] if any(map(fails, own)) else [rule.id]
    print(f"{len(RULES) - len(unnoticed)} of {len(RULES)} broken rules were noticed", *unnoticed)
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    main()
