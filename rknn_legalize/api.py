"""The Python API. It raises LegalizeError; it never prints, exits or changes its argument."""

from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from rknn_legalize import pipeline
from rknn_legalize.flow.job import Job, target_for
from rknn_legalize.formats.save import transaction
from rknn_legalize.options import Keywords, Options
from rknn_legalize.records import Report
from rknn_legalize.result import Result
from rknn_legalize.verify.runtime import Runtime

if TYPE_CHECKING:
    from typing_extensions import Unpack


def legalize(
    model: onnx.ModelProto | str | Path, platform: str, **options: "Unpack[Keywords]"
) -> Result:
    """Rewrites the model for the platform and verifies it. `options` are the fields of Options.

    It writes nothing but the folder of `deploy` and the `script`, and those only if the model fits.
    """
    chosen = Options.of(options)
    target = target_for(platform, chosen)
    with Runtime() as runtime:
        result = pipeline.legalize(job := Job.load(model, chosen, runtime), target)
    if result.report.fits:
        with transaction() as files:
            files.spare([*job.source.files, *job.data_files])
            result.deliver(files)
    return result


def check(
    model: onnx.ModelProto | str | Path, platform: str, **options: "Unpack[Keywords]"
) -> Report:
    """Says whether the model fits as it is, and which findings `legalize` would repair."""
    chosen = Options.of(options)
    target = target_for(platform, chosen)
    with Runtime() as runtime:
        return pipeline.check(Job.load(model, chosen, runtime), target)
