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


def _pair(text: str) -> tuple[str, str]:
    name, _, other = (part.strip() for part in text.partition("="))
    if not name or not other:
        raise argparse.ArgumentTypeError(f'"{text}" is not like IN=OUT')
    return name, other


def _numbers(text: str) -> list[float]:
    try:
        return [float(each) for each in re.split(r"\s*[,;]\s*|\s+", text.strip(" []()"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f'"{text}" is not like 123.7,116.3,103.5') from None


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parser() -> argparse.ArgumentParser:
    result = _Parser(
        prog="rknn-legalize",
        usage="%(prog)s IN.onnx OUT.onnx --platform CHIP [options]\n"
        "       %(prog)s IN.onnx --platform CHIP|all --check",
        description="Rewrites an ONNX model to fit a Rockchip NPU, checks in onnxruntime that it\n"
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
    add("--precision", "how it will be built; default int8, where the chip has it", "int8|fp16")
    add(
        "--toolkit",
        f"the release to fit; default {TOOLKITS[0]}, or the one that --confirm finds",
        "|".join(TOOLKITS),
    )
    add("--check", "say whether the model fits as it is, and write nothing")
    add("--best-effort", "write the verified model even if parts still do not fit")
    add("--optimize", "also rewrite layers that fit but are estimated to be slow")
    add("--memory", "weights and working memory must fit in this", "24M")
    add("--ignore", "switch a limit or a rule off", "ID", **several)
    add("--enforce", "switch a limit on", "ID", **several)

    group = result.add_argument_group("inputs and outputs")
    add("--input-shape", "fix symbolic dimensions", "NAME=1x3x224x224", type=_shape, **pairs)
    add("--fix-input", "turn an input into a constant", "NAME=VALUE", type=_value, **pairs)
    add("--inputs", "start the model at these tensors", "NAME,..", **several)
    add("--outputs", "end the model at these tensors", "NAME,..", **several)
    add("--split-outputs", "split outputs that join very different ranges, as YOLO's does")
    add("--host-head", "cut off a start that does not fit, for the host", "HEAD.onnx|.c", type=Path)
    add("--host-tail", "cut off an end that does not fit, for the host", "TAIL.onnx|.c", type=Path)

    group = result.add_argument_group("verification")
    add("--seed", "seed of the random inputs", "N", type=int, default=0)
    add(
        "--tolerance",
        "largest error relative to a tensor's peak; default 1e-4",
        "X",
        type=float,
        default=1e-4,
    )

    group = result.add_argument_group("data and int8")
    add(
        "--data",
        "pictures, .npy or .npz files, or a dataset.txt: a file or a folder",
        "PATH",
        type=Path,
    )
    add("--mean", "what is subtracted from pixels of 0 to 255", "A,B,C", type=_numbers)
    add("--std", "what they are then divided by", "A,B,C", type=_numbers)
    add("--bgr", "the model takes blue first")
    add("--letterbox", "pad pictures to the input's shape, and do not stretch them")
    add("--tune-int8", "make exact rewrites that lower the int8 error on --data")
    add("--approximate", "allow inexact rewrites, fitted to --data")

    add("--state", "this output is that input of the next step", "IN=OUT", type=_pair, **pairs)
    add("--hop", "samples from one window of a WAV file to the next", "N", type=int)
    add("--accuracy", "what a kept build must reach", "DB", type=float)
    add("--deploy", "write all that the board needs", "DIR", type=Path)

    group = result.add_argument_group("the vendor compiler")
    add("--confirm", "build the result with rknn-toolkit2, and repair what it rejects")
    add("--rknn", "confirm, and keep the file that the toolkit built", "FILE", type=Path)
    add("--calibrate-on-noise", "let --rknn do without --data, for a trial")
    add("--failing-region", "if no repair is found, write the part that fails", "FILE", type=Path)
    add(
        "--toolkit-python",
        "the Python that has it; default $RKNN_TOOLKIT_PYTHON, or this one",
        "PATH",
    )
    add("--install-toolkit", "set it up in an environment of its own, and print that Python")
    add(
        "--confirm-builds", "builds that a search may take; default 300", "N", type=int, default=300
    )
    add("--confirm-budget", "seconds that it may take; default 1800", "S", type=int, default=1800)
    add("--confirm-timeout", "seconds for one build; default 300", "S", type=int, default=300)

    group = result.add_argument_group("reporting")
    add("--report", "write a .json or .html report; - prints JSON", "FILE", type=Path, **pairs)
    add("-q --quiet", "print only errors, warnings and what does not fit")
    add("-v --verbose", "list every rewrite and every finding")
    add("--list-limits", "list the limits, of one chip with --platform")
    add("--list-rules", "list the rewrite rules")
    group.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return result
