"""The child process that runs onnxruntime, which can die on a malformed model.

It imports nothing of this package, so it is ready before the parent has imported onnx.
"""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
from typing import Any

import numpy as np
import onnxruntime

Feeds = dict[str, np.ndarray]


def open_session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, known: Feeds) -> Feeds:
    results = session.run(None, {value.name: known[value.name] for value in session.get_inputs()})
    return {value.name: got for value, got in zip(session.get_outputs(), results, strict=True)}


def try_out(model: str, feeds: Feeds) -> None:
    session = open_session(model)
    if all(value.name in feeds for value in session.get_inputs()):
        run_session(session, feeds)


def evaluate(model: str | bytes, feeds: Feeds) -> list[np.ndarray]:
    return list(run_session(open_session(model), feeds).values())


def difference(want: Any, got: Any) -> tuple[float, float, bool]:
    """The largest error, the largest finite magnitude, and whether the reference has a NaN."""
    if isinstance(want, list):  # a sequence
        if len(want) != len(got):
            return np.inf, 0.0, False
        parts = [difference(*pair) for pair in zip(want, got, strict=True)] or [(0.0, 0.0, False)]
        return max(p[0] for p in parts), max(p[1] for p in parts), any(p[2] for p in parts)
    want, got = np.asarray(want), np.asarray(got)
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return np.inf, 0.0, False
    if want.dtype.kind != "f" or not want.size:
        return (0.0 if np.array_equal(want, got) else np.inf), 0.0, False
    peak, undefined = max(want.max(), -want.min()), False
    if not np.isfinite(peak):
        infinite, finite = np.isinf(want), np.isfinite(want)
        undefined = bool(np.isnan(want).any())
        if not np.array_equal(want[infinite], got[infinite]):
            return np.inf, 0.0, undefined
        want, got = want[finite], got[finite]
        peak = np.abs(want).max(initial=0)
    gap = np.abs(want - got)
    if want.dtype == np.float16:  # the last Cast may round to the neighbouring value
        gap = np.where(gap <= np.abs(np.spacing(want)), 0, gap)
    error = float(gap.max(initial=0))
    return (np.inf if np.isnan(error) else error), float(peak), undefined


def compare(reference: str, chain: list[str], samples: list[Feeds], copies: dict[str, str]) -> Any:
    """Per sample: the difference at each of the reference's outputs, and the chain's own scalars.

    `copies` feeds inputs of the chain from outputs of the reference.
    """
    stage = "load original"
    try:
        original = open_session(reference)
        stage = "load result"
        parts, rows = [open_session(path) for path in chain], []
        for sample in samples:
            stage = "run original"
            want = run_session(original, sample)
            stage = "run result"
            got = sample | {name: want[source] for name, source in copies.items()}
            for part in parts:
                got |= run_session(part, got)
            with np.errstate(all="ignore"):
                differences = {name: difference(want[name], got[name]) for name in want}
            rows.append((differences, {k: v for k, v in got.items() if k.endswith("/peak")}))
        return rows
    except Exception as error:
        raise RuntimeError(f"{stage}\n{error}") from None


def serve(scratch: str) -> None:
    answers, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def listen() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        shutil.rmtree(scratch, ignore_errors=True)  # the parent is done, or was killed
        os._exit(0)

    threading.Thread(target=listen).start()
    while True:
        name, arguments = requests.get()
        try:
            answer = True, globals()[name](*arguments)
        except Exception as error:
            answer = False, str(error)
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
