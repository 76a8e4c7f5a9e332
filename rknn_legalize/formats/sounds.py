"""Cuts a WAV file into windows in the shape of an input."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rknn_legalize.errors import UsageError
from rknn_legalize.ir.graph import Tensor

SUFFIXES = (".wav",)
USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_NAMES_A_RATE = re.compile(r"sampl(e|ing).?(rate|freq)|^(sr|fs)$", re.IGNORECASE)
_NAMES_A_LENGTH = re.compile(r"len|size|num|count", re.IGNORECASE)


def read_sound(path: Path, tensor: Tensor, hop: int | None) -> tuple[np.ndarray, int]:
    """The windows, from -1 to 1, and the rate. A clip shorter than one is filled with silence."""
    import soundfile  # only a run with sound should wait for this

    try:
        sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise UsageError(f"cannot read the sound {path}: {error}") from None
    if not sound.size:
        raise UsageError(f"the sound {path} has no samples")
    length = max(tensor.shape, default=1)
    channels = tensor.size // length
    if channels == 1:
        sound = sound.mean(axis=1, keepdims=True)
    if tensor.dtype.kind != "f" or channels != sound.shape[1]:
        raise UsageError(
            f'{path} is sound of {sound.shape[1]} channels, but the input "{tensor.name}" is '
            f"{tensor.dtype} {list(tensor.shape)}: give its features as arrays"
        )
    sound = np.pad(sound, [(0, max(length - len(sound), 0)), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(sound, length, axis=0)[:: hop or length]
    channels_last = channels > 1 and tensor.shape[-1] == channels
    windows = windows.swapaxes(1, 2) if channels_last else windows
    return windows.reshape(-1, *tensor.shape), rate


def require_rate(rate: int | None, fixed: Mapping[str, Any], model: onnx.ModelProto) -> None:
    """That of the sounds must be the one that a fixed input or the model's metadata gives."""
    given = {
        f'the input "{name}" is': float(np.ravel(value)[0])
        for name, value in fixed.items()
        if np.size(value) == 1 and not _NAMES_A_LENGTH.search(name)
    }
    given |= {
        f'the model\'s "{entry.key}" is': float(entry.value)
        for entry in model.metadata_props
        if _NAMES_A_RATE.search(entry.key) and entry.value.strip().isdecimal()
    }
    rates = {source: value for source, value in given.items() if value in USUAL_RATES}
    if rate and rates and rate not in rates.values():
        source, value = next(iter(rates.items()))
        raise UsageError(f"the sounds have {rate} Hz, but {source} {value:g}: resample them")
