"""Sentences and tables that the terminal and the page share."""

from collections.abc import Iterable

from rknn_legalize.records import Finding, Report, Rewrite

BOARD = "Figures are estimates; nothing was measured on a board."


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def nodes_with(report: Report, severity: str) -> int:
    return len({each.node for each in report.findings if each.severity == severity})


def verdict(report: Report) -> str:
    chip = f"{report.platform} ({report.precision})"
    if not report.fits:
        stuck = {each.node for each in report.errors if not each.repairable}
        if report.verification:
            return f"Does not fit {chip}: {counted(len(stuck), 'node')} left"
        outlook = (
            f"{counted(len(stuck), 'node')} would be left" if stuck else "a real run repairs it"
        )
        return f"Does not fit {chip} as it is; {outlook}"
    details = [
        f"{counted(count, 'node')} {text}"
        for severity, text in (("cpu", "on the CPU"), ("unchecked", "not checked"))
        if (count := nodes_with(report, severity))
    ]
    return f"Fits {chip}" + (f", with {' and '.join(details)}" if details else "")


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups of findings with one cause, those that block the model first."""
    groups: dict[tuple[bool, bool, str, str], list[Finding]] = {}
    for each in findings:
        groups.setdefault((each.severity != "error", each.repairable, each.id, each.op), []).append(
            each
        )
    return [groups[key] for key in sorted(groups)]


def by_rule(rewrites: Iterable[Rewrite]) -> list[list[Rewrite]]:
    """Groups of rewrites by one rule, those that repair a limit first."""
    groups: dict[str, list[Rewrite]] = {}
    for each in rewrites:
        groups.setdefault(each.rule, []).append(each)
    return sorted(groups.values(), key=lambda group: not group[0].limit)


def cost_rows(report: Report) -> list[tuple[str, ...]]:
    """A label, and a cell for before and for after."""
    costs = [cost for cost in (report.cost_before, report.cost_after) if cost]
    rows = [
        ("operators", *(f"{cost.operators:,}" for cost in costs)),
        ("estimated cycles", *(f"{cost.cycles:,}" for cost in costs)),
        ("weights", *(size_text(cost.weight_bytes) for cost in costs)),
        ("working memory", *(size_text(cost.memory_bytes) for cost in costs)),
        ("load from eMMC / SD", *(f"{c.load_ms_emmc:.0f} / {c.load_ms_sd:.0f} ms" for c in costs)),
    ]
    if report.compiled:
        builds = (report.compiled_before, report.compiled)[-len(costs) :]
        for label, field in (
            ("cycles", "cycles"),
            ("weights", "weight_bytes"),
            ("memory", "memory_bytes"),
            (".rknn file", "file_bytes"),
        ):
            shown = "{:,}".format if field == "cycles" else size_text
            cells = [
                shown(getattr(build, field)) if build.outcome == "built" else build.outcome
                for build in builds
                if build
            ]
            rows.append((f"compiler: {label}", *[""] * (len(costs) - len(cells)), *cells))
    return rows


def interface_lines(report: Report) -> list[str]:
    """How to put the written parts together again."""
    lines = [
        f'"{split.output}" is now {", ".join(split.parts)}: concatenate them on axis {split.axis}'
        for split in report.split_outputs
    ]
    for part in report.host_parts:
        ends = f"{', '.join(part.inputs)} -> {', '.join(part.outputs)}"
        lines.append(f"Host {part.role}, {counted(part.operators, 'operator')}: {ends}")
    return lines
