"""The child process that runs onnxruntime, which can die on a malformed model.

It imports nothing of this package, so it is ready before the parent has imported onnx. Models and
their latest results stay here, in named slots, since most tensors need never reach the parent.
"""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime

Feeds = dict[str, np.ndarray]
Gap = tuple[float, float, bool]  # the largest error and magnitude, and whether all is finite
MODELS: dict[str, list[Any]] = {}  # sessions that run in turn, or paths to open for each run
RESULTS: dict[str, Feeds] = {}


def open_session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_mem_reuse = False  # it trusts shapes that onnx infers wrongly for ceil_mode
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


def load(slot: str, paths: list[str], afresh: bool) -> None:
    """`afresh` opens them for each run: that frees memory, and repeats a seeded random draw."""
    unload(slot)
    sessions = [open_session(path) for path in paths]  # in any case, to refuse a bad one here
    MODELS[slot] = paths if afresh else sessions


def unload(slot: str) -> None:
    MODELS.pop(slot, None)
    RESULTS.pop(slot, None)


def run(slot: str, feeds: Feeds, borrowed: dict[str, tuple[str, str]]) -> None:
    """`borrowed` feeds inputs from the results of other slots."""
    RESULTS.pop(slot, None)
    lent = {name: RESULTS[lender][own] for name, (lender, own) in borrowed.items()}
    RESULTS[slot] = in_turn(slot, feeds | lent)


def in_turn(slot: str, known: Feeds) -> Feeds:
    for part in MODELS[slot]:
        known |= run_session(open_session(part) if isinstance(part, str) else part, known)
    return known


def run_each(slot: str, samples: list[Feeds], names: list[str]) -> list[Feeds]:
    """Side by side, since small layers gain nothing from onnxruntime's own threads."""

    def results(feeds: Feeds) -> Feeds:
        known = in_turn(slot, feeds)
        return {name: known[name] for name in names}

    is_heavy = any(isinstance(part, str) for part in MODELS[slot])
    with ThreadPoolExecutor(1 if is_heavy else os.cpu_count()) as threads:
        return list(threads.map(results, samples))


def fetch(slot: str, names: list[str]) -> Feeds:
    return {name: RESULTS[slot][name] for name in names}


def extremes(slot: str, names: list[str]) -> dict[str, tuple[float, float]]:
    arrays = fetch(slot, names).items()
    return {
        name: (float(a.min(initial=np.inf)), float(a.max(initial=-np.inf))) for name, a in arrays
    }


def gap(want: Any, got: Any) -> Gap:
    if isinstance(want, list):  # a sequence
        if len(want) != len(got):
            return np.inf, 0.0, True
        columns = list(zip((0.0, 0.0, True), *map(gap, want, got), strict=True))
        return max(columns[0]), max(columns[1]), all(columns[2])
    want, got = np.asarray(want), np.asarray(got)
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return np.inf, 0.0, True
    if want.dtype.kind != "f" or not want.size:
        return (0.0 if np.array_equal(want, got) else np.inf), 0.0, True
    peak = max(want.max(), -want.min())
    if not (finite := bool(peak < np.finfo(want.dtype).max)):
        # The lowest float and minus infinity both mean "masked", and must not set the scale.
        ordinary = np.abs(want) < np.finfo(want.dtype).max
        extreme = ~ordinary & ~np.isnan(want)
        if not np.array_equal(np.nan_to_num(want[extreme]), np.nan_to_num(got[extreme])):
            return np.inf, 0.0, False
        want, got = want[ordinary], got[ordinary]
        peak = np.abs(want).max(initial=0)
    errors = want - got
    if want.dtype == np.float16:  # the last Cast may round to the neighbouring value
        errors = np.where(np.abs(errors) <= np.abs(np.spacing(want)), 0, errors)
    error = float(max(errors.max(initial=0), -errors.min(initial=0)))
    return (np.inf if np.isnan(error) else error), float(peak), finite


def gaps(wanted: str, slot: str, names: list[str]) -> dict[str, Gap]:
    with np.errstate(all="ignore"):
        return {name: gap(RESULTS[wanted][name], RESULTS[slot][name]) for name in names}


def undefined(slot: str, names: list[str]) -> list[str]:
    """Those that hold a NaN."""
    arrays = {name: a for name, a in fetch(slot, names).items() if isinstance(a, np.ndarray)}
    return [name for name, a in arrays.items() if a.dtype.kind == "f" and np.isnan(a).any()]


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
            answer = False, (type(error).__name__, str(error))
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
