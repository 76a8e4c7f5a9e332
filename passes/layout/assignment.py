"""Chooses a layout for each layer of a region, so that the moves between them cost little."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import permutation_of
from rknn_legalize.passes.layout.layer import Layer
from rknn_legalize.passes.layout.layouts import Arrangement, Layout, plain, shape_of, transposed
from rknn_legalize.passes.layout.routes import move_cost, waypoint
from rknn_legalize.passes.layout.steps import weight
from rknn_legalize.targets import Target

FOLLOWERS = 3  # about so many layers work in a layout before the next move
HANDICAP = 1.05  # costs within this factor are taken to be the same


def before(move: Node, layout: Layout) -> Layout | None:
    """The layout of the move's input that is this one of its result."""
    if move.op != "Transpose":
        return layout
    perm = permutation_of(move)
    inverse = tuple(map(perm.index, sorted(perm)))
    return transposed(layout, move.y.shape, inverse)


class Assignment:
    """A tensor is held in one layout, and is moved once for each other that is wanted of it."""

    def __init__(
        self, layers: list[Layer], moves: set[Node], exits: list[Tensor], target: Target
    ) -> None:
        self.layers, self.moves, self.target = layers, moves, target
        self.order: dict[Node | None, int] = {layer.node: i for i, layer in enumerate(layers)}
        self.chosen: dict[Layer, Arrangement] = {}
        self.held: dict[Tensor, Layout] = {}
        self.wanted: dict[Tensor, Counter[Layout]] = defaultdict(Counter)
        for x in exits:
            source, layout = self._traced(x, plain(x.shape))
            self.wanted[source][layout] += 1

    def solve(self) -> None:
        """Layers follow what they read. Then moves go upstream, where readers can share them."""
        self._follow(self.layers)
        first = dict(self.chosen)
        for layer in reversed(self.layers):
            self._anticipate(layer)
        self._follow(
            layer
            for layer in self.layers
            if self.chosen[layer] == first[layer] or layer.stays_with_its_source
        )

    def layout_of(self, x: Tensor) -> Layout:
        """That in which it is to be had for nothing, if there is one."""
        if (move := x.producer) not in self.moves:
            return self.held.get(x) or plain(x.shape)
        assert move
        layout = self.layout_of(move.x)
        if move.op != "Transpose":
            return layout
        return transposed(layout, move.x.shape, tuple(permutation_of(move))) or plain(x.shape)

    def _traced(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        """The tensor behind all moves, and the layout of it that this is."""
        while (move := x.producer) and move in self.moves:
            x, layout = move.x, before(move, layout) or plain(move.x.shape)
        return x, layout

    def _age(self, x: Tensor) -> int:
        while (move := x.producer) and move in self.moves:
            x = move.x
        return self.order.get(move, -1)

    def _wishes(self, layer: Layer, arrangement: Arrangement) -> list[tuple[Tensor, Layout]]:
        return list(map(self._traced, layer.operands, layer.layouts(arrangement)))

    def _choose(self, layer: Layer, arrangement: Arrangement) -> None:
        if layer in self.chosen:
            for source, layout in self._wishes(layer, self.chosen[layer]):
                self.wanted[source] -= Counter([layout])
        self.chosen[layer] = arrangement
        for source, layout in self._wishes(layer, arrangement):
            self.wanted[source][layout] += 1
        results = layer.layouts(arrangement)[len(layer.operands) :]
        self.held.update(zip(layer.node.outputs, results, strict=True))

    def _moves_of(self, x: Tensor) -> float:
        if x.data is not None:
            return 0
        return sum(move_cost(self.layout_of(x), each, self.target) for each in self.wanted[x])

    def _work_of(self, layer: Layer) -> float:
        layouts = layer.layouts(self.chosen[layer])
        return sum(weight(shape_of(layout), self.target) for layout in layouts)

    def _cost(self, layer: Layer, arrangement: Arrangement, results: Iterable[Tensor]) -> float:
        """Chooses it. With the moves of its operands, and of these results."""
        self._choose(layer, arrangement)
        sources = dict.fromkeys(source for source, _ in self._wishes(layer, arrangement))
        return FOLLOWERS * self._work_of(layer) + sum(map(self._moves_of, (*sources, *results)))

    def _choose_among(
        self,
        layer: Layer,
        favourites: Iterable[Arrangement],
        others: Iterable[Arrangement],
        results: Sequence[Tensor],
    ) -> None:
        handicaps = dict.fromkeys(others, HANDICAP) | dict.fromkeys(favourites, 1.0)

        def cost(arrangement: Arrangement) -> float:
            return handicaps[arrangement] * self._cost(layer, arrangement, results)

        first, *rivals = handicaps
        self._choose(layer, min(handicaps, key=cost) if rivals else first)

    def _follow(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            operands = sorted(enumerate(layer.operands), key=lambda pair: -self._age(pair[1]))
            offers = [layer.choices(port, self.layout_of(x)) for port, x in operands]
            youngest = next(filter(None, offers), None) or list(layer.plain_choices())
            self._choose_among(layer, youngest, chain(*offers), results=())

    def _anticipate(self, layer: Layer) -> None:
        results = list(layer.node.outputs)
        wishes = [
            (port, each)
            for port, y in enumerate(results, len(layer.operands))
            for layout in self.wanted[y]
            if layout != self.held[y]
            for each in (layout, waypoint(self.held[y], layout))
        ]
        choices = [each for wish in wishes for each in layer.choices(*wish)]
        self._choose_among(layer, choices, [self.chosen[layer]], results)
