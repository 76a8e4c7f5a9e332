"""Builds, kept on disk by what went into them."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize.emulator.transcript import NativePort, Transcript
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.targets.runtimes import Operand
from rknn_legalize.toolkit.install import home
from rknn_legalize.toolkit.log import Layer, Log
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Build, Toolkit

FORMAT = 3  # part of each key, so that entries of another layout are never read
DIGEST_BYTES = hashlib.sha256().digest_size


def entry_for(recipe: Recipe, toolkit: Toolkit, tests: Sequence[Sample], keep: bool) -> Path:
    tested = dataclasses.replace(recipe, source=Source(recipe.source.model, {}), samples=tests)
    library = toolkit.sdk and toolkit.sdk.fingerprint
    key = FORMAT, toolkit.version, library, recipe.fingerprint, recipe.mix, tested.fingerprint, keep
    digest = hashlib.sha256(repr(key).encode())
    folder = Path(os.environ.get("RKNN_LEGALIZE_CACHE") or home() / "builds")
    return folder / f"{digest.hexdigest()}.npz"


def _restored(facts: dict[str, Any], simulated: list[Sample], file: bytes) -> Build:
    log, transcript = facts.pop("log"), facts.pop("transcript")
    for layer in log["layers"]:
        layer["operands"] = [Operand(*each) for each in layer["operands"]]
    log["layers"] = [Layer(**each) for each in log["layers"]]
    if transcript:
        transcript["ports"] = [NativePort(**each) for each in transcript["ports"]]
        transcript = Transcript(**transcript)
    return Build(**facts, log=Log(**log), simulated=simulated, file=file, transcript=transcript)


def load(entry: Path) -> Build | None:
    """An entry ends with the digest of all before it. One that is damaged is as good as none."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
    if not content or hashlib.sha256(content).digest() != digest:
        return None
    with np.load(io.BytesIO(content)) as archive:
        facts = json.loads(archive["facts"].item())
        simulated = [
            {name: archive[f"{number}_{position}"] for position, name in enumerate(names)}
            for number, names in enumerate(facts.pop("simulated"))
        ]
        return _restored(facts, simulated, archive["rknn"].tobytes())


def store(entry: Path, build: Build) -> None:
    """A cache that cannot be written only costs time."""
    names = [list(outputs) for outputs in build.simulated]
    arrays = {
        f"{number}_{position}": array
        for number, outputs in enumerate(build.simulated)
        for position, array in enumerate(outputs.values())
    }
    facts = dataclasses.asdict(dataclasses.replace(build, simulated=[])) | {"simulated": names}
    arrays["rknn"] = np.frombuffer(build.file, np.uint8)
    del facts["file"]
    arrays["facts"] = np.array(json.dumps(facts))
    np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    content = archive.getvalue()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as aside:
            written = Path(aside, entry.name)
            written.write_bytes(content + hashlib.sha256(content).digest())
            written.replace(entry)
