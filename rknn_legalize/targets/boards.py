"""What a board and its runtime offer, by Rockchip's API reference and Luckfox's default images."""

from typing import NamedTuple

from rknn_legalize.targets.chips import PICTURE_CHANNELS, RV110X


class Pool(NamedTuple):
    """The contiguous memory from which the NPU allocates."""

    size: int
    description: str


def _luckfox(chip: str, ram: str, megabytes: int) -> Pool:
    where = f"in Luckfox's image a pool of {megabytes} MB that the NPU shares with the camera"
    return Pool(megabytes << 20, f"{chip} has {ram} MB, and {where}.")


# RK_BOOTARGS_CMA_SIZE in github.com/LuckfoxTECH/luckfox-pico. None was found for other chips.
POOLS = {"rv1103": _luckfox("rv1103", "64", 24), "rv1106": _luckfox("rv1106", "128 or 256", 66)}
_ROW_ALIGNMENT = {"rv1106": 16, "rv1103b": 8}


def row_alignment(family: str, channels: int) -> int | None:
    """The multiple of pixels to which an input's rows are padded, where the manual says."""
    if family not in RV110X:
        return None
    return _ROW_ALIGNMENT[family] if channels in PICTURE_CHANNELS else 1


def is_documented(family: str, rank: int, dtype: str) -> bool:
    """Whether the manual describes such an input or output."""
    return family not in RV110X or (rank == 4 and dtype in ("int8", "uint8"))
