"""Every limit, as one record from which the check, the message and the docs' table come."""

from dataclasses import dataclass

from rknn_legalize.targets.chips import FAMILIES

MANUAL = "RKNN2 Supported Operators and Constraints Reference V2.5.0"
OPTION = "set by the user"
MEASURED = "measured with rknn-toolkit2"


@dataclass(frozen=True)
class Limit:
    """`bound` is the manual's largest value. A measured one is in each toolkit's profile."""

    id: str
    sentence: str
    source: str
    advice: str
    bound: int | dict[str, int] | None = None
    default: bool = True  # whether it is enforced without --enforce


_SMALLER = "use a smaller value, with constant weights, or legalize before quantizing"
_SHRINK = "export the model for a smaller input"
_SEARCH = "--confirm, which searches for a form that builds, or --host-head or --host-tail"

_RECORDS = (
    Limit("model.opset", "Opset", MEASURED, _SEARCH),
    Limit("model.static", "Every input and tensor has a fixed shape", MEASURED,
          "fix the sizes with --input-shape or --fix-input, or use --host-tail"),
    Limit("model.sizes", "With several sizes, each node is the same at all of them", OPTION,
          "build a file for each size, or cut this node off with --outputs or --inputs"),
    Limit("model.empty", "No layer's result is empty", MANUAL,
          "check the input's size, and the scales or slices that lead to it"),
    Limit("model.control_flow", "No If, Loop or Scan is left", MEASURED,
          "decide the condition with --fix-input, or export one branch or one step"),
    Limit("model.spelling", "Nothing is stored in a way that the toolkit fails to read", MEASURED,
          _SEARCH),
    Limit("model.input_type", "An input is not 8 or 16 bit integers, nor cast from int32", MEASURED,
          "export with a float input (the runtime takes uint8 images anyway), or use --host-head"),
    Limit("model.scalar_input", "Every input has an axis, unless 2.5.0 builds without calibrating",
          MEASURED, "give it one with --input-shape NAME=1, or a value with --fix-input"),
    Limit("model.input_width", "Width of a 4-D input of 1, 3 or 4 channels, whatever reads it",
          MEASURED, "export for a narrower input, or with height and width swapped"),
    Limit("model.input_height", "Height of a 4-D input of 1, 3 or 4 channels", MEASURED, _SHRINK),
    Limit("model.input_batch", "Batch of a 4-D input of 1, 3 or 4 channels", MEASURED,
          "export with the batch on another axis"),
    Limit("model.output_length", "Length of a 1-D output that was computed upright", MEASURED,
          _SHRINK),
    Limit("model.output_rank", "Axes of an output", MEASURED,
          "export with a flatter output, or reshape it on the host with --host-tail"),
    Limit("model.unused_input", "Every input is read, if the toolkit is to calibrate", MEASURED,
          "remove it with --fix-input NAME=0; the toolkit drops it, and then rejects the dataset"),
    Limit("model.repeated_output", "No two outputs are the same tensor", MEASURED,
          "keep one of them with --outputs"),
    Limit("model.quantized", "A quantized file is in the QDQ form; on RV110x throughout, and on "
          "rk2118 not at all", MEASURED,
          "use the float model, which the toolkit quantizes itself, or --approximate --data"),
    Limit("model.memory", "Weights, register commands and working memory are within --memory",
          OPTION, "export for a smaller input, or use a smaller network"),
    Limit("conv.kernel", "Conv kernel, per axis", MANUAL, _SMALLER, 31),
    Limit("conv.stride", "Conv stride", MANUAL, _SMALLER, 7),
    Limit("conv.dilation", "Conv dilation", MANUAL, _SMALLER, 31),
    Limit("conv.pad", "Conv pad, per side", MANUAL, _SMALLER, 15),
    Limit("conv.padded_rows", "A Conv sees more than padding; on rk3576 and rk3588, in each row",
          MEASURED, _SMALLER),
    Limit("conv.footprint", "Dilated Conv: area of the dilated kernel + 20 x taps", MEASURED,
          _SMALLER),
    Limit("conv.buffer", "Dilated Conv over 16 channels: area of the dilated kernel x channels",
          MEASURED, _SMALLER),
    Limit("conv.first_layer", "Width of a 1, 3 or 4 channel input, also by the manual's formula",
          MANUAL, _SHRINK, dict.fromkeys(FAMILIES, 4096) | {"rk3588": 8192}),
    Limit("depthwise.kernel", "Depthwise Conv kernel", MANUAL, _SMALLER, 8),
    Limit("depthwise.stride", "Depthwise Conv stride", MANUAL, _SMALLER, 7),
    Limit("depthwise.dilation", "Depthwise Conv dilation", MANUAL, _SMALLER, 32),
    Limit("depthwise.pad", "Depthwise Conv pad", MANUAL, _SMALLER, 15),
    Limit("depthwise.footprint", "Dilated depthwise Conv: area of the dilated kernel + 20 x taps",
          MEASURED, _SMALLER),
    Limit("deconv.kernel", "ConvTranspose kernel", MANUAL, _SMALLER, 31),
    Limit("deconv.stride", "ConvTranspose stride (a power of two on rk3566 and rk3588)", MANUAL,
          _SMALLER, 8),
    Limit("deconv.dilation", "ConvTranspose dilation, unless the kernel is 1", MANUAL, _SMALLER, 1),
    Limit("deconv.pad", "ConvTranspose pad, which is also below the kernel (T1, T2)", MANUAL,
          _SMALLER, 15),
    Limit("deconv.lead", "ConvTranspose: dilated kernel - 1 - leading pad", MEASURED, _SMALLER),
    Limit("deconv.group", "ConvTranspose is dense or depthwise", MANUAL, _SMALLER),
    Limit("deconv.output_size", "ConvTranspose output is at most stride x (input - 1) - pad + 1 "
          "(T3, T4)", MANUAL, "leave this limit off", default=False),
    Limit("window.padding", "Pools and ConvTranspose have explicit pads, and output_padding is "
          "below the stride", MEASURED, _SEARCH),
    Limit("pool.kernel", "Pool kernel", MANUAL, _SMALLER, 7),
    Limit("pool.stride", "Pool stride", MANUAL, _SMALLER, 8),
    Limit("pool.pad", "Pool pad", MANUAL, _SMALLER, 7),
    Limit("pool.dilation", "Pool dilation", MEASURED, _SMALLER),
    Limit("pool.width", "Width of a pool", MEASURED, _SHRINK),
    Limit("pool.buffer", "A maximum over most of a map's height: channels x width x kernel height",
          MEASURED, _SHRINK),
    Limit("pool.overhang", "A pool whose first window reaches past the map has even pads", MEASURED,
          _SEARCH),
    Limit("pool.small_map", "A MaxPool that is larger than its map covers it in every window",
          MEASURED, _SMALLER),
    Limit("pool.ceil_mode", "A pool has no ceil_mode", MANUAL, _SEARCH),
    Limit("pool.counted_padding", "AveragePool counts its padding", MANUAL, _SEARCH),
    Limit("tensor.width", "Width of a convolution or an element-wise layer", MEASURED, _SHRINK),
    Limit("tensor.copy_width", "Width of a Slice, Split or Concat, or of any 1-D layer", MEASURED,
          _SHRINK),
    Limit("matmul.columns", "Last axis of a MatMul's result, or filters of a Conv", MEASURED,
          "use --host-tail"),
    Limit("matmul.depth", "Summed axis of a MatMul of two tensors", MANUAL, _SHRINK, 8192),
    Limit("matmul.head_depth", "The same with several heads, outside attention, for each 16 rows or"
          " columns of the result", MEASURED, _SHRINK, {"rv1106": 1024}),
    Limit("tensor.pool_width", "Width of a Pad, a Gather or a pool", MEASURED, _SHRINK),
    Limit("tensor.height", "Height of a Pad or a pool", MEASURED, _SHRINK),
    Limit("tensor.channels", "Channels of an element-wise or depthwise layer, or a pool",
          MEASURED, _SHRINK),
    Limit("layer.form", "A layer works on maps of four axes, in the form that is known to build "
          "beside any other; --check only warns of another", MEASURED, "--confirm builds it"),
    Limit("tensor.rank", "A layer has a number of axes at which it builds, mostly two to "
          "four", MEASURED, _SHRINK),
    Limit("tensor.batch", "Batch of an element-wise layer", MEASURED, _SHRINK),
    Limit("reshape.positions", "Positions of a Reshape between layers; past this it needs a CPU",
          MEASURED, _SHRINK),
    Limit("transpose.size", "A Transpose is within the sizes that were seen to build", MEASURED,
          _SHRINK),
    Limit("softmax.positions", "Positions at which a Softmax is taken", MEASURED, _SHRINK),
    Limit("softmax.batch", "Batch of a Softmax; the build's time grows by its square", MEASURED,
          _SHRINK, {"rv1103b": 256}),
    Limit("softmax.single", "A Softmax is over more than one value", MEASURED,
          "remove it: its result is always 1"),
    Limit("softmax.classes", "Length of a Softmax", MEASURED, "use --host-tail"),
    Limit("softmax.vector", "Length of a Softmax of one vector", MEASURED, "use --host-tail"),
    Limit("softmax.plane", "Height x width of a map with a Softmax along either", MEASURED,
          _SHRINK),
    Limit("softmax.width", "Width of a Softmax over channels", MEASURED, _SHRINK),
    Limit("quantizer.constant", "Constants are finite", MEASURED,
          "export with a large finite value in place of infinity"),
    Limit("optimizer.pattern", "No pattern is left on which the toolkit's optimizer fails",
          MEASURED, _SEARCH),
    Limit("optimizer.numbers", "No pattern is left that builds, but computes other numbers in the "
          "toolkit's simulator", MEASURED, "legalize before quantizing, with constant weights"),
    Limit("optimizer.gather", "No Gather is left or implied that the toolkit fails on",
          MEASURED, _SEARCH),
    Limit("optimizer.float_input", "A partly quantized file reads each float input with a Conv",
          MEASURED, _SEARCH),
    Limit("optimizer.repeat", "No Concat beside a Reshape reads one tensor twice", MEASURED,
          _SEARCH),
    Limit("optimizer.merge", "No long list is joined from transposed maps", MEASURED, _SEARCH),
    Limit("optimizer.part", "No cut or join is read in a way that the toolkit fails on",
          MEASURED, _SEARCH),
    Limit("optimizer.reshape", "No per-channel scale stands between a Reshape and its undoing",
          MEASURED, _SEARCH),
    Limit("optimizer.where", "A Where chooses between whole tensors", MEASURED, _SEARCH),
    Limit("optimizer.pad", "No Pad is left that the compiler puts on a CPU without one", MEASURED,
          _SEARCH),
    Limit("optimizer.batch", "No layer has or moves a batch in a way that the compiler fails on",
          MEASURED, "export with a batch of 1"),
    Limit("optimizer.column", "No sum, product or Softmax runs down a map of width 1",
          MEASURED, _SEARCH),
    Limit("optimizer.volume", "A 3-D Conv is dense or depthwise with small pads, and a 3-D pool "
          "has none", MEASURED, _SMALLER),
    Limit("optimizer.input", "An input's first layer is one that the compiler can put there",
          MEASURED, _SEARCH),
    Limit("op.unsupported", "The NPU or the runtime's CPU has the operator", MEASURED,
          "run it on the host with --host-head or --host-tail, or cut it off with --outputs"),
    Limit("op.foreign", "No operator of onnxruntime's own domains is left", MEASURED,
          "use the model from before onnxruntime optimized or quantized it"),
    Limit("op.cpu", "A layer on the CPU is moved to the NPU where that pays; it fits either way",
          MEASURED, "nothing is needed; it is slower than an NPU layer"),
    Limit("op.unknown", "An operator that was never measured passes through, and is not checked",
          MEASURED, "build it with --confirm, register it with the toolkit, or use --host-tail"),
)  # fmt: skip

LIMITS = {limit.id: limit for limit in _RECORDS}
