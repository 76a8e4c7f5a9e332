"""--list-limits and --list-rules."""

import textwrap
from collections.abc import Sequence

from rknn_legalize.targets import FAMILIES, TOOLKITS, UNBOUNDED, Target
from rknn_legalize.targets.limits import LIMITS, MANUAL, MEASURED, Limit


def bound_text(limit: Limit, targets: Sequence[Target]) -> str:
    """The limit's bound on these targets, with the families where they differ."""
    families: dict[int, list[str]] = {}
    for target in targets:
        if (bound := target.bound(limit.id)) != UNBOUNDED:
            families.setdefault(bound, []).append(target.family)
    if [len(names) for names in families.values()] == [len(targets)]:
        return f"at most {min(families)}"
    return "; ".join(f"at most {bound} on {', '.join(names)}" for bound, names in families.items())


def source_text(limit: Limit) -> str:
    source = {MANUAL: "manual", MEASURED: "measured"}.get(limit.source, limit.source)
    return source if limit.default else f"{source}, off by default"


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"{name:<26}", subsequent_indent=" " * 26)


def limits_listing(platform: str | None, toolkit: str | None) -> str:
    chips = [platform] if platform else FAMILIES
    entries, targets = [], [Target.of(chip, toolkit=toolkit or TOOLKITS[0]) for chip in chips]
    for limit in LIMITS.values():
        sentence = ": ".join(filter(None, (limit.sentence, bound_text(limit, targets))))
        entries.append(_entry(limit.id, f"{sentence} ({source_text(limit)})"))
    return "\n".join(entries)


def rules_listing() -> str:
    from rknn_legalize.passes import RULES  # the rules import onnx

    return "\n".join(_entry(rule.id, rule.identity) for rule in RULES.values())
