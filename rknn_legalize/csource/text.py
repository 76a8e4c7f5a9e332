"""Numbers, names and a model's own text, as C."""

import re
from collections.abc import Container, Sequence

import numpy as np

NUMBERS_PER_ROW = 6
TYPES: dict[np.dtype, str] = {
    np.dtype(name): f"{name}_t" for name in "int8 uint8 int16 uint16 int32 uint32 int64".split()
} | {np.dtype("f"): "float", np.dtype("d"): "double", np.dtype(bool): "_Bool"}
_KEYWORDS = """alignas alignof asm auto bool break case char class const constexpr continue default
    delete do double else enum extern false float for goto if inline int linux long main new nullptr
    register restrict return short signed sizeof static struct switch template this true typedef
    typeof union unix unsigned void volatile while"""
_LIBRARY = """abort abs access alarm assert atoi calloc clock close div errno exit free getc gets
    index isfinite isinf isnan isnormal kill labs link malloc memcmp memcpy memmove memset open
    pause pipe printf putc puts qsort raise rand random read realloc remove rename rewind scanf
    select send signal signbit signgam sleep stat stderr stdin stdout strcmp strcpy strlen sync
    system time wait write INFINITY NAN NULL"""
_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp2
    expm1 fabs fdim finite floor fma fmax fmin fmod frexp gamma hypot ilogb j0 j1 jn ldexp lgamma
    llrint llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter nexttoward
    pow remainder remquo rint round scalb scalbln scalbn significand sin sinh sqrt tan tanh tgamma
    trunc y0 y1 yn"""
_RESERVED = {*_KEYWORDS.split(), *_LIBRARY.split()} | {
    name + precision for name in _MATH.split() for precision in ("", "f", "l")
}


def identifier(wanted: str, role: str, taken: Container[str] = ()) -> str:
    """The name as far as C allows. One that C or another part has gets the role appended."""
    name = re.sub(r"\W|^(?=\d)", "_", wanted, flags=re.ASCII)
    if not name.strip("_"):
        name = role
    reserved = name in _RESERVED or name.endswith("_t") or re.match("_[_A-Z]|rknn_|RKNN_", name)
    return f"{role}_{name}" if reserved or name in taken else name


def comment(text: str) -> str:
    """Without anything that could end a comment, or splice its line to the next."""
    return re.sub(r"[^\w .,:;()\[\]=+#/-]", "_", text, flags=re.ASCII)


def string(text: str) -> str:
    """A literal, in UTF-8. What a terminal would not print becomes an underscore."""
    printable = "".join(each if each.isprintable() else "_" for each in text).encode()
    escaped = re.sub(rb"[^\w .,:;()=+#/-]", lambda found: b"\\%03o" % found[0][0], printable)
    return f'"{escaped.decode()}"'


def literal(value: np.generic | float) -> str:
    if isinstance(value, np.integer | np.bool_):
        least = np.iinfo(np.int64).min
        return "INT64_MIN" if value == least else str(int(value))
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "(-INFINITY)" if np.signbit(value) else "INFINITY"
    digits = str(value) if isinstance(value, np.float64) else f"{np.float32(value)!s}f"
    return f"({digits})" if digits.startswith("-") else digits


def table(name: str, values: np.ndarray) -> str:
    flat = values.ravel()
    if flat.dtype == np.float32 and np.isfinite(flat).all():  # as millions of weights are
        numbers = [f"{each!s}f" for each in flat]
    else:
        numbers = [literal(each).strip("()") for each in flat]
    starts = range(0, len(numbers), NUMBERS_PER_ROW)
    rows = ",\n".join("  " + ", ".join(numbers[n : n + NUMBERS_PER_ROW]) for n in starts) or "  0"
    return f"static const {TYPES[values.dtype]} {name}[] = {{\n{rows}\n}};"


def dimensions(shape: Sequence[int]) -> str:
    return "".join(f"[{int(size)}]" for size in shape or [1])
