"""Builds, kept on disk by what went into them."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.toolkit.install import home
from rknn_legalize.toolkit.log import Layer, Log
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Build

FORMAT = 2  # part of each key, so that entries of another layout are never read


def entry_for(recipe: Recipe, version: str, tests: Sequence[Sample], keep: bool) -> Path:
    tested = dataclasses.replace(recipe, source=Source(recipe.source.model, {}), samples=tests)
    key = FORMAT, version, recipe.fingerprint, recipe.mix, tested.fingerprint, keep
    digest = hashlib.sha256(repr(key).encode())
    folder = Path(os.environ.get("RKNN_LEGALIZE_CACHE") or home() / "builds")
    return folder / f"{digest.hexdigest()}.npz"


def load(entry: Path) -> Build | None:
    """A damaged entry is as good as none."""
    try:
        with np.load(entry) as archive:
            facts = json.loads(archive["facts"].item())
            log = facts.pop("log")
            log["layers"] = [Layer(**each) for each in log["layers"]]
            simulated = [
                {name: archive[f"{number}_{position}"] for position, name in enumerate(names)}
                for number, names in enumerate(facts.pop("simulated"))
            ]
            return Build(
                **facts, log=Log(**log), simulated=simulated, file=archive["rknn"].tobytes()
            )
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        return None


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
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as aside:
            np.savez(written := Path(aside, entry.name), **arrays)  # type: ignore[arg-type]
            written.replace(entry)
