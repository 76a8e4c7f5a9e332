"""Sentences and tables that the terminal and the page share."""

from collections.abc import Iterable

from rknn_legalize.records import (
    AccuracySearch,
    Finding,
    Port,
    Report,
    Rewrite,
    SplitOutput,
    megabytes,
)
from rknn_legalize.targets import PLATFORMS, boards

BOARD = "Figures are estimates; nothing was measured on a board."


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nodes_with(report: Report, severity: str) -> int:
    return len({each.node for each in report.findings if each.severity == severity})


def verdict(report: Report) -> str:
    wide = f" and {report.search.wide_type}" if report.search and report.search.wide_type else ""
    chip = f"{report.platform} ({report.precision}{wide})"
    if report.errors and all(each.id == "toolkit.accuracy" for each in report.errors):
        return f"Builds for {chip}, but its answers are noise"
    if not report.fits:
        stuck = {each.node for each in report.errors if not each.repairable}
        if stuck == {""}:
            return f"Does not fit {chip}"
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


def _about(estimate: int) -> str:
    """To two digits, since it is no count."""
    return f"about {float(f'{estimate:.2g}'):,.0f}" if estimate else "0"


def _processor_rows(report: Report, columns: int) -> list[tuple[str, ...]]:
    """The CPU's work, to which the compiler gives no cycles."""
    builds = (report.compiled_before, report.compiled)[-columns:]
    rows: list[tuple[str, ...]] = []
    if any(build and build.cpu_instructions for build in builds):
        cells = (_about(e.cpu_instructions) if e and e.outcome == "built" else "" for e in builds)
        rows.append(("CPU layers: estimated instructions", *cells))
    if report.host_instructions:
        blank = [""] * (columns - 1)
        rows.append(("host's C: estimated instructions", *blank, _about(report.host_instructions)))
    return rows


def cost_rows(report: Report) -> list[tuple[str, ...]]:
    """A label, and a cell for before and for after."""
    costs = [cost for cost in (report.cost_before, report.cost_after) if cost]
    sizes = [
        ("weights", *(megabytes(cost.weight_bytes) for cost in costs)),
        ("register commands", *(megabytes(cost.command_bytes) for cost in costs)),
        ("working memory", *(megabytes(cost.memory_bytes) for cost in costs)),
    ]
    is_built = report.compiled and report.compiled.outcome == "built"
    rows = [
        ("operators", *(f"{cost.operators:,}" for cost in costs)),
        *([] if is_built else sizes),  # the build's own take the place of these estimates
        ("load from eMMC / SD", *(f"{c.load_ms_emmc:.0f} / {c.load_ms_sd:.0f} ms" for c in costs)),
    ]
    if not report.compiled and any(cost.cpu_instructions for cost in costs):
        rows.append(
            (
                "CPU layers: estimated instructions",
                *(_about(cost.cpu_instructions) for cost in costs),
            )
        )
    if report.compiled:
        builds = (report.compiled_before, report.compiled)[-len(costs) :]
        for label, field in (
            ("cycles", "cycles"),
            ("weights", "weight_bytes"),
            ("commands", "command_bytes"),
            ("memory", "memory_bytes"),
            (".rknn file", "file_bytes"),
        ):
            shown = "{:,}".format if field == "cycles" else megabytes
            cells = [
                shown(getattr(build, field)) if build.outcome == "built" else build.outcome
                for build in builds
                if build
            ]
            rows.append((f"compiler: {label}", *[""] * (len(costs) - len(cells)), *cells))
            if field == "cycles":
                rows += _processor_rows(report, len(costs))
    if report.runtime and report.runtime.pool_bytes:
        blank = [""] * (len(costs) - 1)
        rows.append(("runtime: memory in all", *blank, megabytes(report.runtime.pool_bytes)))
    return rows


def _parts(split: SplitOutput) -> str:
    return ", ".join(
        f"{name} ({what})" for name, what in zip(split.parts, split.contents, strict=True)
    )


def interface_lines(report: Report) -> list[str]:
    """How to put the written parts together again."""
    lines = [
        f'"{split.output}" is now {_parts(split)}: concatenate them on axis {split.axis}'
        + (", and take the report's `order` along it" if split.order else "")
        for split in report.split_outputs
    ]
    for part in report.host_parts:
        ends = f": {', '.join(part.inputs)} -> {', '.join(part.outputs)}"
        ends = "" if part.memory_bytes else ends  # --deploy has joined the parts already
        lines.append(f"Host {part.role}, {counted(part.operators, 'operator')}{ends}")
        if part.function and part.c_error is None:
            lines.append(f"  {part.function}() was not compiled or compared: no C compiler found")
        elif part.function:
            lines.append(
                f"  {part.function}() was compiled and compared with the ONNX: "
                f"largest error {part.c_error:.1e}"
            )
    if report.host_weight_bytes:
        lines.append(f"The host maps {megabytes(report.host_weight_bytes)} of tables from a file")
    return lines + _decoder_lines(report)


def _decoder_lines(report: Report) -> list[str]:
    if not (decoder := report.decoder):
        return []
    lines = [
        f"Decoder: {counted(len(decoder.caches), 'cache')} of {decoder.length} rows. A step takes "
        f'"{decoder.position}", and gives the row to write there',
        f"  over a whole sequence, the largest error is {decoder.sequence_error:.1e}",
    ]
    lines += (
        [f"  the position now decides {', '.join(decoder.followers)}"] if decoder.followers else []
    )
    return lines + (
        [f"  {counted(len(decoder.held), 'input')} can hold for a clip"] if decoder.held else []
    )


def data_lines(report: Report) -> list[str]:
    if not (data := report.data):
        return []
    samples, files = counted(data.samples, "sample"), counted(data.passed_over, "file")
    rate = f" at {data.sample_rate:,} Hz" if data.sample_rate else ""
    return [f"Data: {samples} read{rate}, {files} passed over"]


def cpu_lines(report: Report) -> list[str]:
    counts = report.compiled.cpu_layer_counts if report.compiled else {}
    listed = ", ".join(f"{count} {op}" for op, count in counts.items())
    return [f"On the CPU in this build: {listed}"] if counts else []


def accuracy_lines(report: Report) -> list[str]:
    lines = []
    for each in report.accuracy:
        figures = [f"cosine {each.cosine:.5f}"]
        if each.parts:
            worst = min(each.parts, key=lambda part: part.decibels)
            where = f" in {worst.name.removeprefix(each.output + ', ')}" if each.parts[1:] else ""
            figures.insert(0, f"{worst.decibels:.1f} dB against its variation{where}")
        figures += (f"{e.name}: {e.share:.1%} of {e.count:,} agree" for e in each.agreements)
        lines.append(f'Simulated, {each.model} "{each.output}": {", ".join(figures)}')
    return lines


def search_lines(report: Report, every: bool) -> list[str]:
    if not (search := report.search):
        return []
    goal = "your metric" if search.goal is None else f"the goal of {search.goal:g} dB"
    judged = counted(search.judged_samples, "held-out sample")
    verb = "meets" if search.met else "misses"
    doubt = f" +- {search.uncertainty:.1f}" if search.uncertainty else ""
    lines = [f"Accuracy: {search.reached:.1f}{doubt} dB on {judged}, which {verb} {goal}"]
    lines += [f"  chosen: {choice}" for choice in search.choices]
    if search.wide_layers:
        shown = search.wide_layers if every else search.wide_layers[:3]
        rest = ", ... (-v lists all)" if len(shown) < len(search.wide_layers) else ""
        count = counted(len(search.wide_layers), "node")
        lines.append(f"  in {search.wide_type}, {count}: {', '.join(shown)}{rest}")
    return lines + ([f"  limited, since {search.limit}"] if search.limit else [])


def candidate_rows(search: AccuracySearch) -> list[tuple[str, ...]]:
    heading: tuple[str, ...] = ("", "candidate", "dB", "cycles")
    return [heading] + [
        (
            "*" if each.chosen else "",
            each.label,
            "fails" if each.decibels is None else f"{each.decibels:.1f}",
            f"{each.cycles:,}",
        )
        for each in search.candidates
    ]


def _runtime_standing(report: Report) -> str:
    if not boards.has_public_runtime(PLATFORMS[report.platform]):
        return f"The runtime of {report.platform} cannot be asked without a board."
    if not (trial := report.runtime):
        is_built = not report.compiled or report.compiled.outcome == "built"
        return "The runtime was not asked" + ("; --sdk DIR does that." if is_built else ".")
    library = f"Runtime {trial.version}" if trial.version else "The runtime"
    if trial.errors:
        return f"{library} was asked, under emulation, and failed."
    subject = "it and its self-test" if trial.ran_selftest else "it"
    return f"{library} was asked, and ran {subject} under emulation."


def standing(report: Report) -> str:
    """Whether the verdict is a prediction, the compiler's or the runtime's."""
    subject, toolkit = "The fit" if report.fits else "This", f"rknn-toolkit2 {report.toolkit}"
    if report.compiled:
        return f"{subject} was confirmed by a build with {toolkit}. {_runtime_standing(report)}"
    if boards.has_public_runtime(PLATFORMS[report.platform]):
        return (
            f"{subject} is predicted for {toolkit}, and the runtime was not asked; "
            "--confirm builds the model to be sure, and with --sdk DIR runs it."
        )
    return f"{subject} is predicted for {toolkit}; --confirm builds the model to be sure."


def repair_lines(report: Report) -> list[str]:
    lines = []
    for repair in report.repairs:
        where = (
            f'{counted(len(repair.nodes), "node")} ending at "{repair.nodes[-1]}"'
            if repair.nodes
            else "the model"
        )
        tried = ", ".join(repair.tried[:3]) + (", ..." if repair.tried[3:] else "")
        if repair.cure:
            lines.append(f"Repaired {where} with {repair.cure}")
        elif repair.tried:
            forms = counted(len(repair.tried), "form")
            lines.append(f"No repair for {where} among {forms}: {tried}")
        else:
            lines.append(f"No other form was tried for {where}")
    return lines


def _layout(port: Port) -> str:
    if port.layout == "NC1HWC2" and port.native_shape:
        return f"NC1HWC2, C2 = {port.native_shape[-1]}"
    return port.layout


def port_rows(report: Report) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("", "name", "shape", "layout", "type", "rows align to", "scale, zero point")
    ]
    for port in report.ports:
        levels = "" if port.scale is None else f"{port.scale:.6g}, {port.zero_point}"
        rows.append(
            (
                f"{port.role} {port.index}",
                printable(port.name),
                "x".join(map(str, port.shape)),
                _layout(port),
                f"uint8 {port.channel_order} pixels" if port.pixels else port.dtype,
                str(port.row_alignment or ""),
                "built in" if port.pixels else levels,
            )
        )
    return rows


def int8_lines(report: Report, every: bool) -> list[str]:
    """Without `every`, only the first few of each list."""
    lines, most = [], None if every else 3
    for each in report.approximations[:most]:
        lines.append(
            f'Approximated {each.op} "{each.node}" from {each.low:.3g} to {each.high:.3g}, '
            f"with {each.knots} knots, to {each.error:.2f} of an int8 step"
        )
    if report.approximation_error is not None:
        lines.append(
            f"With {counted(len(report.approximations), 'function')} approximated, the outputs are "
            f"off by {report.approximation_error:.1e} of their peak "
            f"(bound {report.approximation_bound})"
        )
    if estimate := report.int8:
        before = {each.name: f" (untuned {each.decibels:.1f})" for each in estimate.untuned}
        outputs = sorted(estimate.outputs, key=lambda each: each.decibels)[:most]
        figures = (f'"{e.name}" {e.decibels:.1f} dB{before.get(e.name, "")}' for e in outputs)
        lines.append(f"Estimated int8 signal to noise: {', '.join(figures)}")
        causes = (f'"{each.name}" {each.decibels:.0f} dB' for each in estimate.causes[:most])
        lines.append(f"  noisiest alone: {', '.join(causes)}")
        if estimate.untuned:
            lines.append(
                f"  tuned: {', '.join(estimate.tuning) or 'nothing, since nothing helped'}"
            )
    return lines
