"""The .c file of --host-head or --host-tail: one function, with its weights."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import NoKernel, lengths_in
from rknn_legalize.csource.generator import Generated, bounded_outputs, generate
from rknn_legalize.errors import UsageError
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.protos import graphs
from rknn_legalize.formats.save import assemble
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Tensor


def as_function(part: Source, name: str, evaluate: Evaluate) -> Generated:
    """By our own kernels, or else by emx-onnx-cgen behind the same kind of function."""
    part = export(import_graph(part, evaluate).graph, part)  # with every shape that can be known
    try:
        return generate(part, name, evaluate)
    except NoKernel as lacking:
        if not all(Tensor.of_type(value.type).static for value in part.model.graph.output):
            raise
        code = _by_emx(part, f"{name}_rare", lacking)
    graph = part.model.graph
    types = ["const void"] * len(graph.input) + ["void"] * len(graph.output)
    parameters = "".join(f", {kind} *array{number}" for number, kind in enumerate(types))
    arguments = ", ".join(f"array{number}" for number in range(len(types)))
    lines = [
        code,
        f"struct {name}_work {{ char unused; }};",
        f"static int {name}(struct {name}_work *work{parameters}) {{",
        f"  (void)work;\n  {name}_rare({arguments});\n  return 0;\n}}\n",
    ]
    return Generated("\n".join(lines), sum(array.nbytes for array in part.weights.values()))


def as_c(
    parts: Sequence[Source], function: str, evaluate: Evaluate, outputs: Sequence[str] = ()
) -> str:
    """Parts that run in turn. The outputs are the last one's, unless they are named."""
    made = {n: t for part in parts for n, t in bounded_outputs(part, evaluate).items()}
    read = {v.name: Tensor.of_type(v.type) for part in parts for v in part.model.graph.input}
    first = {value.name for value in parts[0].model.graph.input}
    inputs = {name: tensor for name, tensor in read.items() if name in first or name not in made}
    results = {n: made[n] for n in outputs or (v.name for v in parts[-1].model.graph.output)}
    notes, parameters, body = [], [], list[str]()
    sources, places = dict[str, str](), dict[str, str]()
    for stem, qualifier, tensors in (("in", "const ", inputs), ("out", "", results)):
        for number, (port, tensor) in enumerate(tensors.items()):
            if not tensor.static or tensor.dtype not in text.TYPES:
                raise UsageError(f'C has no array for "{port}": ask for .onnx')
            name, element = f"{stem}{number}", qualifier + text.TYPES[tensor.dtype]
            packing = ", with no room between the rows" if lengths_in(tensor.shape) else ""
            notes.append(f" * {name}: {text.comment(port)}{packing}")
            parameters.append(f"{element} {name}{text.dimensions(tensor.shape)}")
            (sources if qualifier else places)[port] = f"({qualifier}void *){name}"
    for port in (each for each in made if each not in places):
        places[port] = name = f"between{len(body)}"
        body.append(f"  static {text.TYPES[made[port].dtype]} {name}[{made[port].size}];")
    functions = []
    for number, part in enumerate(parts):
        inner, graph = f"{function}_compute{number or ''}", part.model.graph
        functions.append(as_function(part, inner, evaluate).code)
        arguments = [(places | sources)[value.name] for value in graph.input]
        arguments += [places[value.name] for value in graph.output]
        call = f"{inner}(&work{number}, {', '.join(arguments)})"
        body.append(f"  static struct {inner}_work work{number};")
        body.append(f"  return {call};" if part is parts[-1] else f"  if ({call} < 0) return -1;")
    has_rows = any(lengths_in(tensor.shape) for tensor in results.values())
    lines = [
        "/* Written by rknn-legalize. */\n#include <math.h>\n#include <stdint.h>\n",
        *functions,
        f"/* Gives {'the number of rows' if has_rows else 0}, or -1 if an index is out of range or "
        "an integer is divided by 0.",
        " * It works in static memory: call it from one thread at a time.",
        *notes,
        " */",
        f"int {function}({', '.join(parameters)}) {{",
        *body,
        "}\n",
    ]
    return "\n".join(lines)


def _without_text(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    """With names of ours, since emx-onnx-cgen puts the model's into its code as they are."""
    names = {"": ""}

    def plain(name: str) -> str:
        return names.setdefault(name, f"{prefix}_{len(names)}")

    for graph in graphs(model.graph):
        graph.name, graph.doc_string = "part", ""
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name, value.doc_string = plain(value.name), ""
        for node in graph.node:
            node.name, node.doc_string = "", ""
            node.input[:], node.output[:] = map(plain, [*node.input]), map(plain, [*node.output])
            for attribute in node.attribute:
                words = [attribute.s, *attribute.strings]
                if node.domain or any(re.search(rb"[^\w ,.>-]", each) for each in words):
                    raise UsageError(f"{node.op_type} cannot be written as C: ask for .onnx")
                attribute.doc_string = ""
                if attribute.HasField("t"):
                    attribute.t.name = attribute.t.doc_string = ""
    opsets = [each for each in model.opset_import if not each.domain]
    return onnx.ModelProto(ir_version=model.ir_version, opset_import=opsets, graph=model.graph)


def _by_emx(part: Source, function: str, lacking: NoKernel) -> str:
    """For rare operators. Its buffers are made static, since it would drop a failed malloc."""
    if not importlib.util.find_spec("emx_onnx_cgen"):
        raise NoKernel(
            f'{lacking}; that needs emx-onnx-cgen: install this package with its extra "c"'
        )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(_without_text(assemble(part), function), Path(folder, "part.onnx"))
        command = [sys.executable, "-m", "emx_onnx_cgen", "compile", "part.onnx", "part.c"]
        command += ["--model-name", function, "--color", "never"]
        command += ["--large-weight-threshold", "0", "--large-temp-threshold", "0"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            reason = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise NoKernel(f"{lacking}, and emx-onnx-cgen fails ({reason}): ask for .onnx")
        code = Path(folder, "part.c").read_text("utf-8")
    return re.sub(r"^    (\w+ tmp\d+_\w+(\[\d+\])+;)", r"    static \1", code, flags=re.MULTILINE)
