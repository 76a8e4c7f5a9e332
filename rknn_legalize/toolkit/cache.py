"""Builds, kept on disk by what went into them."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.toolkit.install import home
from rknn_legalize.toolkit.log import Layer, Log
from rknn_legalize.toolkit.runner import Build

FORMAT = 1  # part of each key, so that entries of another layout are never read


def entry_for(source: Source, samples: Iterable[Sample], *settings: object) -> Path:
    digest = hashlib.sha256(repr((FORMAT, *settings)).encode())
    digest.update(source.model.SerializeToString(deterministic=True))
    for arrays in (source.weights, *samples):
        for name, array in arrays.items():
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    folder = Path(os.environ.get("RKNN_LEGALIZE_CACHE") or home() / "builds")
    return folder / f"{digest.hexdigest()}.npz"


def load(entry: Path) -> Build | None:
    """A damaged entry is as good as none."""
    try:
        with np.load(entry) as archive:
            facts = json.loads(archive["facts"].item())
            log = facts.pop("log")
            log["layers"] = [Layer(**each) for each in log["layers"]]
            simulated = [[archive[name] for name in row] for row in facts.pop("simulated")]
            return Build(
                **facts, log=Log(**log), simulated=simulated, file=archive["rknn"].tobytes()
            )
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        return None


def store(entry: Path, build: Build) -> None:
    """A cache that cannot be written only costs time."""
    names = [[f"{i}_{j}" for j in range(len(row))] for i, row in enumerate(build.simulated)]
    arrays = dict(zip(sum(names, []), sum(build.simulated, []), strict=True))
    facts = dataclasses.asdict(dataclasses.replace(build, simulated=[])) | {"simulated": names}
    arrays["rknn"] = np.frombuffer(build.file, np.uint8)
    del facts["file"]
    arrays["facts"] = np.array(json.dumps(facts))
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as aside:
            np.savez(written := Path(aside, entry.name), **arrays)  # type: ignore[arg-type]
            written.replace(entry)
