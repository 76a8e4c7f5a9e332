"""Reads the toolkit's verbose log: the layer table, the memory totals and the error lines."""

import math
import re
from dataclasses import dataclass, field

from rknn_legalize.errors import ToolkitError
from rknn_legalize.targets.runtimes import Operand

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STAMP = re.compile(r"\[[\d:.]+\] ")
_FAILURE = re.compile(r"(E\s|terminate\s|[\w.]*(?:Error|Exception|Fail|InvalidArgument)\b)")
# The last two announce a CPU layer, which the table shows too. The misspelling is the toolkit's.
_BENIGN = ("Traceback", "toolkit2 version", "Unkown op target", "fallback to cpu")
_ENDS = ("InputOperator", "OutputOperator")
_ROW = re.compile(r"(\d+) +(\S+) +(\S+) +(NPU|CPU|GPU) (.*) \d+/\d+/(\d+) +(?:\S+% +)?(\d+) *(.*)")
_TENSOR = re.compile(
    r"(?P<reader>\d+) +\S+ +(?P<name>.+?) +(?P<dtype>[A-Z]+\d*) +(?P<layout>\w+) +\([\d,]*\)"
    r" +\((?P<shape>[\d,]+)\) *\|(?:.* (?P<bytes>0x[\da-f]+))?.*"
)
_SHAPE = re.compile(r"\(([\d,]+)\)")
_SCRATCH = "_exSecondary"  # ends the name of a layer's second copy of a tensor


@dataclass(frozen=True)
class Layer:
    op: str
    device: str
    cycles: int
    traffic_kb: int
    name: str
    dtype: str = ""
    shapes: list[list[int]] = field(default_factory=list)  # of its inputs, and then of its result
    operands: list[Operand] = field(default_factory=list)

    @property
    def values(self) -> int:
        """Those of its largest tensor, or those that a Gather picks."""
        shapes = self.shapes[-1:] if self.op == "Gather" else self.shapes
        return max(map(math.prod, shapes), default=0)


@dataclass
class Log:
    layers: list[Layer] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    memory_bytes: int = 0
    end_types: dict[str, str] = field(default_factory=dict)  # of the inputs and outputs, by name
    native_shapes: dict[str, list[int]] = field(default_factory=dict)  # of those in NC1HWC2
    stored_bytes: dict[str, int] = field(default_factory=dict)  # of each tensor in NC1HWC2
    planar_ends: list[str] = field(default_factory=list)  # those in NCHW, as a CPU layer has them
    on_cpu_at_other_sizes: list[str] = field(default_factory=list)

    @property
    def cpu_layers(self) -> list[Layer]:
        """A Reshape at either end only relabels a buffer, so it is not counted."""
        inner = [i for i, layer in enumerate(self.layers) if layer.op != "Reshape"]
        layers = self.layers[inner[0] : inner[-1] + 1] if inner else []
        return [layer for layer in layers if layer.device != "NPU"]


def _layer(op: str, dtype: str, device: str, shapes: str, cycles: str, kb: str, name: str) -> Layer:
    sizes = [list(map(int, shape.split(","))) for shape in _SHAPE.findall(shapes)]
    return Layer(op, device, int(cycles), int(kb), name.partition(":")[2], dtype.lower(), sizes)


def read_log(text: str, whole: bool = True) -> Log:
    """The log of a failure is not `whole`: it may end anywhere."""
    log, rows = Log(), list[Layer]()
    native: dict[str, list[int]] = {}
    planar: set[str] = set()
    tables = [rows]  # one for each size
    for line in _STAMP.sub("", _COLOUR.sub("", text)).splitlines():
        content = line.removeprefix("D RKNN: ").strip()
        if "Network Layer Information Table" in line:
            tables.append(rows := [])
        elif line.startswith("D RKNN: ") and (row := _ROW.fullmatch(content)):
            number, *cells = row.groups()
            if int(number) != len(rows):
                raise ToolkitError(
                    f"row {len(rows)} of the toolkit's layer table is not understood"
                )
            rows.append(_layer(*cells))
        elif tensor := _TENSOR.fullmatch(content):
            name, layout, reader = tensor["name"], tensor["layout"], int(tensor["reader"])
            if layout == "NC1HWC2":
                native.setdefault(name, [int(size) for size in tensor["shape"].split(",")])
                log.stored_bytes.setdefault(name, int(tensor["bytes"] or "0", 16))
            elif layout == "NCHW":
                planar.add(name)
            if reader < len(rows) and _SCRATCH not in name:
                rows[reader].operands.append(Operand(tensor["dtype"].lower(), layout))
        elif total := re.fullmatch(r"Total (Internal|Weight) Memory Size: ([\d.e+]+)KB", content):
            size = round(float(total[2]) * 1024)
            kind = "memory_bytes" if total[1] == "Internal" else "weight_bytes"
            setattr(log, kind, max(size, getattr(log, kind)))
        elif _FAILURE.match(line) and not any(word in line for word in _BENIGN):
            log.errors.append(line.strip()[:240])
    if whole and rows and not any(row.op == "OutputOperator" for row in rows):
        raise ToolkitError("the end of the toolkit's layer table is not understood")
    rows = max(reversed(tables), key=lambda table: sum(row.cycles for row in table))
    log.layers = [row for row in rows if row.op not in _ENDS]
    others = (Log([r for r in table if r.op not in _ENDS]) for table in tables if table is not rows)
    log.on_cpu_at_other_sizes = sorted({each.op for other in others for each in other.cpu_layers})
    log.end_types = {row.name: row.dtype for row in rows if row.op in _ENDS}
    log.native_shapes = {name: native[name] for name in log.end_types if name in native}
    log.planar_ends = [name for name in log.end_types if name in planar and name not in native]
    log.errors = list(dict.fromkeys(log.errors))
    return log
