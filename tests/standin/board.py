"""Runs generated C with no board: the runtime's calls are answered from the toolkit's simulator."""

import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rknn_legalize.deploy.program import inputs_of, outputs_of
from rknn_legalize.targets import PLATFORMS, boards

HERE = Path(__file__).parent
TYPES = ["int8", "uint8", "int16", "float16", "float32"]
LAYOUTS = ["UNDEFINED", "NCHW", "NHWC", "NC1HWC2"]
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
        self.is_zero_copy = boards.is_zero_copy(PLATFORMS[result.report.platform])
        ports = result.report.ports
        self.ports = [[each for each in ports if each.role == role] for role in ("input", "output")]
        self.size, self.bound, self.feeds, self.answers = self.program.sizes[0], [], {}, {}

    def _shape(self, port):
        """As the toolkit has it, which gives pixels their channels first."""
        shape = (inputs_of(self.size.main) | outputs_of(self.size.main))[port.name].shape
        axis = self.program.pixels[port.name].axis if port.pixels else 1
        return np.moveaxis(np.empty(shape), axis, 1).shape if axis > 1 else shape

    def _places(self, port):
        """The layout, its sizes, and for each place in memory the element there, or -1."""
        shape = self._shape(port)
        elements = np.arange(math.prod(shape)).reshape(shape)
        if len(shape) != 4:
            return "UNDEFINED", shape, elements
        n, c, h, w = shape
        if port.layout == "NC1HWC2":
            _, blocks, rows, columns, width = port.native_shape
            spare = [(0, 0), (0, blocks * width - c), (0, rows * columns - h * w)]
            padded = np.pad(elements.reshape(n, c, -1), spare, constant_values=-1)
            return "NC1HWC2", port.native_shape, padded.reshape(n, blocks, width, -1).swapaxes(2, 3)
        if port.layout == "NCHW" and self.is_zero_copy:
            return "NCHW", shape, elements
        spare = [(0, 0), (0, 0), (0, -w % (port.row_alignment or 1)), (0, 0)]
        rows = np.pad(elements.transpose(0, 2, 3, 1), spare, constant_values=-1)
        return "NHWC", (n, h, w, c), rows

    def counts(self, data):
        return block(np.array([len(side) for side in self.ports], "<u4"))

    def describe(self, data, side, index, is_native):
        port = self.ports[side][index]
        layout, sizes, places = self._places(port)
        count, dtype = math.prod(self._shape(port)), "int8" if port.pixels else port.dtype
        stride = places.shape[2] if layout == "NHWC" else 0
        if not is_native:
            layout = ["NHWC", "NCHW"][side] if len(self._shape(port)) == 4 else "UNDEFINED"
        kinds = LAYOUTS.index(layout), TYPES.index(dtype), port.scale is not None
        room = places.size * np.dtype(dtype).itemsize
        fields = numbers(*kinds, port.zero_point or 0, count, room, stride, len(sizes), *sizes)
        return fields + block(np.float32([port.scale or 1]))

    def allocate(self, data):
        assert self.is_zero_copy and not self.answers, "it allocates while it runs"

    def bind(self, data, side, index, dtype, layout, passes_through):
        port = self.ports[side][index]
        assert TYPES[dtype] == ("uint8" if port.pixels else port.dtype)
        assert LAYOUTS[layout] == self._places(port)[0]
        assert bool(passes_through) == (port.role == "input" and not port.pixels)
        self.bound.append(port)

    def load(self, data, number):
        port = self.bound[number]
        places = self._places(port)[2].ravel()
        stored = np.frombuffer(data, "uint8" if port.pixels else port.dtype).astype("f")
        values = np.empty(math.prod(self._shape(port)), "f")
        values[places[places >= 0]] = stored[places >= 0]
        if port.scale and not port.pixels:
            values = (values - port.zero_point) * np.float32(port.scale)
        self.feeds[port.name] = values.reshape(self._shape(port))

    def store(self, data, number):
        port = self.bound[number]
        values = self.answers[port.name].ravel()
        if port.scale:
            values = np.rint(values / port.scale) + port.zero_point
        return block(np.append(values, 99)[self._places(port)[2]].astype(port.dtype))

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
            else:
                answer = numbers(0) + (
                    getattr(chips[context], call)(data, *map(int, values)) or b""
                )
            calls.append(call)
            process.stdin.write(answer)
            process.stdin.flush()
        output = process.stdout.read().decode()
    return Outcome(process.returncode, output, calls)
