"""What a program printed under emulation: the runtime's complaints, and the facts of probe.c."""

import re
from dataclasses import dataclass, field

_COMPLAINT = ("E ", "FAILED", "qemu:")
_HARMLESS = re.compile(r"rknn_device_sync .* size: 0,")  # of a model that needs no working memory
_UPDATE_ADVICE = re.compile(r" in current, please.*")
_TYPES = {"FP16": "float16", "FP32": "float32"}


@dataclass(frozen=True)
class NativePort:
    """An input or an output, as the runtime says that it is stored."""

    role: str
    dtype: str
    layout: str
    shape: list[int]
    stored_bytes: int
    row_stride: int  # in pixels; 0 is the width
    scale: float | None
    zero_point: int | None

    @classmethod
    def read(cls, fields: list[str]) -> "NativePort":
        role, dtype, layout, quantization, size, stride, scale, zero, fraction_bits, shape = fields
        step = 2.0 ** -int(fraction_bits) if quantization == "DFP" else float(scale)
        is_quantized = quantization != "NONE" and dtype not in _TYPES and step > 0
        return cls(
            role,
            _TYPES.get(dtype, dtype.lower()),
            layout,
            [int(each) for each in shape.split()],
            int(size),
            int(stride),
            step if is_quantized else None,
            int(zero) if is_quantized else None,
        )


@dataclass
class Transcript:
    errors: list[str] = field(default_factory=list)  # none, if the file loads and runs
    version: str = ""  # of the library, once it has loaded a file
    ports: list[NativePort] = field(default_factory=list)
    pool_bytes: int = 0  # all that the driver was asked for

    @classmethod
    def read(cls, text: str) -> "Transcript":
        found = cls()
        for line in text.splitlines():
            match line.split("\t"):
                case ["version", version]:
                    found.version = version.split()[0]
                case ["port", *fields]:
                    found.ports.append(NativePort.read(fields))
                case ["memory", size]:
                    found.pool_bytes = int(size)
                case _ if line.startswith(_COMPLAINT) and not _HARMLESS.search(line):
                    found.errors.append(_UPDATE_ADVICE.sub("", line).removeprefix("E RKNN: "))
        found.errors = list(dict.fromkeys(found.errors))
        return found
