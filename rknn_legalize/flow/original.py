"""The model as it is, in the vendor's compiler."""

import contextlib

from rknn_legalize.flow.context import Context
from rknn_legalize.flow.recipes import recipe_as_written
from rknn_legalize.formats.export import export
from rknn_legalize.toolkit.compiler import BudgetSpent
from rknn_legalize.toolkit.regions import Regions
from rknn_legalize.toolkit.runner import Build


def built_as_written(context: Context, what: str, timeout: float | None = None) -> Build:
    recipe = recipe_as_written(context.job, context.target)
    tests = () if context.job.options.data is None else recipe.samples
    return context.compiler.start(recipe, what, tests, timeout=timeout)()


def locate_failure(context: Context, build: Build) -> None:
    if build.runs_on(context.target) or build.refused_layers(context.target):
        return
    graph = context.job.imported().graph
    regions = Regions(graph, export(graph, context.job.source), context.compiler)
    with contextlib.suppress(BudgetSpent):
        region = regions.smallest_failing(build)
        if len(region) < len(regions.nodes) or len(region) == 1:
            context.journal.failing_node = region[-1]
