"""Fourier transforms of fixed size, which are constant matrices."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.passes.blocks.maps import affordable
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _real_form(matrix: np.ndarray, parts: int) -> np.ndarray:
    """A complex [bins, n] matrix as [bins, 2, n, parts], for input with 1 or 2 parts."""
    blocks = np.array([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
    return blocks[:, :parts].transpose(2, 0, 3, 1)


def _basis(bins: int, taps: int, length: int) -> np.ndarray:
    affordable(bins, taps, 4)
    return np.exp(-2j * np.pi * (np.outer(np.arange(bins), np.arange(taps)) % length) / length)


@rule("STFT")
def stft_as_conv(node: Node, target: Target, b: Builder) -> Tensor:
    """STFT(x) = conv(x, window x Fourier basis, stride = hop)"""
    require(
        all(t.absent or t.data is not None for t in node.inputs[1:]),
        "its parameters are not constant",
    )
    window, n, size = node.data(2), *node.x.shape[:2]
    window = np.ones(int(node.inputs[3].scalar)) if window is None else window
    weight = _real_form(
        _basis(node.y.shape[2], len(window), len(window)) * window, node.x.size // (n * size)
    )
    x = b.transpose(b.reshape(node.x, n, size, -1), 0, 2, 1)
    weight = weight.reshape(-1, *weight.shape[2:]).swapaxes(1, 2)
    y = b.Conv(x, weight, strides=[int(node.inputs[1].scalar)])
    return b.reshape(b.transpose(y, 0, 2, 1), *node.y.shape)


@rule("DFT")
def dft_as_matmul(node: Node, target: Target, b: Builder) -> Tensor:
    """DFT(x) = (Fourier basis) x"""
    x, axis = node.x, node.attrs["axis"] % node.x.rank
    require(not (node.attrs["inverse"] and node.attrs["onesided"]), "it is a one-sided inverse")
    length = int(given.scalar or 0) if (given := node.input(1)) else x.shape[axis]
    x = b.slice(x, axis, 0, min(length, x.shape[axis]))
    basis = _basis(node.y.shape[axis], x.shape[axis], length)
    weight = _real_form(basis.conj() / length if node.attrs["inverse"] else basis, x.shape[-1])
    perm = [*(each for each in range(x.rank - 1) if each != axis), axis, x.rank - 1]
    rows = b.reshape(b.transpose(x, *perm), 1, -1, x.shape[axis] * x.shape[-1])
    y = b.MatMul(rows, weight.reshape(2 * len(weight), -1).T)
    y = b.reshape(y, *(node.y.shape[each] for each in perm))
    return b.transpose(y, *np.argsort(perm).tolist())
