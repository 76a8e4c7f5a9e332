"""Pads, which the toolkit moves and merges."""

from rknn_legalize.ir.graph import FLOAT, Node
from rknn_legalize.ir.operators import RESHAPES, pad_value, pads_of, permutation_of
from rknn_legalize.ir.window import WINDOW_OPS, window_of
from rknn_legalize.targets import chips
from rknn_legalize.targets.traps.register import avoid

MAX_MERGED_PAD = 15  # the manual's bound on a Conv's pads; the toolkit merges no larger Pad


@avoid(
    "pad-after-transpose",
    "Pad",
    "the toolkit moves it before the Transpose, where it pads channels on the CPU",
)
def _copies_after_a_transpose(pad: Node) -> object:
    transpose = pad.x.made_by("Transpose")
    moves_channels = transpose and permutation_of(transpose)[:2] != [0, 1]
    return moves_channels and pad.attrs["mode"] != "constant" and pad.x.dtype == FLOAT


@avoid("pool-after-large-pad", "MaxPool", "the toolkit merges a Pad that is larger than its kernel")
def _follows_a_large_pad(pool: Node) -> object:
    if not (pad := pool.x.made_by("Pad")) or not (pads := pads_of(pad)):
        return False
    pairs = zip(pads[2:], window_of(pool).axes, strict=True)
    return any(max(before + a.before, after + a.after) >= a.kernel for (before, after), a in pairs)


@avoid("pool-of-padded-signal", "MaxPool", "the toolkit fails to merge the Pad before it")
def _pools_a_padded_signal(pool: Node) -> object:
    pad = pool.x.made_by("Pad")
    return pad and pool.x.rank == 3 and pad_value(pad) == 0


@avoid("unaligned-pad", "Pad", "with these channels it runs on the CPU", "optimizer.pad")
def _pads_odd_channels(pad: Node) -> object:
    moved = [transpose.x] if (transpose := pad.x.made_by("Transpose")) else []  # it pads first
    odd = pad.y.rank > 2 and any(t.shape[1] % chips.CHANNEL_BLOCK for t in (pad.y, *moved))
    return odd and pad.y.dtype == FLOAT


@avoid(
    "unaligned-channel-pad",
    "Pad",
    "on the batch or the channels it may run on the CPU",
    "optimizer.pad",
)
def _pads_channels(pad: Node) -> object:
    pads = pads_of(pad) or [(0, 0)]
    aligned = pad.y.rank == 4 and not any(pads[0]) and not pad.x.shape[1] % chips.CHANNEL_BLOCK
    return any(map(any, pads[:2])) and not aligned and pad.y.dtype == FLOAT


@avoid(
    "pad-moved-to-channels",
    "Pad",
    "the toolkit turns the padded axis into channels, which it pads on the CPU",
    "optimizer.pad",
)
def _pads_what_becomes_channels(pad: Node) -> object:
    padded = {axis for axis, pair in enumerate(pads_of(pad) or ()) if any(pair)}
    turns = (permutation_of(reader) for reader in pad.y.readers if reader.kind == "Transpose")
    channels = {axis for perm in turns for axis in perm[:2]} - {0, 1}
    product = pad.x.behind(*RESHAPES)
    if product.made_by("MatMul") and product.shape[-1:] == pad.x.shape[-1:]:
        channels.add(pad.y.rank - 1)
    merged = any(reader.kind in WINDOW_OPS for reader in pad.y.readers)
    if (turn := pad.x.made_by("Transpose")) and not merged:
        channels |= set(map(permutation_of(turn).index, (0, 1))) - {0, 1}
    return pad.y.dtype == FLOAT and padded & channels


def has_padded_rows(conv: Node) -> bool:
    """Whether a row of the output sees only padding, counting a Pad that the toolkit merges."""
    rows, (before, after) = window_of(conv).axes[0], (0, 0)
    pad = conv.x.made_by("Pad")
    if pad and pad.attrs["mode"] == "constant" and (pads := pads_of(pad)):
        before, after = pads[2]
    return rows.span <= max(rows.before + before, rows.after + after) <= MAX_MERGED_PAD


@avoid(
    "outer-pad-reshaped",
    "Pad",
    "the toolkit merges it into the Conv after the Reshape, although it adds channels",
    "optimizer.pad",
)
def _pads_channels_of_a_later_conv(pad: Node) -> object:
    reshapes = (reader for reader in pad.y.readers if reader.kind in RESHAPES)
    convolved = any(after.kind == "Conv" for each in reshapes for after in each.y.readers)
    return convolved and any(map(any, (pads_of(pad) or [])[:2]))
