"""A decoder's inputs that stay in the NPU's buffers: its caches, and what holds for a clip."""

from dataclasses import dataclass

import numpy as np

from rknn_legalize.csource.bounds import NoKernel
from rknn_legalize.decoders.decoder import Cache
from rknn_legalize.deploy.program import Program, Size, inputs_of, outputs_of
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.surgery import between
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.operators import permutation_of
from rknn_legalize.partition.sharing import LAYING_OUT


@dataclass(frozen=True)
class CachePort:
    """Value i of the row at position p lies at places[i] + p stride, in the port's own order."""

    cache: Cache
    places: np.ndarray
    stride: int


@dataclass(frozen=True)
class Residents:
    caches: dict[str, CachePort]  # by the chip's input
    held: dict[str, Source | None]  # likewise, with the part of the head that makes it
    head: Source | None  # what is left of it for each step


def _part_for(head: Source, names: list[str]) -> Source:
    declared = {value.name: value.type for value in head.model.graph.output}
    return between(head, {}, {name: declared[name] for name in names})


def _cache_port(
    cache: Cache, shape: tuple[int, ...], moves: Source | None, evaluate: Evaluate
) -> CachePort:
    order = np.arange(np.prod(shape)).reshape(shape)
    for node in import_graph(moves, evaluate).graph.nodes() if moves else ():
        if node.kind not in LAYING_OUT:
            raise NoKernel(f'the host would need the whole cache "{cache.input}" for {node.op}')
        is_turn = node.kind == "Transpose"
        order = order.transpose(permutation_of(node)) if is_turn else order.reshape(node.y.shape)
    places = np.moveaxis(np.argsort(order.ravel()).reshape(shape), cache.axis, 0)
    places = places.reshape(len(places), -1)
    if len(strides := np.unique(np.diff(places, axis=0))) > 1:
        raise NoKernel(f'the chip would take the rows of "{cache.input}" in no regular order')
    return CachePort(cache, places[0].astype(np.uint32), int(strides[0]))


def residents_of(program: Program, size: Size, evaluate: Evaluate) -> Residents:
    if not (decoder := program.feedback.decoder):
        return Residents({}, {}, size.head)
    caches, made = {each.input: each for each in decoder.caches}, {}
    if size.head:
        made = {name: _part_for(size.head, [name]) for name in outputs_of(size.head)}
    for_tails = {*size.outputs, *(name for tail in size.tails for name in inputs_of(tail))}
    cached, held = {}, {}
    for port in inputs_of(size.main):
        sources = list(inputs_of(made[port])) if port in made else [port]
        if cache := next((caches[name] for name in sources if name in caches), None):
            cached[port] = _cache_port(
                cache, size.inputs[cache.input].shape, made.get(port), evaluate
            )
        elif set(sources) <= set(program.held) and port not in for_tails:
            held[port] = made.get(port)
    each_step = [name for name in made if name not in cached and name not in held]
    head = _part_for(size.head, each_step) if size.head and each_step else None
    if whole := caches.keys() & {*for_tails, *(inputs_of(head) if head else ())}:
        raise NoKernel(f'the host would need the whole cache "{min(whole)}" in each step')
    return Residents(cached, held, head)
