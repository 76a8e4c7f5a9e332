"""What a program on the board needs to know of the inputs and the outputs."""

from rknn_legalize.errors import UsageError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.formats.pixels import Scaler
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.precision.levels import scale_and_zero_point
from rknn_legalize.records import Port
from rknn_legalize.targets import Target, boards
from rknn_legalize.verify.slots import Slot


def _is_calibrated(job: Job, target: Target) -> bool:
    nodes = job.source.model.graph.node
    weights = job.source.weights
    already = any(
        node.op_type == "QuantizeLinear" and node.input[0] not in weights for node in nodes
    )
    return target.precision == "int8" and not already


def require_calibration(job: Job, target: Target) -> None:
    options = job.options
    if (
        options.rknn
        and options.data is None
        and _is_calibrated(job, target)
        and not options.calibrate_on_noise
    ):
        raise UsageError(
            "--rknn needs --data to calibrate int8 on: a folder of pictures, or arrays. "
            "For a trial, --calibrate-on-noise builds a file whose results are of no use"
        )


def _ranges(job: Job, attempt: Attempt, names: list[str]) -> dict[str, tuple[float, float]]:
    result, ranges = attempt.result, dict.fromkeys(names, (0.0, 0.0))
    with Slot(job.runtime, [part for part in (result.before, result.main) if part]) as slot:
        for sample in job.samples:
            for name, (low, high) in slot.run(sample).extremes(names).items():
                ranges[name] = min(low, ranges[name][0]), max(high, ranges[name][1])
    return ranges


def _port(
    role: str,
    index: int,
    name: str,
    tensor: Tensor,
    target: Target,
    attempt: Attempt,
    scaler: Scaler,
) -> Port:
    real = tensor.dtype is not None and tensor.dtype.kind == "f"
    expected = {"int8": "int8", "fp16": "float16"}[target.precision] if real else str(tensor.dtype)
    dtype = attempt.build.log.end_types.get(name, expected) if attempt.build else expected
    shape = list(scaler.shapes.get(name, tensor.shape))
    port = Port(role, index, name, shape, "NCHW" if len(shape) == 4 else "as in ONNX", dtype)
    if role == "input" and len(shape) == 4:
        port.shape, port.layout = [shape[0], *shape[2:], shape[1]], "NHWC"
        port.row_alignment = boards.row_alignment(target.family, shape[1])
        port.pixels = name in scaler.shapes
    return port


def describe(job: Job, target: Target, attempt: Attempt) -> None:
    graph, report, options = attempt.graph, attempt.report, job.options
    scaler = Scaler.of(attempt.result.main, options if options.rknn else None)
    ends = {
        "input": [(t.name, t) for t in graph.inputs],
        "output": zip(graph.output_names, graph.outputs, strict=True),
    }
    report.ports = [
        _port(role, index, name, tensor, target, attempt, scaler)
        for role, pairs in ends.items()
        for index, (name, tensor) in enumerate(pairs)
    ]
    if not attempt.result.rknn:
        return
    report.notes += scaler.notes
    if _is_calibrated(job, target):
        quantized = [port for port in report.ports if port.dtype == "int8"]
        ranges = _ranges(job, attempt, [port.name for port in quantized])
        for port in quantized:
            scale, zero_point = scale_and_zero_point(*ranges[port.name])
            port.scale, port.zero_point = float(scale), int(zero_point)
        if options.data is None:
            report.warnings.append("The .rknn file was calibrated on noise: do not deploy it.")
    odd = [
        p for p in report.ports if not boards.is_documented(target.family, len(p.shape), p.dtype)
    ]
    if odd:
        listed = ", ".join(
            f'the {p.role} "{p.name}" is {len(p.shape)}-D {p.dtype}' for p in odd[:3]
        )
        report.warnings.append(
            f"The manual documents only 4-D int8 inputs and outputs for {target.platform}, and "
            f"{listed}. The compiler builds that; check it on the board."
        )
