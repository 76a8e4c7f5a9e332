"""Runs generated C with no board: the runtime's calls are answered from the toolkit's simulator."""

import functools
import math
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rknn_legalize.deploy.program import inputs_of, outputs_of
from rknn_legalize.emulator.transcript import NativePort
from rknn_legalize.targets import boards
from sketches.judges.storage import packed, places, unpacked

HERE = Path(__file__).parent
TYPES = ["int8", "uint8", "int16", "float16", "float32"]
LAYOUTS = ["UNDEFINED", "NCHW", "NHWC", "NC1HWC2"]
QUANTIZATIONS = ["AFFINE", "DFP"]
STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror".split()
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def compiled(sources, program, headers=HERE):
    command = ["gcc", *STRICT, *SANITIZERS, f"-I{headers}", *sources, HERE / "runtime.c"]
    subprocess.run([*command, "-lm", "-o", program], check=True)
    return program


def numbers(*values):
    return np.array(values, "<i4").tobytes()


def block(array):
    return numbers(array.nbytes) + array.tobytes()


class Chip:
    """One loaded file. Its methods are the requests of runtime.c."""

    def __init__(self, result, toolkit):
        self.program, self.toolkit = result.program, toolkit
        self.is_zero_copy, self.result = result.program.is_zero_copy, result
        ports = result.report.ports
        self.ports = [[each for each in ports if each.role == role] for role in ("input", "output")]
        self.size, self.bound, self.feeds, self.answers = self.program.sizes[0], [], {}, {}

    def _shape(self, port):
        """As the toolkit has it, which gives pixels their channels first."""
        shape = (inputs_of(self.size.main) | outputs_of(self.size.main))[port.name].shape
        axis = self.program.pixels[port.name].axis if port.pixels else 1
        return np.moveaxis(np.empty(shape), axis, 1).shape if axis > 1 else shape

    @functools.cached_property
    def _peaks(self):
        """Of each port on the calibration samples, since the report has no scale for int16."""
        recipe = self.program.recipe
        self.toolkit.start_simulator(recipe)
        rows = [sample | self.toolkit.simulate(sample) for sample in recipe.samples]
        return {name: max(np.abs(row[name]).max() for row in rows) for name in rows[0]}

    def native(self, port):
        """As the real library describes it. test_runtime.py holds the two together."""
        shape, dtype = self._shape(port), "int8" if port.pixels else port.dtype
        layout = port.layout if len(shape) == 4 else "UNDEFINED"
        scale, zero = port.scale, port.zero_point
        if dtype == "int16":
            scale, zero = 2.0 ** (math.ceil(math.log2(self._peaks[port.name])) - 15), 0
        if len(shape) != 4:
            sizes, stride, room = shape, 0, math.prod(shape)
        else:
            batch, channels, height, stride = shape
            plane = boards.stored_plane(height, stride)
            is_small = boards.is_zero_copy(self.program.recipe.target.family)
            is_padded = is_small and port.role == "output" and plane != height * stride
            reported = (1, plane) if is_padded else (height, stride)
            if layout == "NHWC":
                sizes = batch, height, stride, channels
                stride += -stride % (port.row_alignment or 16)
                room = batch * height * stride * channels
            elif layout == "NCHW":
                room = math.prod(sizes := (batch, channels, *reported))
            else:
                _, blocks, _, _, block = port.native_shape
                room = math.prod(sizes := (batch, blocks, *reported, block))
                room = room if is_small else batch * blocks * plane * block
        room *= np.dtype(dtype).itemsize
        return NativePort(port.role, dtype, layout, list(sizes), room, stride, scale, zero)

    def counts(self, data):
        return block(np.array([len(side) for side in self.ports], "<u4"))

    def describe(self, data, side, index, is_native):
        port = self.ports[side][index]
        native, shape = self.native(port), self._shape(port)
        layout = native.layout
        if not is_native and len(shape) == 4:
            layout = "NHWC" if port.role == "input" else "NCHW"
        is_fixed_point = native.dtype == "int16"
        quantization = QUANTIZATIONS.index("DFP" if is_fixed_point else "AFFINE")
        fraction_bits = -round(math.log2(native.scale)) if is_fixed_point else 0
        kinds = LAYOUTS.index(layout), TYPES.index(native.dtype), quantization, fraction_bits
        sizes = math.prod(shape), native.stored_bytes, native.row_stride, len(native.shape)
        # A port of floats is said to be quantized, with a scale of 0.
        scale = 0 if is_fixed_point or native.dtype == "float16" else native.scale or 1
        fields = numbers(*kinds, native.zero_point or 0, *sizes, *native.shape)
        return fields + block(np.float32([scale]))

    def allocate(self, data):
        assert self.is_zero_copy and not self.answers, "it allocates while it runs"

    def bind(self, data, side, index, dtype, layout, passes_through):
        port = self.ports[side][index]
        assert TYPES[dtype] == ("uint8" if port.pixels else port.dtype)
        assert LAYOUTS[layout] == self.native(port).layout
        is_packed = port.role == "input" and not port.pixels and port.dtype != "float16"
        assert bool(passes_through) == is_packed
        self.bound.append(port)

    def load(self, data, number):
        """The simulator takes pixels, so a picture that was normalized goes back to them."""
        port = self.bound[number]
        native, shape = self.native(port), self._shape(port)
        native = replace(native, dtype="uint8", scale=None) if port.pixels else native
        needed = places(native, shape).size * np.dtype(native.dtype).itemsize
        values = unpacked(native, shape, data.ljust(needed, b"\x63"))
        if (pixels := self.program.pixels.get(port.name)) and not port.pixels:
            mean, std = (np.reshape(each, (-1, 1, 1)) for each in (pixels.mean, pixels.std))
            values = np.rint(values * std + mean).astype("f")
        self.feeds[port.name] = values

    def store(self, data, number):
        port = self.bound[number]
        values = self.answers[port.name].reshape(self._shape(port))
        native = self.native(port)
        content = packed(native, values).ljust(native.stored_bytes, b"\x63")
        return block(np.frombuffer(content, "u1"))

    def set_shape(self, data, index, layout):
        sizes, name = np.frombuffer(data, "<u4"), self.ports[0][index].name
        wanted = tuple(sizes[[0, 3, 1, 2]] if LAYOUTS[layout] == "NHWC" else sizes)
        (self.size,) = (s for s in self.program.sizes if inputs_of(s.main)[name].shape == wanted)

    def set_input(self, data, index, dtype, layout, passes_through):
        port = self.ports[0][index]
        shape, values = self._shape(port), np.frombuffer(data, TYPES[dtype]).astype("f")
        assert not self.is_zero_copy and not passes_through
        assert LAYOUTS[layout] == ("NHWC" if len(shape) == 4 else "UNDEFINED")
        if len(shape) == 4:
            values = values.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
        self.feeds[port.name] = values.reshape(shape)

    def run(self, data):
        self.toolkit.start_simulator(self.program.recipe)
        self.answers = self.toolkit.simulate(self.feeds)

    def get_output(self, data, index, wants_float, has_room):
        assert wants_float and has_room
        return block(self.answers[self.ports[1][index].name].astype("f"))

    def cores(self, data, mask):
        assert mask in (0, 1, 2, 3, 4, 7)

    def version(self, data):
        """The stand-in answers this by itself."""

    release = version


@dataclass
class Outcome:
    status: int
    output: str
    calls: list[str]


def run_on_board(command, results, toolkit, failing=None, chip=Chip):
    """`results` are those whose files it may load. Call number `failing` gives an error."""
    (reading, writing), chips, calls = os.pipe(), {}, []
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[writing],
        env=os.environ | {"REQUESTS": str(writing), "ASAN_OPTIONS": "exitcode=99"},
    )
    os.close(writing)
    with process, open(reading, "rb") as requests:
        for line in requests:
            context, count, call, *values = line.decode().split()
            data = requests.read(int(count))
            if len(calls) == failing:
                answer = numbers(-1)
            elif call == "init":
                (result,) = (e for e in results if e.rknn == Path(data.decode()).read_bytes())
                chips[context], answer = chip(result, toolkit), numbers(0)
            elif call == "duplicate":
                chips[context], answer = chip(chips[values[0]].result, toolkit), numbers(0)
            else:
                answer = numbers(0) + (
                    getattr(chips[context], call)(data, *map(int, values)) or b""
                )
            calls.append(call)
            process.stdin.write(answer)
            process.stdin.flush()
        output = process.stdout.read().decode()
    return Outcome(process.returncode, output, calls)
