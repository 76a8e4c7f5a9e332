"""The parent's side of the onnxruntime process."""

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

TIME_LIMIT = 900  # seconds for one call; a Loop need not end


class RuntimeFailure(Exception):
    """onnxruntime refused the model, failed on it, or died."""


class MissingKernel(RuntimeFailure):
    """The model is valid, but onnxruntime lacks an operator for its types."""


class Runtime:
    """Use it in a `with` block. It owns a scratch folder for the models that it is to run."""

    def __enter__(self) -> "Runtime":
        self._folder = tempfile.TemporaryDirectory(prefix="rknn-legalize-")
        self.scratch = Path(self._folder.name)
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self) -> None:
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(self.scratch)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TMPDIR": str(self.scratch)},  # onnxruntime leaves a file there
        )

    def _stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a function of the worker."""
        process = self._process
        assert process.stdin and process.stdout
        (watchdog := threading.Timer(TIME_LIMIT, process.kill)).start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            succeeded, answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._stop()
            self._start()
            raise RuntimeFailure(
                f"onnxruntime crashed, ran out of memory or took more than {TIME_LIMIT} s"
            ) from None
        finally:
            watchdog.cancel()
        if not succeeded:
            noise = r"\[ONNXRuntimeError\] : \d+ : |Load model from \S+ failed: ?|/\S+\.(cc|h):\d+ "
            kind, message = answer
            failure = MissingKernel if kind == "NotImplemented" else RuntimeFailure
            raise failure(" ".join(re.sub(noise, "", message).split())[:500])
        return answer

    def evaluate(self, model: bytes, feeds: dict[str, Any]) -> list[Any] | None:
        """The model's outputs, or None if onnxruntime cannot compute them."""
        try:
            return list(self.call("evaluate", model, feeds))
        except RuntimeFailure:
            return None
