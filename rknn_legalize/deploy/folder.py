"""--deploy: the files of the board's folder."""

import keyword
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import Length
from rknn_legalize.deploy import selftest, weights
from rknn_legalize.deploy.library import Library, c_type, without_float16
from rknn_legalize.deploy.program import Size, inputs_of, outputs_of
from rknn_legalize.deploy.script import folder_of, script_files, script_text
from rknn_legalize.deploy.templating import rendered
from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.formats import ultralytics
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.pictures import LETTERBOX_GREY
from rknn_legalize.formats.save import assemble
from rknn_legalize.targets import boards

SCRIPT = Path("convert.py")
REPORTS = ("report.json", "report.html")
_TAKEN = {
    *"selftest demo convert numpy onnxruntime rknnlite rknn chip port ports link prepare".split(),
    *"failure noted fcntl unistd stdint stddef stdio stdlib features timespec tm".split(),
    *sys.stdlib_module_names,
    *keyword.kwlist,
}


def name_for(stem: str) -> str:
    """One that C and Python both take, and that no other file of the folder has."""
    return text.identifier(stem.strip("_"), "model", _TAKEN)


def own_names(name: str) -> list[str]:
    """Of the files that any folder may get, to refuse one before the work is done."""
    ends = [f"{name}{suffix}" for suffix in (".rknn", ".c", ".h", ".py", weights.SUFFIX)]
    return [
        *ends,
        *REPORTS,
        SCRIPT.name,
        "selftest.c",
        "selftest.bin",
        "demo.c",
        "CMakeLists.txt",
        "README.md",
    ]


class Picture(NamedTuple):
    """The input that a frame fills, at the largest size."""

    argument: str
    height: int
    width: int
    channels: int
    order: str
    port: int | None  # among the chip's inputs, if a frame goes straight there


def _picture_of(library: Library) -> Picture | None:
    if not (name := library.program.picture):
        return None
    pixels, steps = library.program.pixels[name], library.sizes[0]
    shape = library.program.sizes[0].inputs[name].shape
    _, height, width, channels = np.moveaxis(np.broadcast_to(0, shape), pixels.axis, 3).shape
    argument = next(each.name for each in library.inputs if each.port == name)
    is_direct = argument in steps.chip_inputs and name not in library.buffers
    port = steps.chip_inputs.index(argument) if is_direct and not library.free_axes else None
    return Picture(argument, height, width, channels, pixels.order, port)


def _row_length(library: Library) -> int:
    """Of the first output, if that is a list of what was found."""
    shape, size = library.outputs[0].shape, library.program.sizes[0]
    is_list = size.end or (
        ultralytics.class_names(size.main.model) and len(shape) == 3 and shape[2] < shape[1]
    )
    return shape[-1] if is_list and shape[1:] and not isinstance(shape[-1], Length) else 0


def _end_of(library: Library, size: Size) -> Source | None:
    """For onnxruntime on the board, with a detector's thresholds as inputs."""
    if detector := library.program.detector:
        return ultralytics.suppression(
            detector, size.main, library.evaluate, True, detector.anchors
        )
    return size.end and export(import_graph(size.end, library.evaluate).graph, size.end)


def _python_files(library: Library) -> tuple[dict[str, str], dict[str, bytes]]:
    """The module's tables as literals, and the host's parts as ONNX."""
    program, files, sizes = library.program, dict[str, bytes](), {}

    def file_of(role: str, index: int, part: Source | None) -> str | None:
        if not part:
            return None
        name = f"{library.name}_{role}{index or ''}.onnx"
        files[name] = assemble(without_float16(part)).SerializeToString()
        return name

    for index, size in enumerate(program.sizes):
        shapes = tuple(size.inputs[each.port].shape for each in library.inputs)
        from_chip = {name: tensor.shape for name, tensor in outputs_of(size.main).items()}
        tail = file_of("tail", index, next(iter(size.tails), None))
        sizes[shapes] = (
            file_of("head", index, size.head),
            from_chip,
            tail,
            file_of("end", index, _end_of(library, size)),
        )
    first, states, decoder = program.sizes[0], program.feedback.states, library.decoder
    caches = decoder.caches if decoder else ()
    types = {name: c_type(tensor.dtype).name for name, tensor in first.inputs.items()}
    tables = {
        "inputs": {each.port: types[each.port] for each in library.inputs},
        "outputs": [each.port for each in library.outputs],
        "states": {n: (out, types[n], first.inputs[n].shape) for n, out in states.items()},
        "held": {
            each.port: (types[each.port], first.inputs[each.port].shape) for each in library.held
        },
        "caches": {
            c.input: (c.output, types[c.input], first.inputs[c.input].shape, c.axis) for c in caches
        },
        "position": decoder
        and (decoder.position, types[decoder.position], first.inputs[decoder.position].shape),
        "ids": library.ids,
        "raw": [each.port for each in library.raw],
        "class_names": ultralytics.class_names(first.main.model),
        "pixels": {name: (each.mean, each.std, each.axis) for name, each in program.pixels.items()},
        "chip_inputs": list(inputs_of(first.main)),
        "sizes": sizes,
    }
    return {key: repr(table) for key, table in tables.items()}, files


def board_files(
    library: Library,
    rknn: bytes,
    toolkit: str,
    parts: Sequence[OutputPart],
    steps: Sequence[selftest.StoredRun],
    letterbox: bool,
) -> dict[str, bytes]:
    """All but the reports."""
    name, recipe = library.name, library.program.recipe
    family, first = recipe.target.family, library.program.sizes[0]
    is_small_chip, weight_file = boards.is_zero_copy(family), f"{name}{weights.SUFFIX}"
    tables, for_python = _python_files(library)
    values = {
        "name": name,
        "macro": name.upper(),
        "platform": recipe.target.platform,
        "toolkit": toolkit,
        "is_small_chip": is_small_chip,
        "is_zero_copy": library.program.is_zero_copy,
        "decoder": library.decoder,
        "held": library.held,
        "row_tables": [
            text.table(n, np.array(places, np.uint32)) for places, n in library.row_tables.items()
        ],
        "weights": library.weights if library.weights.offsets else None,
        "weight_file": weight_file,
        "plane_alignment": boards.PLANE_ALIGNMENT,
        "library": boards.runtime_library(family),
        "compiler": boards.cross_compiler(family),
        "inputs": library.inputs,
        "outputs": library.outputs,
        "arguments": [*library.inputs, *library.outputs],
        "raw": library.raw,
        "judged": library.judged,
        "has_end": bool(first.end),
        "has_rows": library.rows is not None,
        "most_rows": int(library.rows or 0),
        "row_length": _row_length(library),
        "detector": library.program.detector,
        "levels": library.levels,
        "thresholds": (ultralytics.LEAST_SCORE, ultralytics.MOST_OVERLAP),
        "class_names": ultralytics.class_names(first.main.model),
        "picture": (picture := _picture_of(library)),
        "letterbox": letterbox,
        "letterbox_grey": LETTERBOX_GREY,
        "cores": boards.core_count(family),
        "free_axes": library.free_axes,
        "size_rows": list(zip(*(axis.lengths for axis in library.free_axes), strict=True)),
        "sizes": library.sizes,
        "most_axes": max(len(port.shape) or 1 for port in library.sizes[0].ports),
        "buffers": list(library.buffers.values()),
        "turned_count": library.turned_count,
        "host_parts": library.host_parts,
        "states": library.states,
        "steps": [step.size for step in steps],
        "parts": selftest.tolerances(parts, steps),
        "python": tables,
    }
    templates = {f"{name}.h": "model.h", f"{name}.c": "model.c"}
    templates |= {each: each for each in ("selftest.c", "CMakeLists.txt", "README.md")}
    templates |= {} if is_small_chip else {f"{name}.py": "model.py"}
    templates |= {"demo.c": "demo.c"} if picture else {}
    files = {file: rendered(template, **values) for file, template in templates.items()}
    files |= {} if is_small_chip else for_python
    files |= {weight_file: library.weights.content} if library.weights.offsets else {}
    files[f"{name}.rknn"], files["selftest.bin"] = rknn, selftest.stored(library, parts, steps)
    files[SCRIPT.name] = script_text(recipe, toolkit, SCRIPT, f"{name}.rknn")
    return files | {f"{folder_of(SCRIPT)}/{n}": data for n, data in script_files(recipe).items()}
