"""The time of --deploy, with a cold cache: beside another release, again, and with --plan.

python -m benchmarks.searching [--against OTHER/bin/rknn-legalize] -- MODEL.onnx -p CHIP --data DIR
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOWER_ACCURACY = "18"


def timed(command: list[str], folder: Path, label: str, cache: str) -> str:
    report = folder / f"{label}.json"
    line = [*command, "--deploy", folder / label, "--report", report, "--best-effort", "--quiet"]
    began = time.monotonic()
    subprocess.run(line, env=os.environ | {"RKNN_LEGALIZE_CACHE": str(folder / cache)})
    seconds, facts = time.monotonic() - began, json.loads(report.read_bytes())
    search, cycles = facts["search"], facts["compiled"]["cycles"]
    return (
        f"{label:8}{seconds:5.0f} s {search['reached']:5.1f} dB {cycles:12,} cycles "
        f"{len(search['candidates']):3} candidates"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=shlex.split)
    parser.add_argument("arguments", nargs="+")
    args = parser.parse_args()
    ours = [sys.executable, "-m", "rknn_legalize", *args.arguments]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.against:
            print(timed([*args.against, *args.arguments], folder, "other", "theirs"), flush=True)
        print(timed(ours, folder, "cold", "ours"), flush=True)
        print(timed([*ours, "--accuracy", LOWER_ACCURACY], folder, "again", "ours"), flush=True)
        print(timed([*ours, "--plan", str(folder / "cold.json")], folder, "plan", "empty"))


if __name__ == "__main__":
    main()
