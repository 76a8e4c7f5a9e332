"""The command line's options."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from rknn_legalize import __version__
from rknn_legalize.errors import UsageError
from rknn_legalize.targets import PLATFORMS, TOOLKITS

EXIT_STATUSES = """exit status:
  0  the model fits, and OUT is written
  1  it does not fit; OUT is written only with --best-effort
  2  bad usage or input
  3  the result is not equivalent, or that could not be established"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition("=")
    sizes = re.split(r"\s*[xX×,]\s*|\s+", dims.strip(" []()"))
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f'"{text}" is not like NAME=1x3x224x224')
    return name.strip(), [int(size) for size in sizes]


def _value(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        values = json.loads(f"[{value.strip(' []').lower()}]")
    except ValueError:
        values = []
    if not name or not values:
        raise argparse.ArgumentTypeError(f'"{text}" is not like NAME=16000 or NAME=1,2,3')
    return name.strip(), values if values[1:] else values[0]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parser() -> argparse.ArgumentParser:
    result = _Parser(
        prog="rknn-legalize",
        usage="%(prog)s IN.onnx OUT.onnx --platform CHIP [options]\n"
        "       %(prog)s IN.onnx --platform CHIP|all --check",
        description="Rewrites an ONNX model to fit a Rockchip NPU, proves in onnxruntime that it\n"
        "computes the same, and only then writes it.",
        epilog=EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    several: dict[str, Any] = {"action": "extend", "type": _names, "default": []}
    pairs: dict[str, Any] = {"action": "append", "default": []}

    def add(flags: str, description: str, metavar: str = "", **more: Any) -> None:
        more |= {"metavar": metavar} if metavar else {"action": "store_true"}
        group.add_argument(*flags.split(), help=description, **more)

    group = result.add_argument_group("what to do")
    add("input", "the ONNX model", "IN", nargs="?", type=Path)
    add("output", "where to write the result; it may be IN", "OUT", nargs="?", type=Path)
    add("-p --platform", ", ".join(sorted(PLATFORMS)) + "; or all, with --check", "CHIP")
    add("--precision", "how it will be built; default int8, and fp16 on rk2118", "int8|fp16")
    add(
        "--toolkit",
        f"the release to fit; default {TOOLKITS[0]}, or the one that --confirm finds",
        "|".join(TOOLKITS),
    )
    add("--check", "say whether the model fits as it is, and write nothing")
    add("--best-effort", "write the verified model even if parts still do not fit")
    add("--optimize", "also rewrite layers that fit but are estimated to be slow")
    add("--ignore", "switch a limit or a rule off", "ID", **several)
    add("--enforce", "switch a limit on", "ID", **several)

    group = result.add_argument_group("inputs and outputs")
    add("--input-shape", "fix symbolic dimensions", "NAME=1x3x224x224", type=_shape, **pairs)
    add("--fix-input", "turn an input into a constant", "NAME=VALUE", type=_value, **pairs)
    add("--inputs", "start the model at these tensors", "NAME,..", **several)
    add("--outputs", "end the model at these tensors", "NAME,..", **several)
    add("--split-outputs", "split outputs that join very different ranges, as YOLO's does")
    add("--host-head", "cut off a start that does not fit, for the host", "HEAD.onnx", type=Path)
    add("--host-tail", "cut off an end that does not fit, for the host", "TAIL.onnx", type=Path)

    group = result.add_argument_group("verification")
    add("--data", "inputs to verify on: an .npz file, or a folder of them", "PATH", type=Path)
    add("--seed", "seed of the random inputs", "N", type=int, default=0)
    add(
        "--tolerance",
        "largest error relative to a tensor's peak; default 1e-4",
        "X",
        type=float,
        default=1e-4,
    )
    add("--confirm", "build the result with rknn-toolkit2, and believe it")
    add("--toolkit-python", "the Python that has rknn-toolkit2; default this one", "PATH")
    add("--confirm-timeout", "seconds for one build; default 300", "S", type=int, default=300)

    group = result.add_argument_group("reporting")
    add("--report", "write a .json or .html report; - prints JSON", "FILE", type=Path, **pairs)
    add("-q --quiet", "print only errors, warnings and what does not fit")
    add("-v --verbose", "list every rewrite and every finding")
    add("--list-limits", "list the limits, of one chip with --platform")
    add("--list-rules", "list the rewrite rules")
    group.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return result
