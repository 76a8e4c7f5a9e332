"""Where each operator lands: one part of `python -m benchmarks.profile`.

Each specimen is normalized as a real run would do it, but not rewritten, and then built. A form's
placement is the worst among its specimens. What each build gave is kept in probed/.
"""

import json
from pathlib import Path

from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import read
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.save import assemble
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import FAMILIES, Target, precisions_of
from rknn_legalize.targets.boards import has_public_runtime
from rknn_legalize.targets.forms import form_of
from rknn_legalize.toolkit.runner import Build, Toolkit
from sketches.judges.harness import built
from sketches.probes.specimens import SPECIMENS, specimen_model
from sketches.sketch import feeds_for

KEYS = [f"{family}/{precision}" for family in FAMILIES for precision in precisions_of(family)]
RANKS = ["npu", "cpu", "none"]

# Building these is no proof that they work, or they cannot be built on their own.
_NO_LAYER = """BlackmanWindow ConcatFromSequence ConstantOfShape DeformConv Dropout EyeLike
    HammingWindow HannWindow MelWeightMatrix NegativeLogLikelihoodLoss Optional OptionalGetElement
    OptionalHasElement RandomNormal RandomUniform Range SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap Shape Size SplitToSequence
    StringNormalizer TfIdfVectorizer""".split()
STATED = {
    # Loading folds most of these away. The manual lists no layer for one that is left.
    **dict.fromkeys(_NO_LAYER, "none"),
    "QuantizeLinear": "npu",  # absorbed into the layers beside them
    "DequantizeLinear": "npu",
    "Constant": "npu",
    "Identity": "npu",
    **dict.fromkeys((f"{op} with rare attributes" for op in ("LSTM", "GRU", "RNN")), "none"),
    "Pad with axes": "none",  # it crashes now and then
    "Pad not of a map or a signal": "none",
    "Resize of batch, channels or a volume": "none",
    "Resize cubic, or with rare attributes": "none",
    **dict.fromkeys((f"{op} variable parameters" for op in ("Pad", "Slice", "Resize")), "none"),
}


def normalized(name: str) -> tuple[bytes, str]:
    """The specimen as a real run would write it, and the form of the node under test."""
    source = read(specimen_model(name))
    graph = import_graph(source, lambda *_: None).graph
    Driver(RULES, Target.of("rk3588"), lambda *_: None).recognize(graph)
    op, nodes = name.split()[0], graph.nodes()
    forms = [form_of(node) for node in nodes if node.op == op]
    # The Convs around a specimen are of the plainest form.
    form = max(forms, key=len) if op == "Conv" else forms[-1]
    return assemble(export(graph, source)).SerializeToString(), form


def outcome(build: Build) -> str:
    """Its CPU layers. One that the runtime library lacks, or fails on, is marked with !."""
    cpu = "+".join(sorted({layer.op for layer in build.log.cpu_layers}))
    mark = "!" if build.transcript and build.transcript.errors else ""
    return build.outcome if build.outcome != "built" else (cpu or "npu") + mark


def placement(result: str, form: str, target: Target) -> str:
    layers = set(result.removesuffix("!").split("+")) - {"npu"}
    is_refused = result.endswith("!") and layers.isdisjoint(target.newest_cpu_layers)
    if is_refused or not layers <= target.cpu_layers:
        return "none"
    incidental = {"Reshape", "Transpose"} - {form.split()[0]}  # from the specimen's own layout
    return "cpu" if layers - incidental else "npu"


def derive(
    results: dict[str, dict[str, str]], forms: dict[str, str], toolkit: str
) -> dict[str, str]:
    table = {form: " ".join([stated] * len(KEYS)) for form, stated in STATED.items()}
    for form in set(forms.values()) - set(STATED):
        rows = [results[name] for name in forms if forms[name] == form]
        cells = [
            [
                placement(row[key], form, Target.of(*key.split("/"), toolkit))
                for row in rows
                if key in row
            ]
            for key in KEYS
        ]
        table[form] = " ".join(max(cell, key=RANKS.index, default="unknown") for cell in cells)
    return dict(sorted(table.items()))


def measure(toolkit: Toolkit, only: tuple[str, ...], families: list[str]) -> dict[str, object]:
    """Builds the specimens whose names start with one of `only`, and keeps the others' results."""
    if not toolkit.sdk and any(map(has_public_runtime, families)):
        raise SystemExit("The runtime library judges the CPU layers of RV110x: give --sdk.")
    record = Path(__file__).with_name("probed") / f"{toolkit.version}.json"
    rows = json.loads(record.read_text())["specimens"] if record.exists() else {}
    models = {name: normalized(name) for name in SPECIMENS}
    for name in (name for name in models if name.startswith(only) or name not in rows):
        (path := toolkit.scratch / "specimen.onnx").write_bytes(models[name][0])
        feeds = feeds_for(specimen_model(name))
        cells = dict(zip(KEYS, rows.get(name, "").split(), strict=False))
        for key in KEYS:
            target = Target.of(*key.split("/"))
            if target.family in families or key not in cells:
                cells[key] = outcome(built(toolkit, path, target, [feeds]))
        rows[name] = " ".join(cells.values())
        print(f"{name}: {rows[name]}", flush=True)
    rows = {name: rows[name] for name in models}
    record.write_text(json.dumps({"targets": KEYS, "specimens": rows}, indent=1) + "\n")
    results = {name: dict(zip(KEYS, row.split(), strict=True)) for name, row in rows.items()}
    forms = {name: form for name, (_, form) in models.items()}
    return {"targets": KEYS, "forms": derive(results, forms, toolkit.version)}
