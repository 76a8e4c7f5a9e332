"""Refreshes the tables that come from the targets and the rules:  python -m docs.tables"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rknn_legalize.passes import RULES
from rknn_legalize.reports.listings import bound_text, source_text
from rknn_legalize.rewrite.rules import STAGES
from rknn_legalize.targets import FAMILIES, LIMITS, TOOLKITS, Target, chips, measured, precisions_of
from rknn_legalize.targets.layout_traps import LAYOUT_TRAPS
from rknn_legalize.targets.traps.register import TRAPS

EACH_FAMILY = [Target.of(family, toolkit=TOOLKITS[0]) for family in FAMILIES]
DOCS = Path(__file__).parent


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |\n" for row in lines)


def families() -> str:
    rows = []
    for family, members in FAMILIES.items():
        fused = sorted(op.removesuffix("Formula") for op in chips.fusions(family, "Conv"))
        cpu = str(len(Target.of(family).cpu_layers))
        rows.append(
            (family, ", ".join(members), ", ".join(precisions_of(family)), cpu, ", ".join(fused))
        )
    return table(("Family", "Chips", "Precision", "CPU layer types", "Fused into a Conv"), rows)


def limits() -> str:
    rows = (
        (f"`{e.id}`", e.sentence, bound_text(e, EACH_FAMILY), source_text(e))
        for e in LIMITS.values()
    )
    return table(("Id", "Limit", "Bound", "Source"), rows)


def operators() -> str:
    placement, groups = measured("placement"), dict[tuple[str, ...], list[str]]()
    for form, row in placement["forms"].items():
        cells: dict[str, dict[str, None]] = {}
        for key, cell in zip(placement["targets"], row.split(), strict=True):
            cells.setdefault(key.split("/")[0], {})[cell.replace("none", "no")] = None
        groups.setdefault(tuple(" / ".join(cell) for cell in cells.values()), []).append(form)
    ordered = sorted(groups, key=lambda row: (-str(row).count("npu"), -str(row).count("cpu"), row))
    return table(
        ("Operators and forms", *FAMILIES), (("; ".join(groups[row]), *row) for row in ordered)
    )


def releases() -> str:
    """Where the older release differs from the default one."""
    (new, old), rows = TOOLKITS, []
    before, after = (measured("placement", each) for each in (new, old))
    for form, row in before["forms"].items():
        cells = zip(before["targets"], row.split(), after["forms"][form].split(), strict=True)
        changes: dict[str, list[str]] = {}
        for key, _, other in (cell for cell in cells if cell[1] != cell[2]):
            changes.setdefault(other.replace("none", "no"), []).append(key)
        if changes:
            places = (f"{at} on {', '.join(keys)}" for at, keys in changes.items())
            rows.append((form, "; ".join(places)))
    for limit, row in measured("bounds", old).items():
        others = [
            f"{n} on {family}"
            for family, n in row.items()
            if n != measured("bounds", new)[limit].get(family)
        ]
        if others:
            rows.append((f"`{limit}`", ", ".join(others)))
    return table(("Form or limit", f"With {old}"), rows)


def traps() -> str:
    messages = {each.name: each for group in TRAPS.values() for each in group}
    rows = []
    for name in sorted(measured("traps")):
        seen = (measured("traps", release)[name] for release in TOOLKITS)
        cells = ["all" if len(each) == len(FAMILIES) else ", ".join(each) for each in seen]
        effect = messages[name].violation.message if name in messages else "a rule avoids it"
        rows.append((f"`{name}`", effect, *cells))
    return table(("Trap", "What happens", *(f"With {release}" for release in TOOLKITS)), rows)


def layout_traps() -> str:
    rows = [(f"`{name}`", each.message) for name, each in sorted(LAYOUT_TRAPS.items())]
    return table(("Trap", "What the toolkit does"), rows)


def rules() -> str:
    sections: dict[str, list[tuple[str, ...]]] = {}
    for rule in RULES.values():
        when = ", ".join(f"`{id_}`" for id_ in rule.repairs) or STAGES[rule.stage]
        when += "; `--optimize`" if rule.faster and rule.repairs else ""
        file = rule.rewrite.__module__.rpartition(".")[2]
        sections.setdefault(file, []).append((f"`{rule.id}`", rule.identity, when))
    head = ("Rule", "Identity", "When")
    return "\n".join(f"### {file}.py\n\n{table(head, rows)}" for file, rows in sections.items())


TABLES = {
    each.__name__: each
    for each in (families, limits, operators, releases, traps, layout_traps, rules)
}


def refreshed(text: str) -> str:
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: found[1] + TABLES[found[2]]() + found[3], text, flags=re.S)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8")
