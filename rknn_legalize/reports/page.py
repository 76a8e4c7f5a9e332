"""The report as one self-contained web page."""

from collections import Counter
from dataclasses import dataclass

import jinja2

from rknn_legalize import __version__
from rknn_legalize.passes import RULES
from rknn_legalize.records import AccuracySearch, Candidate, PicturedNode, Report
from rknn_legalize.reports import wording

BOX, GAP = (112, 34), (10, 16)
CHARTED = 20  # layers


@dataclass
class Drawing:
    width: int
    height: int
    boxes: list[tuple[int, int, PicturedNode]]
    edges: list[tuple[int, int, int, int]]


def draw(steps: list[PicturedNode]) -> Drawing:
    """Each node one row below the lowest that it reads, and each row centred."""
    rows: list[int] = []
    for step in steps:
        rows.append(1 + max((rows[index] for index in step.reads if index < len(rows)), default=-1))
    counts, seen, boxes = Counter(rows), Counter[int](), []
    across, down = (box + gap for box, gap in zip(BOX, GAP, strict=True))
    width = max(counts.values(), default=1) * across
    for row, step in zip(rows, steps, strict=True):
        left = (width - counts[row] * across + GAP[0]) // 2 + seen[row] * across
        boxes.append((left, row * down + 1, step))
        seen[row] += 1
    middle = BOX[0] // 2
    edges = [
        (boxes[index][0] + middle, boxes[index][1] + BOX[1], x + middle, y)
        for x, y, step in boxes
        for index in step.reads
    ]
    return Drawing(width, len(counts) * down - GAP[1] + 2, boxes, edges)


def layer_costs(report: Report) -> list[tuple[str, int]]:
    """The original's nodes whose layers cost most."""
    cost = report.cost_after or report.cost_before
    return (+Counter(cost.layers)).most_common(CHARTED) if cost else []


def plotted(search: AccuracySearch) -> list[tuple[float, float, Candidate]]:
    """Each candidate that runs, with its place from 0 to 1: cycles across, decibels up."""
    running = [each for each in search.candidates if each.decibels is not None]
    levels = [each.decibels or 0 for each in running]
    low, high = min(levels, default=0), max(levels, default=0)
    most = max((each.cycles for each in running), default=0) or 1
    return [
        (each.cycles / most, (level - low) / (high - low or 1), each)
        for level, each in zip(levels, running, strict=True)
    ]


def _as_text(value: object) -> object:
    """Escaping leaves control characters in. A macro's result is markup, of a subclass of str."""
    return wording.printable(value) if type(value) is str else value


def page(report: Report, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        report=report,
        title=title,
        version=__version__,
        wording=wording,
        rules=RULES,
        draw=draw,
        plotted=plotted,
        box=BOX,
        layers=layer_costs(report),
    )
