"""Neighbours that the toolkit's optimizer fails to merge, or merges into something worse."""

import math
from itertools import pairwise

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import ELEMENTWISE, RESHAPES, merged, permutation_of, slices_of
from rknn_legalize.targets import chips
from rknn_legalize.targets.concats import MOST_RAGGED_CHANNELS, ragged_channels
from rknn_legalize.targets.traps.register import avoid

MOST_STEPS_APART = 12  # a linear layer, a scale, a mask and a Softmax, with the moves between them
LONGEST_TURNED_LIST = 8192  # rows; the register that overflows has 13 bits


@avoid("softmax-after-where", "Softmax", "the toolkit fuses it with the Where, on the CPU")
def _follows_a_where(softmax: Node) -> object:
    return softmax.x.behind("Transpose", *RESHAPES).made_by("Where") and softmax.x.dtype == FLOAT


@avoid(
    "infinite-constant", "Max Min Mul", "it has a constant that is not finite", "quantizer.constant"
)
def _has_an_infinity(node: Node) -> object:
    return any(t.data is not None and not np.isfinite(t.data).all() for t in node.inputs)


@avoid(
    "slices-rejoined", "Concat", "the toolkit turns it into a Gather on the CPU", "optimizer.gather"
)
def _reorders_one_tensor(concat: Node) -> object:
    cuts = [tensor.made_by("Slice", "Split") for tensor in concat.inputs]
    if not cuts[0] or not all(cut and cut.x is cuts[0].x for cut in cuts):
        return False
    axis, y, whole = concat.attrs["axis"] % concat.y.rank, concat.y, cuts[0].x
    if axis == 1 or y.dtype != FLOAT:
        return False
    other_axes_whole = y.size * whole.shape[axis] == whole.size * y.shape[axis]
    return y.size <= whole.size and other_axes_whole


def _can_be_joined_only_across(one: Tensor, other: Tensor, outer: int) -> bool:
    """Whether two maps can be joined, but along no axis that has so many places before it."""
    if one.rank != 4 or other.rank != 4:
        return False
    unlike = [axis for axis in range(4) if one.shape[axis] != other.shape[axis]]
    axes = unlike or range(4)
    return len(unlike) < 2 and all(math.prod(one.shape[:axis]) != outer for axis in axes)


@avoid(
    "reshapes-joined", "Concat", "the toolkit turns it into a Gather on the CPU", "optimizer.gather"
)
def _joins_reshaped_maps(concat: Node) -> object:
    """The toolkit joins them before their Reshapes, and then puts the values in order."""
    y, axis = concat.y, concat.attrs["axis"] % concat.y.rank
    maps = [part.behind(*RESHAPES) for part in concat.inputs if part.made_by(*RESHAPES)]
    if not maps or y.dtype != FLOAT:
        return False
    if axis == 1 and y.rank == 4:  # where its Gather is a Conv, unless it moves into the batch
        is_reshaped = any(reader.kind in RESHAPES for reader in y.readers)
        return y.shape[0] > 1 and is_reshaped and ragged_channels(concat)
    outer = math.prod(y.shape[:axis])
    return any(_can_be_joined_only_across(*pair, outer) for pair in pairwise(maps))


def gathered_axis(reshape: Node) -> int | None:
    """The one axis of its result within which the Transpose before it moves values, if any."""
    turn = reshape.x.made_by("Transpose")
    if not turn or not (turn.x.made_by(*RESHAPES) or permutation_of(turn)[0]):
        return None
    sizes, order = merged(turn.x.shape, permutation_of(turn))
    if len(order) < 2:
        return None
    ahead = sizes[0] if order[0] == 0 else 1
    behind = sizes[-1] if order[-1] == len(order) - 1 else 1
    shape = reshape.y.shape
    for axis in range(len(shape)):
        if not ahead % math.prod(shape[:axis]) and not behind % math.prod(shape[axis + 1 :]):
            return axis
    return None


@avoid("moves-within-an-axis", " ".join(RESHAPES), "the toolkit makes a Gather of these moves")
def _ends_a_reordering(reshape: Node) -> object:
    """Along the channels that is a dense Conv, and along any other axis it runs on the CPU."""
    axis, y = gathered_axis(reshape), reshape.y
    is_small_conv = axis == 1 and y.rank == 4 and y.shape[1] <= MOST_RAGGED_CHANNELS
    return axis is not None and not is_small_conv and y.dtype == FLOAT


@avoid("moves-within-an-axis", "Expand", "the toolkit makes a Gather of these moves")
def _repeats_between_reshapes(expand: Node) -> object:
    is_reshaped = any(reader.kind in RESHAPES for reader in expand.y.readers)
    is_map = expand.x.rank == 4 and expand.y.dtype == FLOAT
    return is_map and is_reshaped and expand.x.made_by(*RESHAPES)


def _channel_axis(x: Tensor) -> int:
    """The axis that the toolkit will make the channels, once it has moved its Transposes."""
    if (transpose := x.made_by("Transpose")) and x.rank > 1:
        return permutation_of(transpose).index(1)
    return min(1, x.rank - 1)


@avoid(
    "relu-after-irregular-broadcast", "Relu", "fused with the layer before it, it runs on the CPU"
)
def _follows_an_irregular_broadcast(relu: Node) -> object:
    x, step = relu.x, relu.x.only_from("Add", "Sub", "Mul", "Div")
    if not step:
        return False
    full = [tensor for tensor in step.inputs if tensor.data is None and tensor.shape == x.shape]
    axis = _channel_axis(full[0]) if full else 1
    others = [tensor for tensor in step.inputs if tensor not in full and tensor.size > 1]
    return any(other.shape_at_rank(x.rank)[axis] != other.size for other in others)


def _mixes_channels(node: Node) -> bool:
    """The toolkit makes a Conv of a Gather of several channels."""
    if node.op == "Gather":
        is_fixed = node.data(1) is not None and node.inputs[1].size > 1
        return is_fixed and node.x.rank == 4 and node.attrs["axis"] == 1 and node.y.dtype == FLOAT
    plain_depthwise = node.attrs["group"] == node.x.shape[1] == node.y.shape[1]
    return not plain_depthwise


@avoid(
    "conv-of-reshaped-vector", "Conv Gather", "the toolkit hangs on a Conv of one reshaped position"
)
def _reads_a_reshaped_vector(node: Node) -> object:
    x = node.x
    if not _mixes_channels(node) or x.shape[1] == 1 or math.prod(x.shape[2:]) > 1:
        return False
    if not (reshape := x.made_by(*RESHAPES)):
        return x.rank == 3 and not x.producer
    earlier = reshape.x.rank < 3 and reshape.x.behind(*ELEMENTWISE).made_by(*RESHAPES)
    before = (earlier or reshape).x.shape
    return len(before) > 2 and before[-1] == 1 and before != (*x.shape[:2], 1, 1)


@avoid(
    "repeated-part", "Concat", "the toolkit fails on a part that it reads twice", "optimizer.repeat"
)
def _repeats_a_part(concat: Node) -> object:
    parts = [part for part in concat.inputs if part.data is None]
    reshaped = any(part.made_by(*RESHAPES) for part in parts)
    flattened = any(reader.kind in RESHAPES for reader in concat.y.readers)
    return (concat.y.rank != 4 or reshaped or flattened) and len(set(parts)) < len(parts)


@avoid(
    "irregular-where",
    "Where",
    "the compiler crashes on it, unless it chooses between whole maps",
    "optimizer.where",
)
def _chooses_irregularly(where: Node) -> object:
    flags, variables = where.x, [each for each in where.inputs[1:] if each.data is None]
    spread = any(each.shape != where.y.shape for each in variables)
    fixed = flags.data is not None and (where.y.rank != 4 or flags.rank < 2)
    return where.y.dtype == FLOAT and (spread or fixed)


def _gathers_along(concat: Node) -> list[Node]:
    """Those of its parts that are picked on its own axis."""
    if concat.y.rank < 3 or concat.y.dtype != FLOAT:
        return []
    axis = concat.attrs["axis"] % concat.y.rank
    picks = filter(None, (part.made_by("Gather") for part in concat.inputs))
    return [pick for pick in picks if pick.attrs["axis"] % pick.x.rank == axis]


@avoid("gathers-joined", "Concat", "the toolkit fails to make one Gather of its parts")
def _joins_gathers(concat: Node) -> object:
    is_on_channels = concat.attrs["axis"] % concat.y.rank == 1
    return _gathers_along(concat)[1:] and concat.inputs[2:] and not is_on_channels


@avoid("two-gathers-joined", "Concat", "the toolkit fails to make one Gather of two of its parts")
def _joins_two_gathers(concat: Node) -> object:
    picks = _gathers_along(concat)
    return len(picks) == 2 and all(pick.inputs[1].rank == 1 for pick in picks)


@avoid("one-query-few-keys", "Add", "the toolkit raises as it makes one layer of the attention")
def _masks_few_keys(add: Node) -> object:
    """No more keys than each has features, as in a decoder with a short cache."""
    is_mask = all(x.data is None for x in add.inputs) and add.y.ahead(*RESHAPES).readers
    if not is_mask or add.y.ahead(*RESHAPES).readers[0].kind != "Softmax":
        return False
    products = filter(None, (x.behind(*RESHAPES).made_by("MatMul") for x in add.inputs))
    return any(
        each.inputs[1].data is None
        and each.y.shape[-2:-1] == (1,)
        and each.y.shape[-1] <= each.x.shape[-1]
        for each in products
    )


@avoid("classes-cut-from-softmax", "Softmax", "it ends in float16, which the cut after it lacks")
def _is_cut_for_an_output(softmax: Node) -> object:
    y = softmax.y.ahead(*RESHAPES)
    cuts = [reader for reader in y.readers if reader.kind in ("Slice", "Gather", "Expand")]
    ends = [
        cut for cut in cuts if any(each.kind in ("Output", *RESHAPES) for each in cut.y.readers)
    ]
    return y.dtype == FLOAT and ends


def _channels_kept(cut: Node) -> range | None:
    """If it is a Slice of adjacent channels, and of nothing else."""
    kept = slices_of(cut) if cut.kind == "Slice" and cut.static else None
    if not kept or len(kept) < 3 or kept[1].step != 1:
        return None
    return kept[1] if cut.y.shape == (cut.x.shape[0], len(kept[1]), *cut.x.shape[2:]) else None


@avoid(
    "inner-channels-cut",
    "Slice",
    "the toolkit joins it with its like into a Split on the CPU",
    "optimizer.gather",
)
def _cuts_inner_channels(cut: Node) -> object:
    """Such a Split stays on the NPU if it starts at the first channel, or cuts between blocks."""
    x, own = cut.x, _channels_kept(cut)
    is_picture = x.rank == 4 and x.shape[1] in chips.PICTURE_CHANNELS and not x.producer
    if not own or x.dtype != FLOAT or is_picture:
        return False
    others = filter(None, map(_channels_kept, x.readers))
    joined = [own, *(each for each in others if each.stop <= own.start or own.stop <= each.start)]
    edges = {edge for each in joined for edge in (each.start, each.stop)} - {x.shape[1]}
    is_ragged = any(edge % chips.CHANNEL_BLOCK for edge in edges)
    return len(joined) > 1 and 0 not in edges and is_ragged


@avoid("length-in-quantized-file", "ReduceL2", "a quantized file cannot have it", quantized=True)
def _has_a_length(reduction: Node) -> object:
    return reduction.y.dtype == FLOAT


@avoid(
    "scale-between-reshapes",
    " ".join(RESHAPES),
    "the toolkit fails to move the Conv before it out of its two Reshapes",
    "optimizer.reshape",
)
def _undoes_a_reshape_around_a_scale(reshape: Node) -> object:
    conv, shape = reshape.x.made_by("Conv"), reshape.y.shape
    if not conv or not (first := conv.x.made_by(*RESHAPES)) or first.x.shape != shape:
        return False
    inner, scales = conv.x.shape, conv.inputs[1].size == conv.attrs["group"]
    return scales and len(shape) == 4 and shape[::3] == inner[::3] and shape[1] > inner[1]


@avoid("scaled-copy-added", "Add", "the toolkit fails on x + c x, unless x is a layer's map")
def _adds_a_multiple_of_itself(add: Node) -> object:
    for x, other in (add.inputs, add.inputs[::-1]):
        if (mul := other.made_by("Mul")) and x in mul.inputs and x.dtype == FLOAT:
            by_constant = any(each.data is not None for each in mul.inputs)
            return by_constant and (x.rank != 4 or x.behind("Mul").made_by(*RESHAPES))
    return False


def _reaches(source: Tensor, y: Tensor, steps: int = MOST_STEPS_APART) -> bool:
    level = {y}
    for _ in range(steps):
        if source in level:
            return True
        level = {x for each in level if each.producer for x in each.producer.inputs}
    return False


def shared_factor(matmul: Node) -> int | None:
    """The position of a factor whose values the other factor is made from."""
    if any(factor.data is not None for factor in matmul.inputs):
        return None
    sources = [factor.behind("Transpose", *RESHAPES) for factor in matmul.inputs]
    layers = (source.made_by("Conv") for source in sources)
    if any(layer and layer.attrs["group"] == layer.y.shape[1] for layer in layers):
        return None  # a depthwise layer keeps them apart
    for own, other in ((1, 0), (0, 1)):
        if _reaches(sources[own], sources[other]):
            return own
    return None


@avoid("tensor-on-both-sides", "MatMul", "the compiler crashes if one tensor reaches both factors")
def _has_a_shared_factor(matmul: Node) -> object:
    return shared_factor(matmul) is not None


@avoid("part-read-thrice", "Slice", "the toolkit loses the width of its result", "optimizer.part")
def _is_a_busy_part(cut: Node) -> object:
    """As in rotary positions on a part of each head."""
    x, y = cut.x, cut.y
    cuts_columns = x.rank == 4 and x.dtype == FLOAT and x.shape[3] != y.shape[3]
    parts = [reader.y for reader in x.readers if reader.kind == "Slice"]
    covers_all = len(parts) > 1 and sum(part.size for part in parts) == x.size
    return cuts_columns and covers_all and len(y.readers) > 2


@avoid(
    "transposes-joined",
    "Concat",
    "the toolkit merges the Transposes of its parts into one that overflows",
    "optimizer.merge",
)
def _joins_transposed_maps(concat: Node) -> object:
    y = concat.y
    turned = all(part.behind(*RESHAPES).made_by("Transpose") for part in concat.inputs)
    return turned and y.dtype == FLOAT and y.shape[concat.attrs["axis"]] > LONGEST_TURNED_LIST


def modulated_norm(node: Node) -> Tensor | None:
    """The operand that is a norm, if the other one could be the gain or bias that it lacks."""
    for x, other in (node.inputs, node.inputs[::-1]):
        source = x.behind("Transpose", *RESHAPES)
        if node.op == "Mul":
            has_room = bool(source.made_by("L2Norm"))
        else:
            norm = source.made_by("LayerNormalization")
            has_room = bool(norm and not norm.input(2))
        if has_room and other.data is None and other.size == max(other.shape, default=1) < x.size:
            return x
    return None


@avoid("modulated-norm", "Mul Add", "the compiler crashes on a norm with a computed gain or bias")
def _modulates_a_norm(node: Node) -> object:
    return modulated_norm(node)


@avoid("normalized-single-channel", "Add", "the compiler crashes on a x + c in such a batch")
def _normalizes_a_batch_of_one_channel(add: Node) -> object:
    """The toolkit makes a BatchNormalization of the two."""
    mul = next(filter(None, (x.made_by("Mul") for x in add.inputs)), None)
    by_constants = mul and all(any(x.data is not None for x in n.inputs) for n in (mul, add))
    return by_constants and add.y.rank > 1 and add.y.shape[0] > 1 == add.y.shape[1]
