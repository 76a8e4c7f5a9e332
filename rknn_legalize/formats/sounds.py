"""Cuts a WAV file into windows in the shape of an input."""

from pathlib import Path

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.ir.graph import Tensor

SUFFIXES = (".wav",)


def read_sound(path: Path, tensor: Tensor, hop: int | None) -> tuple[np.ndarray, int]:
    """The windows, from -1 to 1, and the rate. A clip shorter than one is filled with silence."""
    import soundfile  # only a run with sound should wait for this

    try:
        sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError) as error:
        raise UsageError(f"cannot read the sound {path}: {error}") from None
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
