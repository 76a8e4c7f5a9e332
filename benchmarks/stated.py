"""Whether the accuracy that --deploy states holds on samples that the run never saw.

    python -m benchmarks.stated MODEL.onnx CHIP DATA FRESH [--options JSON]

DATA and FRESH are what --data takes, and the options are those of `legalize`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from rknn_legalize import Options, Result, legalize
from rknn_legalize.evaluation.parts import by_spread
from rknn_legalize.evaluation.scoring import Scorer
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.verify.runtime import Runtime


def on_fresh_data(result: Result, model: Path, fresh: Any, options: dict[str, Any]) -> float:
    """The same measure, on all of them. A clip runs from its start, in a closed loop."""
    with Runtime() as runtime, result.simulator() as simulated:
        job = Job.load(model, Options.of(options | {"data": fresh}), runtime)
        samples, states = list(job.samples), job.feedback.pairs
        runs = [[samples[step] for step in clip] for clip in job.data.clips]
        with job.original() as original:
            exact = list(map(original, samples))
        known = (part for part in output_parts(job) if part.output not in states.values())
        scorer = Scorer.of([each for part in known for each in by_spread(part, exact)], exact)
        judged = ValidationSet(runs, job.feedback, exact, scorer)
        return min(score.decibels for score in judged.scores(judged.answers(simulated)).values())


def row(name: str, result: Result, fresh: float) -> str:
    search = result.report.search
    doubt = "?" if search.uncertainty is None else f"{search.uncertainty:.1f}"
    stated = f"{search.reached:.1f} ± {doubt}"
    return (
        f"| {name} | {result.report.platform} | {search.judged_samples} | {stated} | {fresh:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("model", Path), ("platform", str), ("data", Path), ("fresh", Path)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = legalize(args.model, args.platform, data=args.data, deploy=folder, **args.options)
    print(row(args.model.stem, result, on_fresh_data(result, args.model, args.fresh, args.options)))


if __name__ == "__main__":
    main()
