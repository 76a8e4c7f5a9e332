"""What the toolkit's first hybrid step finds: its own layers, and each tensor's range."""

import copy
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rknn_legalize.toolkit.recipe import Mix, Range

CONVERSION = "exDataConvert"


class Operator(NamedTuple):
    op: str
    name: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Calibration:
    settings: dict[str, Any]  # the content of its .quantization.cfg
    operators: list[Operator]  # each after those that it reads

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        found = json.loads(path.read_bytes())
        return cls.of(found["settings"], found["layers"])

    @classmethod
    def of(cls, settings: dict[str, Any], layers: list[list[Any]]) -> "Calibration":
        return cls(settings, [Operator(*each) for each in layers])

    @cached_property
    def extremes(self) -> dict[str, Range]:
        """What each computed tensor held on the samples."""
        computed = {name for operator in self.operators for name in operator.outputs}
        return {
            name: (entry["ori_min"][0], entry["ori_max"][0])
            for name, entry in self.settings["quantize_parameters"].items()
            if name in computed and len(entry.get("ori_min", ())) == 1
        }

    @cached_property
    def extreme_table(self) -> tuple[list[str], np.ndarray]:
        return list(self.extremes), np.array(list(self.extremes.values()), float).reshape(-1, 2)

    def is_int8(self, name: str) -> bool:
        entry = self.settings["quantize_parameters"].get(name)
        return bool(entry and entry["dtype"] == "int8" and len(entry["min"]) == 1)

    def range_of(self, name: str) -> Range:
        """What its levels span."""
        entry = self.settings["quantize_parameters"][name]
        return entry["min"][0], entry["max"][0]

    def mixed(self, mix: Mix) -> dict[str, Any]:
        """The settings for the second step, which works out new scales from the ranges."""
        settings = copy.deepcopy(self.settings)
        settings["custom_quantize_layers"] = {n: t for n, t in mix.types.items() if self.is_int8(n)}
        for name, (low, high) in mix.ranges.items():
            if self.is_int8(name):
                settings["quantize_parameters"][name] |= {"min": [low], "max": [high]}
        return settings

    def stored_as(self, port: str) -> str:
        """The tensor that the board exchanges for an input or an output."""
        for operator in self.operators:
            if operator.op == CONVERSION and port in operator.outputs:
                return operator.inputs[0]
            is_input = not any(port in each.outputs for each in self.operators)
            if operator.op == CONVERSION and port in operator.inputs and is_input:
                return operator.outputs[0]
        return port

    def port_range(self, port: str, mix: Mix) -> Range | None:
        name = self.stored_as(port)
        entry = self.settings["quantize_parameters"].get(name)
        if not entry or len(entry["min"]) != 1:
            return None
        return mix.ranges.get(name, (entry["min"][0], entry["max"][0]))
