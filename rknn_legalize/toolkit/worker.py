"""Runs in the Python that has rknn-toolkit2, and so imports nothing of this package.

Reads one JSON job per line and answers with one line. Importing the toolkit takes seconds and a
build may abort or hang, so the import happens once and each build gets a fork of its own.
"""

import json
import os
import select
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any


def build(job: dict[str, Any]) -> None:
    import numpy as np
    from rknn.api import RKNN

    rknn = RKNN(verbose=True)
    Path("dataset.txt").write_text("".join(" ".join(files) + "\n" for files in job["samples"]))
    dataset = "dataset.txt" if job["quantize"] else None
    columns = zip(("mean_values", "std_values"), zip(*job["scaling"], strict=True), strict=False)
    if (
        rknn.config(target_platform=job["platform"], **{key: list(each) for key, each in columns})
        or rknn.load_onnx(job["model"])
        or rknn.build(do_quantization=job["quantize"], dataset=dataset)
        or rknn.export_rknn("model.rknn")
    ):
        raise RuntimeError("the toolkit returned an error")
    if job["simulated"]:
        rknn.init_runtime()
        for index, files in enumerate(job["simulated"]):
            inputs = [np.load(file) for file in files]
            outputs = rknn.inference(inputs, data_format=["nchw"] * len(inputs))
            np.savez(f"simulated{index}.npz", *outputs)


def build_in_fork(job: dict[str, Any]) -> int | None:
    """The exit code of the build, or None if whoever asked for it has gone."""
    finished, running = os.pipe()
    if (child := os.fork()) == 0:
        os.chdir(job["folder"])
        os.environ["TMPDIR"] = tempfile.tempdir = job["folder"]
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.alarm(job["timeout"])
        try:
            build(job)
            code = 0
        except BaseException:
            traceback.print_exc()
            code = 1
        sys.stdout.flush()
        os._exit(code)
    os.close(running)
    abandoned = finished not in select.select([finished, sys.stdin], [], [])[0]
    os.close(finished)
    if abandoned:
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    return None if abandoned else os.waitstatus_to_exitcode(status)


def serve(scratch: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        import rknn.api  # noqa: F401
    except Exception as error:
        print(json.dumps({"missing": str(error)}), file=answers)
        return
    try:
        print(json.dumps({}), file=answers)
        for line in sys.stdin:
            if (code := build_in_fork(json.loads(line))) is None:
                break
            print(json.dumps({"code": code}), file=answers)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # also when the parent was killed


if __name__ == "__main__":
    serve(sys.argv[1])
    os._exit(0)  # tearing torch down takes a second
