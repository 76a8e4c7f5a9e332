"""The command line's options."""

import argparse
import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from rknn_legalize import __version__
from rknn_legalize.errors import UsageError
from rknn_legalize.options import DECODER_ACCURACY, DEFAULT_ACCURACY
from rknn_legalize.targets import PLATFORMS, TOOLKITS

EXIT_STATUSES = """exit status:
  0  the model fits, and the files are written
  1  it does not fit, or its answers are noise; files are written only with --best-effort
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


def _setting(text: str) -> tuple[str, Any]:
    """The value as in Python or JSON, or else as text."""
    key, given, value = (part.strip() for part in text.partition("="))
    if not key or not given:
        raise argparse.ArgumentTypeError(f'"{text}" is not like KEY=VALUE')
    for read in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError):
            return key, read(value)
    return key, value


def parser() -> argparse.ArgumentParser:
    result = _Parser(
        prog="rknn-legalize",
        usage="%(prog)s IN.onnx OUT.onnx -p CHIP                          legalize only\n"
        "       %(prog)s IN.onnx -p CHIP --data DIR --rknn FILE            and build\n"
        "       %(prog)s IN.onnx -p CHIP --data DIR --deploy DIR           for the board\n"
        "       %(prog)s IN.onnx -p CHIP|all --check                       only diagnose",
        description="Rewrites an ONNX model to fit a Rockchip NPU, checks in onnxruntime that it\n"
        "computes the same, and only then writes it. With the vendor's toolkit and some samples,\n"
        "it finds the cheapest build that is accurate enough, and writes the board's program.",
        epilog=EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    several: dict[str, Any] = {"action": "extend", "type": _names, "default": []}
    pairs: dict[str, Any] = {"action": "append", "default": []}

    def add(flags: str, description: str, metavar: str = "", **more: Any) -> None:
        more |= {"metavar": metavar} if metavar else {"action": "store_true"}
        group.add_argument(*flags.split(), help=description, **more)

    group = result.add_argument_group("what most people need")
    add("input", "the ONNX model", "IN", nargs="?", type=Path)
    add("output", "where to write the result; it may be IN", "OUT", nargs="?", type=Path)
    add("-p --platform", ", ".join(sorted(PLATFORMS)) + "; or all, with --check", "CHIP")
    add("--data", "a folder of pictures, WAV files or arrays, or a dataset.txt", "PATH", type=Path)
    add("--mean", "what is subtracted from pixels of 0 to 255", "A,B,C", type=_numbers)
    add("--std", "what they are then divided by", "A,B,C", type=_numbers)
    add(
        "--input-shape",
        "fix an input's sizes, or a symbolic size as NAME=32; repeat it for several",
        "NAME=1x3x224x224",
        type=_shape,
        **pairs,
    )
    add("--deploy", "write the .rknn file, C to run it and a self-test", "DIR", type=Path)
    add("--rknn", "write only the .rknn file", "FILE", type=Path)
    add("--check", "say whether the model fits as it is, and write nothing")

    group = result.add_argument_group("pictures, sound and text")
    add("--nms", "end a stock Ultralytics detector with its thresholds and suppression")
    add("--bgr", "the model takes blue first")
    add("--letterbox", "pad pictures to the input's shape, and do not stretch them")
    add("--hop", "samples from one window of a WAV file to the next", "N", type=int)
    add("--state", "this output is that input of the next step", "IN=OUT", type=_pair, **pairs)
    add("--max-length", "give a decoder's cache room for so many positions", "N", type=int)

    group = result.add_argument_group("accuracy, speed and memory")
    add(
        "--accuracy",
        f"what --rknn and --deploy must reach; default {DEFAULT_ACCURACY:g}, for a decoder "
        f"{DECODER_ACCURACY:g}",
        "DB",
        type=float,
    )
    add("--precision", "force one throughout; default int8, with 16 bits where needed", "int8|fp16")
    add("--tune-int8", "make exact rewrites that lower the int8 error on --data")
    add("--approximate", "allow inexact rewrites, fitted to --data")
    add("--optimize", "also rewrite layers that fit but are estimated to be slow")
    add(
        "--plan",
        "make the choices of the run that wrote this report, with no search",
        "REPORT.json",
        type=Path,
    )
    add("--memory", "all that the model needs must fit in this", "24M")

    group = result.add_argument_group("the vendor's toolkit, and your own script")
    add("--install-toolkit", "set it up in an environment of its own, and print that Python")
    add(
        "--toolkit",
        "the release to fit; default the installed one, or else both",
        "|".join(TOOLKITS),
    )
    add(
        "--toolkit-python",
        "the Python that has it; default $RKNN_TOOLKIT_PYTHON, or this one",
        "PATH",
    )
    add("--confirm", "build the result, and repair what the toolkit rejects")
    add(
        "--sdk",
        "run each RV110x build in this SDK's runtime library; default $RKNN_SDK",
        "DIR",
        type=Path,
    )
    add("--config", "pass this to its config in every build", "KEY=VALUE", type=_setting, **pairs)
    add("--script", "write a toolkit script that makes the same build", "FILE.py", type=Path)
    add("--calibrate-on-noise", "keep a build without --data, for a trial")

    group = result.add_argument_group("cutting the model by hand")
    add("--fix-input", "turn an input into a constant", "NAME=VALUE", type=_value, **pairs)
    add("--inputs", "start the model at these tensors", "NAME,..", **several)
    add("--outputs", "end the model at these tensors", "NAME,..", **several)
    add("--split-outputs", "split outputs that join very different ranges, as YOLO's does")
    add("--host-head", "cut off a start that does not fit, for the host", "HEAD.onnx|.c", type=Path)
    add("--host-tail", "cut off an end that does not fit, for the host", "TAIL.onnx|.c", type=Path)

    group = result.add_argument_group("when something fails")
    add("--best-effort", "write the verified model even if it does not fit")
    add("--ignore", "switch a limit, a rule or a trap off", "ID", **several)
    add("--enforce", "switch a limit on", "ID", **several)
    add("--failing-region", "if no repair is found, write the part that fails", "FILE", type=Path)
    add(
        "--confirm-builds", "builds that a search may take; default 300", "N", type=int, default=300
    )
    add("--confirm-budget", "seconds that it may take; default 1800", "S", type=int, default=1800)
    add("--confirm-timeout", "seconds for one build; default 300", "S", type=int, default=300)
    add(
        "--tolerance",
        "largest verified error, relative to a peak; default 1e-4",
        "X",
        type=float,
        default=1e-4,
    )
    add("--seed", "seed of the random inputs", "N", type=int, default=0)

    group = result.add_argument_group("reporting")
    add("--report", "write a .json or .html report; - prints JSON", "FILE", type=Path, **pairs)
    add("-q --quiet", "print only errors, warnings and what does not fit")
    add("-v --verbose", "list every rewrite and every finding")
    add("--list-limits", "list the limits, of one chip with --platform")
    add("--list-rules", "list the rewrite rules")
    group.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return result
