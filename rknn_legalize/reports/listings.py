"""--list-limits and --list-rules."""

import textwrap
from collections.abc import Mapping

from rknn_legalize.targets import Target
from rknn_legalize.targets.limits import LIMITS, MANUAL, Limit


def bound_text(limit: Limit, target: Target | None = None) -> str:
    if not isinstance(limit.bound, Mapping):
        return "" if limit.bound is None else f"at most {limit.bound}"
    if target:
        bound = limit.bound.get(target.family)
        return f"at most {bound}" if bound else "no limit"
    families: dict[int, list[str]] = {}
    for family, bound in limit.bound.items():
        families.setdefault(bound, []).append(family)
    return "; ".join(f"at most {bound} on {', '.join(names)}" for bound, names in families.items())


def source_text(limit: Limit) -> str:
    return ("manual" if limit.source == MANUAL else "measured") + (
        "" if limit.default else ", off by default"
    )


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"{name:<26}", subsequent_indent=" " * 26)


def limits_listing(target: Target | None) -> str:
    entries = []
    for limit in LIMITS.values():
        sentence = ": ".join(filter(None, (limit.sentence, bound_text(limit, target))))
        entries.append(_entry(limit.id, f"{sentence} ({source_text(limit)})"))
    return "\n".join(entries)


def rules_listing() -> str:
    from rknn_legalize.rules import all_rules  # the rules import onnx

    return "\n".join(_entry(rule.id, rule.identity) for rule in all_rules().values())
