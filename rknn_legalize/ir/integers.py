"""Arithmetic on sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """The fewest ranges of nearly equal length, none longer than `most`, that cover `total`."""
    count = ceil_div(total, max(most, 1))
    return [(total * i // count, total * (i + 1) // count) for i in range(count)]


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(max(min(number, most), 1), 0, -1) if number % each == 0)
