"""The models that the tests deploy, with their options."""

import importlib.util
import sys
import types

import numpy as np
import onnx

from sketches import tasks
from sketches.sketch import sketch
from tests.standin.board import HERE, compiled

AWKWARD = 'a */ "b"\\\n??/ %s """'


def detector():
    model = sketch(tasks.detector)
    model.graph.output[0].name = model.graph.node[-1].output[0] = AWKWARD
    return model


def listener():
    return sketch(tasks.listener)


def reader():
    def draw(s):
        x = s.Relu(s.conv(s.input(1, 3, 8, "W"), 3, 16, (8, 2), strides=[1, 2]))
        return s.Softmax(s.Transpose(s.Squeeze(s.conv(x, 16, 7), [2]), perm=[0, 2, 1]), axis=2)

    model = sketch(draw, typed=False)
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [1, "T", 7]))
    return model


def maps():
    return sketch(tasks.maps)


def fixed_point_maps():
    return maps()


def sentry():
    """It has one answer, and most of its pictures are dark."""

    def draw(s):
        x = s.Relu(s.conv(s.input(1, 3, 24, 36), 3, 16, (3, 3)))
        return s.conv(s.GlobalAveragePool(x), 16, 1)

    return sketch(draw)


def options_for(model):
    if model is sentry:
        frames = tasks.pictures(12)
        data = [{"in0": each["in0"] * (n in (4, 7))} for n, each in enumerate(frames)]
        return {"data": data, "std": 255}
    if model is maps:
        return {"data": tasks.noise_for(maps())}
    if model is fixed_point_maps:
        return options_for(maps) | {"config": {"quantized_dtype": "w16a16i_dfp"}}
    if model is listener:
        clip = np.random.default_rng(0).normal(size=(60, 1, 64)).astype("f")
        states = {"in1": listener().graph.output[1].name}
        return {"data": [{"in0": window} for window in clip], "states": states}
    if model is reader:
        shapes = {"in0": [[1, 3, 8, width] for width in (16, 40)]}
        return {"data": tasks.pictures(10, 8, 40), "std": 255, "input_shapes": shapes}
    return {"data": tasks.pictures(), "std": 255}


def selftest(result, folder, headers=HERE):
    sources = [folder / "selftest.c", folder / f"{result.name}.c"]
    program = compiled(sources, folder.parent / "selftest", headers)
    return [program, folder / f"{result.name}.rknn", folder / "selftest.bin"]


def python_module(result, folder, toolkit, monkeypatch):
    """The folder's, on a stand-in for RKNNLite that asks the simulator."""

    class Lite:
        load_rknn = init_runtime = release = staticmethod(lambda *path, core_mask=0: 0)

        def inference(self, inputs):
            recipe = result.program.recipe
            toolkit.start_simulator(recipe)
            arrays = (x.transpose(0, 3, 1, 2).astype("f") if x.ndim == 4 else x for x in inputs)
            return list(toolkit.simulate(dict(zip(recipe.inputs, arrays, strict=True))).values())

    monkeypatch.setitem(sys.modules, "rknnlite.api", types.SimpleNamespace(RKNNLite=Lite))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("generated", folder / f"{result.name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
