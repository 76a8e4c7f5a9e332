"""Compiles a part's C, and compares it with the part in onnxruntime."""

import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import helper

from rknn_legalize.csource.bounds import Length
from rknn_legalize.csource.generator import bounded_outputs
from rknn_legalize.csource.parts import as_c
from rknn_legalize.errors import VerificationError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor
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
  const int rows = checked_part(%(arguments)s);
  if (rows < 0) return 1;
  fwrite(&rows, sizeof rows, 1, stdout);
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


def _results(printed: bytes, bounds: Mapping[str, Tensor]) -> Sample:
    """The number of rows, and then each array at its most."""
    rows, offset, found = int(np.frombuffer(printed, np.intc, 1)[0]), np.dtype(np.intc).itemsize, {}
    for name, tensor in bounds.items():
        shape = [rows if isinstance(size, Length) else size for size in tensor.shape]
        found[name] = np.frombuffer(printed, tensor.dtype, math.prod(shape), offset).reshape(shape)
        offset += tensor.size * tensor.dtype.itemsize
    return found


def compare_c(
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
    code, bounds = as_c([part], function, runtime.evaluate), bounded_outputs(part, runtime.evaluate)
    sizes = [rows[0][name].nbytes for name in inputs]
    sizes += [tensor.size * tensor.dtype.itemsize for tensor in bounds.values()]
    errors = dict.fromkeys(outputs, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        renamed = re.sub(rf"^int {function}\(", "int checked_part(", code, flags=re.MULTILINE)
        program = _compiled(compiler, Path(folder), renamed, _driver(sizes, len(inputs)))
        for row in rows:
            given = b"".join(row[name].tobytes() for name in inputs)
            done = subprocess.run([program], input=given, capture_output=True)
            if done.returncode:
                raise VerificationError(f"the C function {function} fails where the ONNX runs")
            for name, got in _results(done.stdout, bounds).items():
                errors[name] = max(errors[name], Gap(*runtime.call("gap", row[name], got)).error)
    for name in outputs:
        peak = max(Gap(*runtime.call("gap", row[name], row[name])).peak for row in rows)
        errors[name] = Gap(errors[name], peak, True).relative
        if errors[name] > tolerance:
            raise VerificationError(
                f'the C function {function} differs from the ONNX in "{name}": the error is '
                f"{errors[name]:.1e} of its largest value; ask for .onnx"
            )
    return max(errors.values(), default=0.0)


def compare_in_turn(
    function: str,
    parts: Sequence[Source],
    samples: Sequence[Sample],
    runtime: Runtime,
    tolerance: float,
) -> float | None:
    """Each on what onnxruntime makes of those before it, so that no near tie reorders rows."""
    errors = []
    for part in parts:
        errors.append(compare_c(function, part, samples, runtime, tolerance))
        if part is parts[-1]:
            break
        with Slot(runtime, [part]) as slot:
            names = [value.name for value in part.model.graph.output]
            samples = [sample | slot.run(sample).fetch(names) for sample in samples]
    return None if None in errors else max(each or 0 for each in errors)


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
