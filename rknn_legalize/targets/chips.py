"""What the manual says of each family, besides its limits."""

import math

from rknn_legalize.errors import unknown

# Each family goes by the chip that it was measured on.
FAMILIES = {
    "rv1103b": ("rv1103b", "rv1106b"),
    "rv1106": ("rv1103", "rv1106"),
    "rk3566": ("rk3566", "rk3568"),
    "rk3562": ("rk3562",),
    "rk3576": ("rk3576", "rv1126b"),
    "rk3588": ("rk3588",),
    "rk2118": ("rk2118",),
}

PLATFORMS = {chip: family for family, members in FAMILIES.items() for chip in members}
NEEDING_RKNN3 = ("rk1820", "rk1828", "rk3572")  # by github.com/airockchip/rknn3-toolkit
EXAMPLE = "rv1103b"  # the chip that messages show in a command
RV110X = ("rv1103b", "rv1106")
PRECISIONS = ("int8", "fp16")
_ONE_PRECISION = {"rv1103b": ("int8",), "rv1106": ("int8",), "rk2118": ("fp16",)}
PICTURE_CHANNELS = (1, 3, 4)  # an input with these takes a narrow path of its own
CHANNEL_BLOCK = 16  # channels are buffered in multiples of this
FOOTPRINT_PER_TAP = 20  # fitted to the edge between dilated kernels that build and that crash
NO_CUSTOM_OPERATORS = (*RV110X, "rk2118")
POWER_OF_TWO_DECONV = ("rk3566", "rk3588")


def precisions_of(family: str) -> tuple[str, ...]:
    return _ONE_PRECISION.get(family, PRECISIONS)


def wide_type(family: str) -> str | None:
    """Measured. The larger chips have int16 too, but fail on a Sigmoid behind such a Conv."""
    return {"rv1106": "int16", "rv1103b": None, "rk2118": None}.get(family, "float16")


def group_bytes(family: str) -> int:
    """Measured: the block in which the channels of a grouped Conv can be cut."""
    return 8 if family == "rk3566" else 16


def precision_named(text: str) -> str:
    if (name := text.strip().lower()) not in PRECISIONS:
        raise unknown("precision", name, PRECISIONS)
    return name


_LINEAR = frozenset(("Relu", "Clip", "LeakyRelu", "PRelu"))
_CURVED = frozenset("Sigmoid Tanh Softplus HardSigmoid HardSwish Elu Swish MishFormula".split())


def fusions(family: str, op: str) -> frozenset[str]:
    """What fuses into the Conv or ConvTranspose that it directly follows."""
    if op == "ConvTranspose" and family in ("rk2118", "rv1103b"):
        return frozenset() if family == "rk2118" else _LINEAR - {"PRelu"}
    if family == "rv1103b":  # measured; the manual lists them all
        return _LINEAR - {"PRelu"} | {"Add"}
    return _LINEAR | _CURVED | {"Add"}


def first_layer_width(family: str, precision: str, depthwise: bool, height: int, area: int) -> int:
    """The manual's bound on the input's width, for a dilated kernel of this height and area."""
    if family == "rk3588":
        banks = 12 - max(math.ceil(area / (2048 if depthwise else 128)), 3)
        return (2048 if precision == "int8" else 1024) * banks // height
    if not depthwise:
        banks = 8 - max(math.ceil(area / 128), 1 if family == "rk3566" else 2)
    elif family == "rk3576":
        banks = 8 - max(math.ceil(area / 2048), 1 if precision == "int8" else 3)
    else:
        banks = 8 - math.ceil(area / 4096)
    return max((1024 * banks - 1 if family == "rk3566" else 2048 * banks) // height, 0)
