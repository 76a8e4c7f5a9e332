"""The stages of one pass, in order. Each takes the model's parts, and returns them."""

from dataclasses import replace

from rknn_legalize.flow.job import Job
from rknn_legalize.formats.export import name_everything
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import FLOAT, Graph, Tensor
from rknn_legalize.partition import host, sharing
from rknn_legalize.partition.factors import with_factors_as_maps
from rknn_legalize.partition.parts import Parts
from rknn_legalize.passes.blocks.maps import barrier
from rknn_legalize.passes.recurrent import unroll_recurrence
from rknn_legalize.precision.approximating import approximated
from rknn_legalize.precision.attention import centred
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.equalizing import equalized, scalable_inputs
from rknn_legalize.precision.grouping import in_groups
from rknn_legalize.precision.outliers import split_outliers
from rknn_legalize.precision.outputs import with_outputs_scaled
from rknn_legalize.precision.planes import in_planes
from rknn_legalize.precision.ports import with_port_barriers
from rknn_legalize.precision.streams import has_streams, restreamed
from rknn_legalize.records import Approximation
from rknn_legalize.rewrite.decisions import Share
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets.interface import repeated_outputs


def _bench(job: Job, driver: Driver) -> Bench:
    return job.whole_bench if driver.plan.tuning.on_all_samples else job.bench


def _unscaled(job: Job, parts: Parts) -> set[str]:
    """The chip's inputs that the host does no arithmetic on."""
    return {*job.pixels, *parts.ports_from(job.caches)}


def _restreamed(job: Job, parts: Parts, driver: Driver) -> Parts:
    stream = driver.plan.tuning.stream if driver.plan.extras else ""
    if not stream or not has_streams(parts.main):
        return parts
    driver.simplify(parts.main, "collapse")
    return replace(parts, main=restreamed(parts.main, driver.evaluate, turned=stream == "turned"))


def _with_outliers_split(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.split:
        return parts
    driver.simplify(parts.main, "collapse", "streamline")
    return replace(parts, main=split_outliers(parts.main, _bench(job, driver)))


def _shared(job: Job, parts: Parts, driver: Driver, moves_only: bool) -> Parts:
    plan, graph = driver.plan, parts.main
    head = sharing.head_of(graph, plan.head, job.pixels, parts.ports_from(job.caches), moves_only)
    tail = sharing.tail_of(graph, plan.tail, job.options.states.values(), head, moves_only)
    return parts.cut(head, tail, driver.evaluate) if set(graph.nodes()) - head - tail else parts


def _shared_with_host(job: Job, parts: Parts, driver: Driver) -> Parts:
    """Before any repair, since the host needs none."""
    if max(driver.plan.head, driver.plan.tail) < Share.CHEAP:
        return parts
    driver.simplify(parts.main, "collapse")
    for node in parts.main.nodes() if job.options.states and driver.plan.tail == Share.MOST else ():
        if node.kind in unroll_recurrence.ops and node.static and node.x.shape[0] == 1:
            driver.apply(unroll_recurrence, node, "so that the host can keep its state")
    driver.tidy(parts.main)
    return _shared(job, parts, driver, moves_only=False)


def _legalized(job: Job, parts: Parts, driver: Driver) -> Parts:
    """For every release where there is such a form, and otherwise for the target's own."""
    driver.run(parts.main)
    if driver.target.any_release:
        driver.target, is_stuck = driver.target.of_one_release(), bool(driver.declined)
        driver.declined.clear()
        if is_stuck:
            driver.run(parts.main)
    return parts


def _without_misfits(job: Job, parts: Parts, driver: Driver) -> Parts:
    """What still does not fit goes to the host, with the moves that then lie at an end."""
    plan, before = driver.plan, parts
    may_cut = plan.head > Share.NONE, plan.tail > Share.NONE
    if any(may_cut) and (chosen := host.plan(parts.main, driver.target, *may_cut)):
        parts = parts.cut(chosen.head, chosen.tail, driver.evaluate)
    if max(plan.head, plan.tail) >= Share.CHEAP:
        parts = _shared(job, parts, driver, moves_only=True)
    if plan.head >= Share.CHEAP:
        parts = with_factors_as_maps(parts, driver.evaluate)
    if parts is not before:
        driver.run(parts.main)  # its inputs are new, and so is its first layer
    return parts


def _with_port_barriers(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.port_barriers:
        return parts
    graph = parts.main
    real = [tensor for tensor in graph.inputs if tensor.dtype == FLOAT]
    inputs = real if driver.plan.tuning.picture_barriers else scalable_inputs(graph, job.pixels)
    driver.run(main := with_port_barriers(graph, inputs, driver.evaluate))
    return replace(parts, main=main)


def _with_attention_centred(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.centred:
        return parts
    return replace(parts, main=centred(parts.main, _bench(job, driver).behind(parts.head)))


def _equalized(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.strength:
        return parts
    name_everything(parts.main, parts.taken_names)
    parts = equalized(
        parts, _bench(job, driver).behind(parts.head), driver.plan.tuning, _unscaled(job, parts)
    )
    driver.run(parts.main)
    return parts


def _in_planes(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.planes:
        return parts
    inputs = scalable_inputs(parts.main, _unscaled(job, parts))
    parts = in_planes(parts, _bench(job, driver).behind(parts.head), inputs)
    driver.run(parts.main)
    return parts


def _with_outputs_scaled(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not driver.plan.tuning.output_scales:
        return parts
    name_everything(parts.main, parts.taken_names)
    parts = with_outputs_scaled(parts, _bench(job, driver).behind(parts.head))
    driver.run(parts.main)
    return parts


def _in_groups(job: Job, parts: Parts, driver: Driver) -> Parts:
    if not (counts := dict(driver.plan.tuning.groups)):
        return parts
    driver.run(main := in_groups(parts.main, _bench(job, driver).behind(parts.head), counts))
    return replace(parts, main=main)


LEGALIZING = (_restreamed, _with_outliers_split, _shared_with_host, _legalized, _without_misfits)
TUNING = (
    _with_attention_centred,
    _equalized,
    _in_groups,
    _in_planes,
    _with_outputs_scaled,
    _with_port_barriers,
)


def with_approximations(
    job: Job, parts: Parts, driver: Driver
) -> tuple[Parts, list[Approximation]]:
    driver.target = replace(driver.target, approximates=False)
    bench = job.bench.on(job.samples).behind(parts.head)
    main, records = approximated(parts.main, driver.target, bench)
    driver.run(main)
    return _without_misfits(job, replace(parts, main=main), driver), records


def finished(parts: Parts, driver: Driver) -> Graph:
    _separate_outputs(parts.main, driver)
    driver.apply_remedies(parts.main)
    name_everything(parts.main, parts.taken_names)
    return parts.main


def _separate_outputs(graph: Graph, driver: Driver) -> None:
    """Each repeated output gets a barrier, after that of the one before it."""
    if not driver.target.enforces("model.repeated_output") or not repeated_outputs(graph):
        return
    declared, latest = graph.outputs, dict[Tensor, Tensor]()
    for index in repeated_outputs(graph):
        b = Builder(driver.evaluate, graph.output_names[index])
        cast = declared[index].made_by("Cast")
        source = cast.x if cast else declared[index]
        if source.static and source.dtype == FLOAT:
            latest[source] = copy = barrier(b, latest.get(source, source))
            declared[index] = b.Cast(copy, **cast.attrs) if cast else copy
    driver.redeclare(graph, dict(zip(graph.output_names, declared, strict=True)))
    driver.run(graph)
