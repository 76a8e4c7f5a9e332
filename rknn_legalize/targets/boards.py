"""What a board and its runtime offer, by Rockchip's API reference and Luckfox's default images."""

from typing import NamedTuple

from rknn_legalize.targets.chips import RV110X


class Pool(NamedTuple):
    """The contiguous memory from which the NPU allocates."""

    size: int
    description: str


def _luckfox(chip: str, ram: str, megabytes: int) -> Pool:
    where = f"in Luckfox's image a pool of {megabytes} MB that the NPU shares with the camera"
    return Pool(megabytes << 20, f"{chip} has {ram} MB, and {where}.")


# RK_BOOTARGS_CMA_SIZE in github.com/LuckfoxTECH/luckfox-pico. None was found for other chips.
POOLS = {"rv1103": _luckfox("rv1103", "64", 24), "rv1106": _luckfox("rv1106", "128 or 256", 66)}
_ROW_ALIGNMENT = {"rv1106": 16, "rv1103b": 8, "rk2118": 4}
PLANE_ALIGNMENT = 4  # measured: positions of a plane of NC1HWC2, unless it has only one
_ZERO_COPY = (*RV110X, "rk2118")


def stored_plane(height: int, width: int) -> int:
    plane = height * width
    return plane if plane == 1 else plane + -plane % PLANE_ALIGNMENT


def row_alignment(family: str, dtype: str) -> int | None:
    """The multiple of pixels to which a picture's rows are padded, where the program must."""
    pixels = _ROW_ALIGNMENT.get(family)
    return pixels // 2 if pixels and dtype == "int16" else pixels


def takes_bytes(family: str) -> bool:
    """Whether pixels can be bound as uint8. RK2118's operator list has only float16 inputs."""
    return family != "rk2118"


def runtime_library(family: str) -> str:
    return "rknnmrt" if is_zero_copy(family) else "rknnrt"


def cross_compiler(family: str) -> str:
    """What Rockchip's own demos are built with. RK2118's comes with its system SDK."""
    if family in RV110X:
        return "arm-rockchip830-linux-uclibcgnueabihf-gcc"
    if is_zero_copy(family):
        return "YOUR_CROSS_GCC"
    return "gcc-linaro-6.3.1-2017.05-x86_64_aarch64-linux-gnu/bin/aarch64-linux-gnu-gcc"


def switches_sizes(family: str) -> bool:
    """Whether its runtime has rknn_set_input_shapes. The toolkit builds such a file for any."""
    return not is_zero_copy(family)


def is_zero_copy(family: str) -> bool:
    """Whether its runtime only takes and gives tensors as the NPU stores them."""
    return family in _ZERO_COPY


def has_public_runtime(family: str) -> bool:
    """Whether its library can be had, and runs under emulation."""
    return family in RV110X


def binds_pictures_in_emulation(family: str) -> bool:
    """Measured: without the NPU's version, the library crashes on a picture for the B chips."""
    return family != "rv1103b"


def maps_files(family: str) -> bool:
    """RK2118 runs no Linux."""
    return family != "rk2118"


def core_count(family: str) -> int:
    return {"rk3588": 3, "rk3576": 2}.get(family, 1)
