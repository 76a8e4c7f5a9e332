"""Builds and what was measured of them, kept on disk by what went into them."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize import __version__
from rknn_legalize.emulator.transcript import NativePort, Transcript
from rknn_legalize.formats.samples import Sample
from rknn_legalize.targets.runtimes import Operand
from rknn_legalize.toolkit.install import home
from rknn_legalize.toolkit.log import Layer, Log
from rknn_legalize.toolkit.recipe import Recipe, fingerprint
from rknn_legalize.toolkit.runner import Build, Toolkit

FORMAT = 4  # part of each key, so that entries of another layout are never read
DIGEST_BYTES = hashlib.sha256().digest_size


def _entry(*key: object) -> Path:
    digest = hashlib.sha256(repr((FORMAT, __version__, *key)).encode())
    folder = Path(os.environ.get("RKNN_LEGALIZE_CACHE") or home() / "builds")
    return folder / f"{digest.hexdigest()}.npz"


def entry_for(recipe: Recipe, toolkit: Toolkit, tests: Sequence[Sample], keep: bool) -> Path:
    library, tested = toolkit.sdk and toolkit.sdk.fingerprint, fingerprint([], tests)
    return _entry(toolkit.version, library, recipe.fingerprint, recipe.mix, tested, keep)


def _read(entry: Path) -> dict[str, np.ndarray] | None:
    """An entry ends with the digest of all before it. One that is damaged is as good as none."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
    if not content or hashlib.sha256(content).digest() != digest:
        return None
    with np.load(io.BytesIO(content)) as archive:
        return dict(archive)


def _write(entry: Path, arrays: dict[str, Any]) -> None:
    """A cache that cannot be written only costs time."""
    np.savez(archive := io.BytesIO(), **arrays)
    content = archive.getvalue()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as aside:
            written = Path(aside, entry.name)
            written.write_bytes(content + hashlib.sha256(content).digest())
            written.replace(entry)


def remembered(key: tuple[object, ...], compute: Callable[[], Any]) -> Any:
    """What `compute` gives, as JSON has it."""
    if not (known := _read(entry := _entry(*key))):
        _write(entry, known := {"facts": np.array(json.dumps(compute()).encode())})
    return json.loads(known["facts"].item())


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
    if not (archive := _read(entry)):
        return None
    facts = json.loads(archive["facts"].item())
    simulated = [
        {name: archive[f"{number}_{position}"] for position, name in enumerate(names)}
        for number, names in enumerate(facts.pop("simulated"))
    ]
    return _restored(facts, simulated, archive["rknn"].tobytes())


def store(entry: Path, build: Build) -> None:
    names = [list(outputs) for outputs in build.simulated]
    arrays = {
        f"{number}_{position}": array
        for number, outputs in enumerate(build.simulated)
        for position, array in enumerate(outputs.values())
    }
    facts = dataclasses.asdict(dataclasses.replace(build, simulated=[])) | {"simulated": names}
    del facts["file"]
    arrays["rknn"] = np.frombuffer(build.file, np.uint8)
    _write(entry, arrays | {"facts": np.array(json.dumps(facts).encode())})
