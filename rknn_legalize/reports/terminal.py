"""What the command prints. Names from a model are never read as markup or control codes."""

import contextlib
import os
import queue
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from rknn_legalize.options import LongStep
from rknn_legalize.records import Finding, Report
from rknn_legalize.reports import wording
from rknn_legalize.reports.wording import printable

_STYLES = {"good": "1;32", "bad": "1;31", "warning": "1;33", "heading": "1", "dim": "2"}
_GROUPS, _NAMES = 4, 3  # shown without -v, so that a summary fits one screen

SILENCE = 12  # seconds that a log may go without a line


class Terminal:
    def __init__(self, stream: TextIO, verbosity: int = 0) -> None:
        self.stream, self.verbosity = stream, verbosity
        self.styled = stream.isatty() and not os.environ.get("NO_COLOR")

    def line(self, text: str = "", style: str = "") -> None:
        encoding = self.stream.encoding or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(
            f"\033[{_STYLES[style]}m{text}\033[0m" if style and self.styled else text,
            file=self.stream,
        )

    def error(self, message: str) -> None:
        self.line(f"rknn-legalize: error: {' '.join(message.split())}", "bad")

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], object]]:
        """A spinner on a terminal. In a log, a line for each step that takes the compiler."""
        if self.verbosity < 0 or not self.styled:
            with self._heartbeat() as note:
                yield note
            return
        from rich.console import Console
        from rich.text import Text

        with Console(file=self.stream).status("Starting") as status:
            yield lambda step: status.update(Text(printable(step)))

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[Callable[[str], object]]:
        """After a silence, it says what is still going on."""
        steps, began = queue.SimpleQueue[str | None](), time.monotonic()

        def listen(latest: str = "Starting") -> None:
            due = began + SILENCE
            while True:
                try:
                    step = steps.get(timeout=max(due - time.monotonic(), 0))
                except queue.Empty:
                    step = LongStep(
                        f"  still at work, after {time.monotonic() - began:.0f} s: {latest}"
                    )
                else:
                    latest = step if step and not step.startswith(" ") else latest
                if step is None:
                    return
                if isinstance(step, LongStep) or self.verbosity > 0:
                    due = time.monotonic() + SILENCE
                    if self.verbosity >= 0:
                        self.line(step)

        (listener := threading.Thread(target=listen)).start()
        try:
            yield steps.put
        finally:
            steps.put(None)
            listener.join()

    def table(self, rows: Sequence[Sequence[str]], align: str) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for index, row in enumerate(rows):
            cells = (f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=False))
            self.line("  ".join(cells).rstrip(), "" if index else "heading")

    def shortened(self, items: Sequence, most: int) -> tuple[Sequence, str]:
        shown = items if self.verbosity > 0 else items[:most]
        return shown, f"and {len(items) - len(shown)} more" if len(shown) < len(items) else ""

    def summary(self, report: Report, source: Path, written: Sequence[Path], ports: bool) -> None:
        chatty = self.verbosity >= 0
        if chatty or not report.fits:
            outcome = "; nothing written" if report.verification else ""
            outcome = f"; wrote {' and '.join(map(str, written))}" if written else outcome
            self.line(
                f"{source.name}: {wording.verdict(report)}{outcome}",
                "good" if report.fits else "bad",
            )
        for warning in report.warnings:
            self.line(f"Warning: {warning}", "warning")
        if chatty and report.rewrites:
            self.rewrites(report)
        for line in wording.repair_lines(report) if chatty or not report.fits else ():
            self.line(line)
        self.findings(report.findings if chatty else report.errors)
        if chatty:
            self.details(report, self.verbosity > 0 or ports)
            self.line(wording.standing(report))

    def rewrites(self, report: Report) -> None:
        self.line(f"Changed ({wording.counted(len(report.rewrites), 'rewrite')}):", "heading")
        groups = wording.by_rule(report.rewrites)
        shown, rest = self.shortened(groups, _GROUPS + 1)
        for group in shown:
            if self.verbosity > 0:
                for each in group:
                    self.line(f'  {each.rule}: {each.op} "{each.node}": {each.reason}')
            else:
                text = f"{group[0].rule}: {group[0].reason}"
                self.line(f"  {len(group):>3} {textwrap.shorten(text, 92, placeholder=' ...')}")
        if rest:
            self.line(f"      {rest} (-v lists all)", "dim")

    def findings(self, findings: list[Finding]) -> None:
        groups = wording.by_cause(findings)
        blocking = len([group for group in groups if group[0].severity == "error"])
        shown, rest = self.shortened(groups, max(blocking, 2))
        advice: dict[str, None] = {}
        for group in shown:
            first, error = group[0], group[0].severity == "error"
            listed, more = self.shortened(group, _NAMES if error else 1)
            for each in listed:
                subject = f'{each.op} "{each.node}"' if each.node else each.op
                self.line(f"{subject}: {each.message} [{each.id}]", "warning" if error else "")
            if more:
                self.line(f"  {more} like it", "dim")
            if error or self.verbosity > 0:
                for reason in self.shortened(first.declined, 2)[0]:
                    self.line(f"  {reason}")
            if first.repairable:
                self.line("  a run without --check repairs this")
            elif first.severity != "cpu" and first.advice:
                advice[first.advice] = None
        if rest:
            self.line(f"{rest} of other kinds, on the CPU or not checked (-v lists all)", "dim")
        for each in advice:
            self.line(f"try: {each}")

    def details(self, report: Report, for_board: bool) -> None:
        for lines in (wording.data_lines, wording.cpu_lines, wording.interface_lines):
            for line in lines(report):
                self.line(line)
        if report.fused:
            self.line(f"Fused by the compiler: {wording.counted(len(report.fused), 'group')}")
            for group in report.fused if self.verbosity > 0 else ():
                self.line(f"  {' + '.join(group.ops)}: {', '.join(group.nodes)}")
        if checked := report.verification:
            self.line(
                f"Verified in onnxruntime: largest error {checked.max_error:.1e} (tolerance "
                f"{checked.tolerance:g}) over {wording.counted(len(checked.tensors), 'tensor')}"
            )
        for line in wording.int8_lines(report, self.verbosity > 0):
            self.line(line)
        for line in wording.accuracy_lines(report) + wording.search_lines(
            report, self.verbosity > 0
        ):
            self.line(line)
        if report.search and report.search.candidates[1:]:
            self.table(wording.candidate_rows(report.search), "<<>>")
        self.table(
            [("", "before", "after") if checked else ("", "as it is"), *wording.cost_rows(report)],
            "<>>",
        )
        if for_board and report.ports:
            self.table(wording.port_rows(report), "<<<<<<<")
        for note in [*report.notes, *(checked.notes if checked else ()), wording.BOARD]:
            self.line(note, "dim")

    def platforms(self, reports: Sequence[Report]) -> None:
        rows = [("chip", "precision", "fits as it is", "after a run", "left")]
        for report in reports:
            stuck = sorted({each.op for each in report.errors if not each.repairable})
            answers = "yes" if report.fits else "no", "no" if stuck else "yes"
            rows.append((report.platform, report.precision, *answers, printable(", ".join(stuck))))
        self.table(rows, "<<<<<")
