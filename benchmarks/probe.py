"""Measures where each operator lands, and writes rknn_legalize/targets/placement.json.

    python -m benchmarks.probe --toolkit-python PATH [--targets rv1103b/int8,..] [--only Pad]

Each specimen is normalized as a real run would do it, but not rewritten, and then built. A form's
placement is the worst among its specimens.
"""

import argparse
import json
from pathlib import Path

from rknn_legalize import targets
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import read
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.save import assemble
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import FAMILIES, Target, chips, precisions_of
from rknn_legalize.targets.forms import form_of
from rknn_legalize.toolkit.runner import Build, Toolkit
from sketches.sketch import feeds_for
from sketches.specimens import SPECIMENS, specimen_model

TABLE = Path(targets.__file__).with_name("placement.json")
RESULTS = Path(__file__).with_name("probe-results.json")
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
    Driver(Target.of("rk3588"), lambda *_: None).recognize(graph)
    op, nodes = name.split()[0], graph.nodes()
    forms = [form_of(node) for node in nodes if node.op == op]
    # The Convs around a specimen are of the plainest form.
    form = max(forms, key=len) if op == "Conv" else forms[-1]
    return assemble(export(graph, source)).SerializeToString(), form


def outcome(build: Build) -> str:
    cpu = "+".join(sorted({layer.op for layer in build.log.cpu_layers}))
    return build.outcome if build.outcome != "built" else cpu or "npu"


def placement(result: str, form: str, family: str) -> str:
    layers = set(result.split("+")) - {"npu"}
    if not layers <= chips.cpu_layers(family):
        return "none"
    incidental = {"Reshape", "Transpose"} - {
        form.split()[0]
    }  # they come from the specimen's own layout
    return "cpu" if layers - incidental else "npu"


def derive(results: dict[str, dict[str, str]], forms: dict[str, str]) -> dict[str, str]:
    table = {form: " ".join([stated] * len(KEYS)) for form, stated in STATED.items()}
    for form in set(forms.values()) - set(STATED):
        rows = [results[name] for name in forms if forms[name] == form]
        cells = [
            [placement(row[key], form, key.split("/")[0]) for row in rows if key in row]
            for key in KEYS
        ]
        table[form] = " ".join(max(cell, key=RANKS.index, default="unknown") for cell in cells)
    return dict(sorted(table.items()))


def save(path: Path, head: dict[str, object], key: str, rows: dict[str, str]) -> None:
    path.write_text(json.dumps(head | {key: rows}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toolkit-python")
    parser.add_argument("--targets", default=",".join(KEYS))
    parser.add_argument("--only", default="", help="build the specimens whose names start so")
    args = parser.parse_args()
    models = {name: normalized(name) for name in SPECIMENS}
    fresh: dict[str, dict[str, str]] = {name: {} for name in models}
    with Toolkit(args.toolkit_python, timeout=20) as toolkit:
        path = toolkit.scratch / "specimen.onnx"
        for key in filter(None, args.targets.split(",")):
            family, precision = key.split("/")
            for name in (name for name in models if name.startswith(tuple(args.only.split(",")))):
                path.write_bytes(models[name][0])
                feeds = feeds_for(specimen_model(name))
                fresh[name][key] = outcome(
                    toolkit.build(
                        path, family, [feeds], precision == "int8" and "QLinear" not in name
                    )
                )
            print(key, "done", flush=True)
    stored = json.loads(RESULTS.read_text())["specimens"] if RESULTS.exists() else {}
    results = {
        name: {
            key: cell
            for key, cell in zip(KEYS, stored.get(name, "").split(), strict=False)
            if cell != "?"
        }
        | row
        for name, row in fresh.items()
    }
    rows = {name: " ".join(row.get(key, "?") for key in KEYS) for name, row in results.items()}
    save(RESULTS, {"targets": KEYS}, "specimens", rows)
    forms = {name: form for name, (_, form) in models.items()}
    save(TABLE, {"targets": KEYS}, "forms", derive(results, forms))


if __name__ == "__main__":
    main()
