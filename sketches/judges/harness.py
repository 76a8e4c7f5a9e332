"""What every rewrite must satisfy, in one place."""

import atexit
import functools

import numpy as np
import onnx

from rknn_legalize import Options
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.job import Job, target_for
from rknn_legalize.formats.files import read
from rknn_legalize.pipeline import check, legalize, result_of
from rknn_legalize.reports.assemble import Outcome
from rknn_legalize.search.undo import verified
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.verify.runtime import Runtime
from sketches.sketch import evaluate, feeds_for

INT8_NOISE = 0.05  # of the peak; a probe has a few layers, each off by about 1 / 256


@functools.cache
def shared_runtime():
    """Starting onnxruntime for each of a thousand small models would take most of the time."""
    runtime = Runtime().__enter__()
    atexit.register(runtime.__exit__)
    return runtime


def run(model, platform="rv1103b", **options):
    chosen = Options.of(options)
    return legalize(Job.load(model, chosen, shared_runtime()), target_for(platform, chosen))


def candidate(model, platform, plan, **options):
    chosen = Options.of(options)
    job = Job.load(model, chosen, shared_runtime())
    return Candidate(Context(job, target_for(platform, chosen)), plan)


def by_plan(model, platform, plan, **options):
    """The verified result of a plan of the caller's."""
    winner = verified(candidate(model, platform, plan, **options))
    return result_of(Outcome(winner, winner))


def diagnose(model, platform="rv1103b", **options):
    chosen = Options.of(options)
    return check(Job.load(model, chosen, shared_runtime()), target_for(platform, chosen))


def ops(model):
    return [node.op_type for node in model.graph.node]


def fired(report):
    return {rule for each in report.rewrites for rule in (each.rule, *each.nested)}


def assert_close(got, want, tolerance=1e-4):
    for one, other in zip(got, want, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        error = np.abs(one.astype(float) - other.astype(float)).max(initial=0)
        assert error <= tolerance * np.abs(other.astype(float)).max(initial=0)


def through(parts, feeds):
    known = dict(feeds)
    for part in filter(None, parts):
        results = evaluate(part, {value.name: known[value.name] for value in part.graph.input})
        known.update(zip((value.name for value in part.graph.output), results, strict=True))
    return known


def assert_sound(report):
    """No rule failed, and none had to be undone."""
    assert not report.undone, report.undone[0]
    assert not [each for each in report.warnings if "fault of rknn-legalize" in each], (
        report.warnings
    )


def legalized(model, platform="rv1103b", rule=None, expected=None, **options):
    """The rule fires, the result fits and is equal, and a second run changes nothing."""
    result = run(model, platform, **options)
    assert not result.report.errors, result.report.errors[0]
    assert_sound(result.report)
    assert rule is None or rule in fired(result.report), fired(result.report)
    onnx.checker.check_model(result.model, full_check=True)
    if result.head:
        feeds = feeds_for(model, seed=77)
        known = through([result.head, result.model, result.tail], feeds)
        got = [known[value.name] for value in model.graph.output]
    else:
        got = evaluate(result.model, feeds := feeds_for(result.model, seed=77))
    assert_close(got, expected(feeds) if expected else evaluate(model, feeds))
    repeated = {
        key: options[key]
        for key in ("precision", "optimize", "ignore", "enforce", "toolkit")
        if key in options
    }
    again = run(result.model, platform, **repeated)
    assert not again.report.rewrites, fired(again.report)
    assert again.model.SerializeToString() == result.model.SerializeToString()
    return result


def built(toolkit, model, target, samples=None):
    """The vendor compiler's own build of a model or a file, as it is."""
    source = read(model)
    return toolkit.build(Recipe(source, target, samples or [feeds_for(source.model)]))


def assert_builds(toolkit, result):
    target = Target.of(result.report.platform, toolkit=toolkit.version)
    build = built(toolkit, result.model, target)
    if any(layer.op in target.newest_cpu_layers for layer in build.log.cpu_layers):
        build.transcript = None  # the library that can be had is older than this toolkit
    assert (build.outcome, build.log.errors, build.objections(target)) == ("built", [], [])
    return build


def simulates_rightly(toolkit, model, target):
    """Whether it builds, and the toolkit's simulator agrees with onnxruntime."""
    if not built(toolkit, model, target).runs_on(target):
        return False
    simulated = toolkit.simulate(feeds_for(model)).values()
    return all(
        np.abs(want.ravel() - got.ravel()).max() <= INT8_NOISE * np.abs(want).max()
        for want, got in zip(evaluate(model), simulated, strict=True)
    )
