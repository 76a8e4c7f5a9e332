"""Reads a model and its external data, and refuses what is not one."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from rknn_legalize.errors import ModelError
from rknn_legalize.formats.protos import assign, graphs, stored_tensors

MAX_SPARSE_ELEMENTS = 1 << 28
_NUMPY_TYPES = {
    getattr(TensorProto, name)
    for name in """FLOAT FLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64
    UINT8 UINT16 UINT32 UINT64""".split()
}
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "a web page; download the raw file",
    b"RKNN": "a compiled .rknn file; give the ONNX model that it was built from",
    b"PK": "a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x80": "a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export",
}


@dataclass
class Source:
    """A model whose numeric initializers are held apart, so that it is cheap to copy."""

    model: onnx.ModelProto
    weights: dict[str, np.ndarray]
    external: bool = False  # whether the weights came from a file of their own
    raw: frozenset[str] = frozenset()  # the weights that were stored as bytes
    files: tuple[Path, ...] = ()  # those that it was read from, the model first

    def copy(self) -> "Source":
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return replace(self, model=model, weights=dict(self.weights))


def read(origin: onnx.ModelProto | str | Path) -> Source:
    if isinstance(origin, onnx.ModelProto):
        return _take_apart(copy.deepcopy(origin), None)
    path = Path(origin)
    try:
        return _take_apart(_parse(path), path)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        head = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise ModelError(f"{path} is empty")
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            raise ModelError(f"{path} is not an ONNX model but {description}")
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"{path} is not an ONNX model, or is truncated or damaged") from None


def _take_apart(model: onnx.ModelProto, path: Path | None) -> Source:
    if not model.graph.output or not model.opset_import:
        missing = "opset list" if model.graph.output else "graph with outputs"
        raise ModelError(f"{path or 'the model'} has no {missing}: it is truncated, or not ONNX")
    outside = [t for t in stored_tensors(model.graph) if t.data_location == TensorProto.EXTERNAL]
    files = (path, *dict.fromkeys(_external_file(t, path) for t in outside)) if path else ()
    _lift_constants(model.graph)
    numeric = [t for t in model.graph.initializer if t.data_type in _NUMPY_TYPES]
    weights = {tensor.name: _values(tensor, path) for tensor in numeric}
    raw = frozenset(
        t.name for t in numeric if t.data_type == TensorProto.INT64 and not t.int64_data
    )
    assign(model.graph.initializer, [t for t in model.graph.initializer if t.name not in weights])
    for tensor in stored_tensors(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = _external_bytes(tensor, path)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        _values(tensor, path)
    for scope in graphs(model.graph):
        scope.initializer.extend(_densify(sparse) for sparse in scope.sparse_initializer)
        scope.ClearField("sparse_initializer")
    return Source(model, weights, bool(outside), raw, files).copy()  # a copy frees what was parsed


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Paddle, for one, stores its weights in Constant nodes."""
    kept = []
    for node in graph.node:
        if node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1:
            if node.attribute[0].HasField("t") and not node.domain:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                continue
        kept.append(node)
    if len(kept) < len(graph.node):
        assign(graph.node, kept)


def _values(tensor: TensorProto, path: Path | None) -> np.ndarray:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(_external_bytes(tensor, path), dtype).reshape(tensor.dims)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise ModelError(
            f'the dimensions {list(tensor.dims)} and type of the tensor "{tensor.name}" '
            "do not match its bytes"
        ) from None


def _densify(sparse: onnx.SparseTensorProto) -> TensorProto:
    if not 0 <= math.prod(sparse.dims) <= MAX_SPARSE_ELEMENTS:
        raise ModelError(f'the sparse tensor "{sparse.values.name}" is too large to expand')
    values, indices = _values(sparse.values, None), _values(sparse.indices, None)
    dense = np.zeros(sparse.dims, values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = (
        values
    )
    return numpy_helper.from_array(dense, sparse.values.name)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def _subject(tensor: TensorProto) -> str:
    return f'the external data "{_entries(tensor)["location"]}" of the tensor "{tensor.name}"'


def _external_file(tensor: TensorProto, path: Path | None) -> Path:
    location, subject = _entries(tensor)["location"], _subject(tensor)
    if path is None:
        raise ModelError(f"{subject} is not loaded: pass the model's path instead")
    # The model may itself be a link, as in a Hugging Face cache. Its data may then lie beside it.
    folders = path.parent.resolve(), path.resolve().parent
    file = (folders[0] / location).resolve()
    if not file.exists():
        file = (folders[1] / location).resolve()
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise ModelError(f"{subject} lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"{subject} is missing: it belongs in {path.parent}")
    return file


def _external_bytes(tensor: TensorProto, path: Path | None) -> bytes:
    file, entries, subject = _external_file(tensor, path), _entries(tensor), _subject(tensor)
    offset, size = int(entries.get("offset", 0)), file.stat().st_size
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise ModelError(f"{subject} is truncated: it has {size} bytes, not {offset + length}")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)
