"""Compiles a part's C, and compares it with the part in onnxruntime."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import helper

from rknn_legalize.errors import VerificationError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Gap, Slot

_DRIVER = """#include <stdio.h>
#include <stdlib.h>
extern int checked_part(%(types)s);
int main(void) {
  const size_t sizes[] = {%(sizes)s};
  void *arrays[%(count)d];
  for (int i = 0; i < %(count)d; i++) {
    arrays[i] = malloc(sizes[i] + 1);
    if (!arrays[i]) return 1;
    if (i < %(inputs)d && fread(arrays[i], 1, sizes[i], stdin) != sizes[i]) return 1;
  }
  if (checked_part(%(arguments)s)) return 1;
  for (int i = %(inputs)d; i < %(count)d; i++) fwrite(arrays[i], 1, sizes[i], stdout);
  return 0;
}
"""


def find_compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def with_shapes_of(part: Source, sample: Sample) -> Source:
    """C needs fixed sizes, and what --inputs and --outputs cut away has kept its symbols."""
    part = part.copy()
    for value in part.model.graph.input:
        array = sample[value.name]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(helper.make_tensor_type_proto(element, array.shape))
    return part


def compare_c(
    code: str,
    function: str,
    part: Source,
    samples: Sequence[Sample],
    runtime: Runtime,
    tolerance: float,
) -> float | None:
    """The largest error relative to an output's peak, or None if there is no compiler."""
    if not (compiler := find_compiler()):
        return None
    graph = part.model.graph
    inputs, outputs = ([value.name for value in each] for each in (graph.input, graph.output))
    with Slot(runtime, [part]) as slot:
        rows = [slot.run(sample).fetch([*inputs, *outputs]) for sample in samples]
    sizes = [rows[0][name].nbytes for name in (*inputs, *outputs)]
    errors = dict.fromkeys(outputs, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        renamed = re.sub(rf"^int {function}\(", "int checked_part(", code, flags=re.MULTILINE)
        program = _compiled(compiler, Path(folder), renamed, _driver(sizes, len(inputs)))
        for row in rows:
            given = b"".join(row[name].tobytes() for name in inputs)
            done = subprocess.run([program], input=given, capture_output=True)
            if done.returncode or len(done.stdout) != sum(sizes[len(inputs) :]):
                raise VerificationError(f"the C function {function} fails where the ONNX runs")
            offset = 0
            for name in outputs:
                want = row[name]
                got = np.frombuffer(done.stdout, want.dtype, want.size, offset).reshape(want.shape)
                error = Gap(*runtime.call("gap", want, got)).error
                errors[name], offset = max(errors[name], error), offset + want.nbytes
    for name in outputs:
        peak = max(Gap(*runtime.call("gap", row[name], row[name])).peak for row in rows)
        errors[name] = Gap(errors[name], peak, True).relative
        if errors[name] > tolerance:
            raise VerificationError(
                f'the C function {function} differs from the ONNX in "{name}": the error is '
                f"{errors[name]:.1e} of its largest value; ask for .onnx"
            )
    return max(errors.values(), default=0.0)


def _driver(sizes: list[int], inputs: int) -> str:
    return _DRIVER % {
        "types": ", ".join(["void *"] * len(sizes)),
        "sizes": ", ".join(map(str, sizes)),
        "count": len(sizes),
        "inputs": inputs,
        "arguments": ", ".join(f"arrays[{number}]" for number in range(len(sizes))),
    }


def _compiled(compiler: str, folder: Path, code: str, driver: str) -> Path:
    (folder / "part.c").write_text(code, "utf-8")
    (folder / "driver.c").write_text(driver, "utf-8")
    command = [compiler, "-std=c99", "-O1", "part.c", "driver.c", "-o", "part.exe", "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
        raise VerificationError(f"{compiler} cannot compile the part's C: {reason}")
    return folder / "part.exe"
