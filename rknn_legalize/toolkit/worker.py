"""Runs in the Python that has rknn-toolkit2, and so imports nothing of this package.

Reads one JSON job per line and answers with one line. Importing the toolkit takes seconds and a
build may abort or hang, so the import happens once and each job gets a fork of its own. That fork
stays until the next job: an empty line has its simulator turn inputs.npz into outputs.npz.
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

Job = dict[str, Any]


def check(status: int) -> None:
    if status:
        raise RuntimeError("the toolkit returned an error")


def loaded(job: Job) -> Any:
    from rknn.api import RKNN

    rknn = RKNN(verbose=True)
    check(rknn.config(target_platform=job["platform"], **job["config"]))
    check(rknn.load_onnx("model.onnx"))
    return rknn


def calibrate(job: Job) -> None:
    """The first hybrid step. Its tensors and layers are left in calibration.json."""
    import onnx
    from ruamel.yaml import YAML

    check(loaded(job).hybrid_quantization_step1("dataset.txt"))
    nodes = onnx.load("model.model", load_external_data=False).graph.node
    found = {
        "settings": YAML(typ="safe").load(Path("model.quantization.cfg")),
        "layers": [[node.op_type, node.name, [*node.input], [*node.output]] for node in nodes],
    }
    Path("calibration.json").write_text(json.dumps(found))


def build(job: Job) -> Any:
    from rknn.api import RKNN

    if job["step"] == "mix":
        rknn = RKNN(verbose=True)
        check(rknn.hybrid_quantization_step2("model.model", "model.data", "mix.cfg"))
    else:
        rknn, dataset = loaded(job), "dataset.txt" if job["quantize"] else None
        check(rknn.build(job["quantize"], dataset, auto_hybrid=job["auto_hybrid"]))
    check(rknn.export_rknn("model.rknn"))
    return rknn


def simulate(rknn: Any) -> None:
    import numpy as np

    with np.load("inputs.npz") as archive:
        inputs = list(archive.values())
    np.savez("outputs.npz", *rknn.inference(inputs, data_format=["nchw"] * len(inputs)))


def work(job: Job, requests: int, replies: int) -> None:
    """In the fork. It writes a byte when a task is done, and reads one to simulate."""

    def finish_and_wait() -> bytes:
        sys.stdout.flush()
        signal.alarm(0)
        os.write(replies, b".")
        request = os.read(requests, 1)
        signal.alarm(job["timeout"])
        return request

    signal.alarm(job["timeout"])
    if job["step"] == "calibrate":
        calibrate(job)
        finish_and_wait()
        return
    rknn = build(job)
    if finish_and_wait():
        check(rknn.init_runtime())
        simulate(rknn)
        while finish_and_wait():
            simulate(rknn)


def has_room(size: int) -> bool:
    try:
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        return False
    return True


class Fork:
    def __init__(self, job: Job) -> None:
        self.job = job
        (requests, self.requests), (self.replies, replies) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self.requests)
                os.chdir(job["folder"])
                os.environ["TMPDIR"] = tempfile.tempdir = job["folder"]
                log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                os.dup2(log, 1)
                os.dup2(log, 2)
                work(job, requests, replies)
            except BaseException:
                traceback.print_exc()
                sys.stdout.flush()
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)

    def answer(self) -> Job | None:
        """How the task ended, or None if whoever asked for it has gone."""
        if self.replies not in select.select([self.replies, sys.stdin], [], [])[0]:
            return None
        if os.read(self.replies, 1):
            return {"code": 0}
        _, status, usage = os.wait4(self.pid, 0)
        self.pid = 0
        return {
            "code": os.waitstatus_to_exitcode(status),
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "room": has_room(self.job["room"]),
        }

    def stop(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        os.close(self.requests)
        os.close(self.replies)


def serve(scratch: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        import rknn.api  # noqa: F401
    except Exception as error:
        print(json.dumps({"missing": str(error)}), file=answers)
        return
    fork = None
    try:
        print(json.dumps({}), file=answers)
        for line in sys.stdin:
            if fork and not line.strip():
                os.write(fork.requests, b".")
            else:
                if fork:
                    fork.stop()
                fork = Fork(json.loads(line))
            if (answer := fork.answer()) is None:
                break
            print(json.dumps(answer), file=answers)
    finally:
        if fork:
            fork.stop()
        shutil.rmtree(scratch, ignore_errors=True)  # also when the parent was killed


if __name__ == "__main__":
    serve(sys.argv[1])
    os._exit(0)  # tearing torch down takes a second
