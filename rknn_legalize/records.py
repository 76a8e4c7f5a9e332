"""What a run found and did. The JSON report is these classes, field for field."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from rknn_legalize import __version__

SCHEMA_VERSION = 1


@dataclass
class Finding:
    """`severity` is error (does not fit), cpu (fits, on the CPU) or unchecked."""

    id: str
    severity: str
    op: str
    node: str
    origin: str  # the original model's node
    message: str
    advice: str
    declined: list[str] = field(default_factory=list)
    repairable: bool = False  # only from `check`: whether a real run removes it


@dataclass
class PicturedNode:
    """A node in the picture of a rewrite. `reads` are positions of earlier steps."""

    op: str
    shape: list[int]
    reads: list[int]


@dataclass
class Rewrite:
    rule: str
    op: str
    node: str
    reason: str
    before: list[PicturedNode] = field(default_factory=list)
    after: list[PicturedNode] = field(default_factory=list)
    added: int = 0  # nodes; `after` shows only the first of many
    nested: list[str] = field(default_factory=list)  # rules that then legalized the replacement
    limit: str = ""  # the one that it repairs, if any


@dataclass
class FusedGroup:
    ops: list[str]
    nodes: list[str]


@dataclass
class Comparison:
    tensor: str
    error: float  # the largest, relative to the tensor's largest magnitude
    output: bool


@dataclass
class Waiver:
    """An output that differs on one sample, as it would under any other order of rounding."""

    output: str
    sample: str  # its kind
    cause: str  # near tie, or rounding
    ties: int  # the near ties that were tipped
    error: float  # relative to the output's peak, and at most 1


@dataclass
class Undone:
    rule: str
    node: str
    reason: str


@dataclass
class Verification:
    max_error: float
    tolerance: float
    samples: int
    tensors: list[Comparison]
    notes: list[str]
    kinds: list[str] = field(default_factory=list)
    waived: list[Waiver] = field(default_factory=list)


@dataclass
class Cost:
    operators: int
    cycles: int
    traffic_bytes: int
    weight_bytes: int
    memory_bytes: int
    load_ms_emmc: float
    load_ms_sd: float
    layers: dict[str, int]  # cycles, by the original model's node
    command_bytes: int = 0
    cpu_instructions: int = 0  # of the layers on the CPU


@dataclass
class SplitOutput:
    """numpy.concatenate(parts, axis) is the original output, once it is put in `order`."""

    output: str
    parts: list[str]
    axis: int
    contents: list[str] = field(default_factory=list)  # of each part, such as "scores"
    order: list[int] = field(default_factory=list)  # for numpy.take, if the parts take turns


@dataclass
class HostPart:
    role: str  # head or tail
    inputs: list[str]
    outputs: list[str]
    operators: int
    function: str = ""  # its name, if it was written as C
    c_error: float | None = None  # against the ONNX, if a C compiler was found
    memory_bytes: int = 0  # with --deploy: its constants and its working memory


@dataclass
class Noise:
    name: str
    decibels: float  # signal to noise


@dataclass
class Agreement:
    """How often the build gives what the float model does, in the task's own terms."""

    name: str  # top-1, classes, decisions, boxes or nearest neighbours
    share: float
    count: int


@dataclass
class Accuracy:
    """The toolkit's simulator against onnxruntime. Errors are relative to a channel's range."""

    model: str  # original or legalized
    output: str
    cosine: float
    channel_errors: list[float]
    top1: float | None = None  # how often the same class wins, if the output is of classes
    parts: list[Noise] = field(default_factory=list)  # against how each varies between samples
    agreements: list[Agreement] = field(default_factory=list)


@dataclass
class Compiled:
    """The vendor compiler's own verdict and figures."""

    outcome: str
    errors: list[str]
    cpu_layers: list[str]
    layers: int
    cycles: int
    weight_bytes: int
    memory_bytes: int
    file_bytes: int
    command_bytes: int = 0
    cpu_layer_counts: dict[str, int] = field(default_factory=dict)
    cpu_instructions: int = 0  # an estimate, for the layers on the CPU
    objections: list[str] = field(default_factory=list)  # why a file that was built does not run


@dataclass
class RuntimeTrial:
    """What the board's runtime library made of the build, under emulation."""

    version: str  # empty if it did not load the file
    errors: list[str]
    pool_bytes: int  # all that it asked the driver for, ports included
    ran_selftest: bool = False


@dataclass
class Repair:
    """One failure of the compiler, and the search for a cure. `cure` is empty if none was found."""

    nodes: list[str]  # the smallest region that fails
    failure: str
    tried: list[str] = field(default_factory=list)
    cure: str = ""


@dataclass
class Approximation:
    op: str
    node: str
    low: float  # outside this range the replacement is constant
    high: float
    knots: int
    error: float  # the largest on the data's range, in int8 steps of the result


@dataclass
class Int8Estimate:
    outputs: list[Noise]
    causes: list[Noise]  # the worst output's, if this tensor alone is rounded
    untuned: list[Noise] = field(default_factory=list)
    tuning: list[str] = field(default_factory=list)


@dataclass
class Port:
    """An input or an output, as a program on the board meets it."""

    role: str
    index: int
    name: str
    shape: list[int]
    layout: str
    dtype: str
    row_alignment: int | None = None  # in pixels
    pixels: bool = False  # whether it takes uint8 pixels, with the mean and deviation built in
    scale: float | None = None
    zero_point: int | None = None
    channel_order: str | None = None  # of pixels
    native_shape: list[int] | None = None  # [N, C1, H, W, C2], from the build's log


@dataclass
class DataRead:
    samples: int
    passed_over: int  # files
    sample_rate: int | None = None  # in Hz, of sounds


@dataclass
class Candidate:
    """A build that the search tried."""

    label: str
    decibels: float | None  # of the worst part of an output; None if it does not run
    cycles: int
    host_cycles: int  # an estimate
    chosen: bool = False


@dataclass
class AccuracySearch:
    goal: float | None  # dB; None if a metric judged
    reached: float
    met: bool
    judged_samples: int
    candidates: list[Candidate]
    choices: list[str]  # what was done, and why
    limit: str = ""  # what keeps it from the goal
    wide_type: str = ""
    wide_layers: list[str] = field(default_factory=list)  # the nodes of OUT that have it
    uncertainty: float | None = None  # dB either way, on other samples; None if too few tell


@dataclass
class CacheRecord:
    input: str  # at its full length
    output: str  # the new row
    axis: int


@dataclass
class DecoderRecord:
    length: int
    position: str  # the input that says how many rows are in use
    caches: list[CacheRecord]
    followers: list[str]  # the original's inputs that the position now decides
    held: list[str]  # the inputs that are set once for a clip
    sequence_error: float  # against the original, from an empty cache to a full one


def megabytes(size: float) -> str:
    return f"{size / 2**20:.1f} MB" if size >= 2**20 else f"{size / 2**10:.0f} kB"


@dataclass
class Report:
    platform: str
    precision: str
    fits: bool = False
    findings: list[Finding] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    fused: list[FusedGroup] = field(default_factory=list)
    placement: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verification: Verification | None = None
    cost_before: Cost | None = None
    cost_after: Cost | None = None
    split_outputs: list[SplitOutput] = field(default_factory=list)
    host_parts: list[HostPart] = field(default_factory=list)
    compiled_before: Compiled | None = None
    compiled: Compiled | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    toolkit: str = ""
    undone: list[Undone] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    builds: int = 0  # that the cache did not have
    ports: list[Port] = field(default_factory=list)
    int8: Int8Estimate | None = None
    approximations: list[Approximation] = field(default_factory=list)
    approximation_error: float | None = None  # at the outputs, relative to their peaks
    approximation_bound: float | None = None
    data: DataRead | None = None
    search: AccuracySearch | None = None
    host_buffer_bytes: int = 0  # with --deploy: the tensors between the parts, and the state
    host_instructions: int = 0  # with --deploy: an estimate for its C, the ports' packing included
    runtime: RuntimeTrial | None = None
    plan: dict[str, Any] | None = None  # the choices, for --plan
    host_weight_bytes: int = 0  # with --deploy: the file that the program maps
    decoder: DecoderRecord | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "version": __version__} | dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)
