"""--script: a plain toolkit script that makes the same build, with the files that it reads."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np

from rknn_legalize.deploy.templating import rendered
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.toolkit.recipe import Mix, Recipe


def folder_of(script: Path) -> Path:
    return script.with_name(f"{script.stem}_files")


def _samples(recipe: Recipe) -> bytes:
    """Pixels are stored as bytes."""
    arrays = {}
    for number, row in enumerate(recipe.rows(recipe.samples)):
        for position, array in enumerate(row):
            are_bytes = array.dtype == "f" and np.array_equal(array, np.rint(array).clip(0, 255))
            arrays[f"{number}_{position}"] = array.astype(np.uint8) if are_bytes else array
    np.savez_compressed(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return archive.getvalue()


def script_files(recipe: Recipe) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write_scratch(recipe.source, Path(folder, "model.onnx"))
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
    if recipe.calibrates:
        files["samples.npz"] = _samples(recipe)
    if recipe.mix and recipe.mix != Mix():
        chosen = {"types": dict(recipe.mix.types), "ranges": dict(recipe.mix.ranges)}
        files["precision.json"] = json.dumps(chosen, indent=1).encode()
    return files


def script_text(recipe: Recipe, toolkit: str, script: Path, built: str) -> bytes:
    config = {"target_platform": recipe.target.platform, **recipe.config}
    return rendered(
        "convert.py",
        platform=recipe.target.platform,
        toolkit=toolkit,
        folder=repr(folder_of(script).name),
        built=repr(built),
        config=[(repr(key), repr(value)) for key, value in config.items()],
        calibrates=recipe.calibrates,
        is_mixed=recipe.mix not in (None, Mix()),
        samples=len(recipe.samples),
        inputs=len(recipe.inputs),
    )
