"""ONNX files."""

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchnorm.exporting.signature import ExportRequest, FlatDeployed, Written
from torchnorm.files.exports import DESCRIPTION_NAME, messages_in

_FIRST_DYNAMO_OPSET = 18  # older ones need torch's tracing exporter
_TRACING_OPSET = 17
_LOWEST_OPSET, _LOWEST_IR = 9, 4  # before these, weights had to be listed as inputs


def to_onnx(request: ExportRequest) -> Written:
    try:
        onnx, _, runtime = map(importlib.import_module, ("onnx", "onnxscript", "onnxruntime"))
    except ImportError as error:
        raise ImportError("ONNX export needs: pip install onnx onnxscript onnxruntime") from error
    request.signature.require_distinct_names()
    use_dynamo = torch.__version__ >= "2.6" and (request.opset or 99) >= _FIRST_DYNAMO_OPSET
    with _quietly():
        model = _with_dynamo(request) if use_dynamo else _with_tracing(request, onnx)
    (opset,) = {entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")}
    if request.opset not in (None, opset):
        raise ValueError(f"torch cannot write this module with opset {request.opset}. Try {opset}.")
    _remove_stack_traces(model)
    _require_float32(model, onnx)
    _lower_versions(model, onnx, keeps_opset=request.opset is not None)
    onnx.helper.set_model_props(model, {**request.metadata, DESCRIPTION_NAME: request.description})
    content = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> list[Tensor]:
        signature = request.signature
        feed = dict(
            zip(signature.input_names, map(Tensor.numpy, signature.turned(inputs)), strict=True)
        )
        return signature.turned([*map(torch.tensor, session.run(signature.output_names, feed))])

    return Written(content, run)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides torch's messages about missing torchvision operators and its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _with_dynamo(request: ExportRequest) -> Any:
    signature, batch = request.signature, torch.export.Dim("batch")
    program: Any = torch.onnx.export(
        FlatDeployed(request.module, signature),
        tuple(signature.turned(request.example)),
        dynamo=True,
        dynamic_shapes=None
        if signature.batch_size
        else (tuple({0: batch} for _ in request.example),),
        input_names=signature.input_names,
        output_names=signature.output_names,
        opset_version=request.opset or _FIRST_DYNAMO_OPSET,
        verbose=False,
    )
    graph, taken = program.model.graph, signature.input_names + signature.output_names
    for value in (value for node in graph for value in node.outputs):
        # A name such as "sub" is also that of an operation's result.
        if value.name in taken and value not in graph.outputs:
            value.name += "_result"
    return program.model_proto


def _with_tracing(request: ExportRequest, onnx: Any) -> Any:
    signature, buffer = request.signature, io.BytesIO()
    names = signature.input_names + signature.output_names
    newer: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        FlatDeployed(request.module, signature),
        tuple(signature.turned(request.example)),
        buffer,  # type: ignore[arg-type]
        dynamic_axes=None if signature.batch_size else {name: {0: "batch"} for name in names},
        input_names=signature.input_names,
        output_names=signature.output_names,
        opset_version=request.opset or _TRACING_OPSET,
        **newer,
    )
    model = onnx.load_from_string(buffer.getvalue())
    del model.graph.input[:]  # it leaves out the ones that the module ignores
    for name, x in zip(signature.input_names, signature.turned(request.example), strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
        shape = [*x.shape] if signature.batch_size else ["batch", *x.shape[1:]]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return model


def _lower_versions(model: Any, onnx: Any, keeps_opset: bool) -> None:
    """A robot's runtime is often old, and refuses a file by these numbers alone."""
    nodes = list(_nodes_in(model.graph))
    if model.functions or any(node.domain for node in nodes):
        return
    stated = max(entry.version for entry in model.opset_import if not entry.domain)
    # No operator in the graph has changed since then.
    needed = max((onnx.defs.get_schema(n.op_type, stated).since_version for n in nodes), default=0)
    del model.opset_import[:]
    model.opset_import.add(domain="", version=stated if keeps_opset else max(needed, _LOWEST_OPSET))
    model.ir_version = max(onnx.helper.find_min_ir_version_for(model.opset_import), _LOWEST_IR)


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes_in(attribute.g)


def _remove_stack_traces(model: Any) -> None:
    """Removes the stack traces, with the user's paths, that torch attaches to every node."""
    for message in messages_in(model):
        for name in {"metadata_props", "doc_string"} & {
            field.name for field, _ in message.ListFields()
        }:
            message.ClearField(name)


def _require_float32(model: object, onnx: Any) -> None:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = [value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)]
    if onnx.TensorProto.DOUBLE in types + [tensor.data_type for tensor in graph.initializer]:
        raise RuntimeError("The module computes in float64, which many ONNX runtimes lack.")
