"""Pads, which the toolkit moves and merges."""

from rknn_legalize.ir.graph import FLOAT, Node
from rknn_legalize.ir.operators import RESHAPES, pads_of, permutation_of
from rknn_legalize.ir.window import WINDOW_OPS, window_of
from rknn_legalize.targets import chips
from rknn_legalize.targets.traps.register import avoid

MAX_MERGED_PAD = 15  # the manual's bound on a Conv's pads; the toolkit merges no larger Pad


@avoid("pool-after-large-pad", "MaxPool", "the toolkit merges a Pad that is larger than its kernel")
def _follows_a_large_pad(pool: Node) -> object:
    if not (pad := pool.x.made_by("Pad")) or not (pads := pads_of(pad)):
        return False
    pairs = zip(pads[2:], window_of(pool).axes, strict=True)
    return any(max(before + a.before, after + a.after) >= a.kernel for (before, after), a in pairs)


@avoid("unaligned-pad", "Pad", "with these channels it runs on the CPU", "optimizer.pad")
def _pads_odd_channels(pad: Node) -> object:
    moved = [transpose.x] if (transpose := pad.x.made_by("Transpose")) else []  # it pads first
    odd = pad.y.rank > 2 and any(t.shape[1] % chips.CHANNEL_BLOCK for t in (pad.y, *moved))
    return odd and pad.y.dtype == FLOAT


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
    is_window = any(reader.kind in WINDOW_OPS for reader in pad.y.readers)
    merged = is_window and pad.attrs["mode"] == "constant"
    if (turn := pad.x.made_by("Transpose")) and not merged:
        channels |= set(map(permutation_of(turn).index, (0, 1))) - {0, 1}
    if (turn := pad.x.behind(*RESHAPES).made_by("Transpose")) and not merged:
        were_channels = permutation_of(turn)[-1] == 1 and turn.y.shape[-1] == pad.x.shape[-1]
        channels |= {pad.x.rank - 1} if were_channels else set()
    return pad.y.dtype == FLOAT and padded & channels


def has_padded_rows(conv: Node) -> bool:
    """Whether a row of the output sees only padding, counting a Pad that the toolkit merges."""
    rows, (before, after) = window_of(conv).axes[0], (0, 0)
    pad = conv.x.made_by("Pad")
    if pad and pad.attrs["mode"] == "constant" and (pads := pads_of(pad)):
        before, after = pads[2]
    return rows.span <= max(rows.before + before, rows.after + after) <= MAX_MERGED_PAD
