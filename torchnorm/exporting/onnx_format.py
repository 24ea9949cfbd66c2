"""ONNX files."""

import contextlib
import importlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchnorm.exporting.description import DESCRIPTION_NAME
from torchnorm.exporting.signature import FlatDeployed, Order, Written

_FIRST_DYNAMO_OPSET = 18  # older ones need torch's tracing exporter
_TRACING_OPSET = 17


def to_onnx(order: Order) -> Written:
    try:
        onnx, _, runtime = map(importlib.import_module, ("onnx", "onnxscript", "onnxruntime"))
    except ImportError as error:
        raise ImportError("ONNX export needs: pip install onnx onnxscript onnxruntime") from error
    order.signature.require_distinct_names()
    use_dynamo = torch.__version__ >= "2.6" and (order.opset or 99) >= _FIRST_DYNAMO_OPSET
    with _quietly():
        model = _with_dynamo(order) if use_dynamo else _with_tracing(order, onnx)
    (opset,) = {entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")}
    if order.opset not in (None, opset):
        raise ValueError(f"torch cannot write this module with opset {order.opset}. Try {opset}.")
    _remove_stack_traces(model)
    _require_float32(model, onnx)
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in order.metadata.items()}
    onnx.helper.set_model_props(model, {**texts, DESCRIPTION_NAME: order.description})
    content = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> list[Tensor]:
        feed = {
            name: x.numpy() for name, x in zip(order.signature.input_names, inputs, strict=True)
        }
        return [torch.tensor(y) for y in session.run(order.signature.output_names, feed)]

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


def _with_dynamo(order: Order) -> Any:
    signature, batch = order.signature, torch.export.Dim("batch")
    program: Any = torch.onnx.export(
        FlatDeployed(order.module, signature),
        tuple(order.example),
        dynamo=True,
        dynamic_shapes=None
        if signature.batch_size
        else (tuple({0: batch} for _ in order.example),),
        input_names=signature.input_names,
        output_names=signature.output_names,
        opset_version=order.opset,
        verbose=False,
    )
    graph, taken = program.model.graph, signature.input_names + signature.output_names
    for value in (value for node in graph for value in node.outputs):
        # A name such as "sub" is also that of an operation's result.
        if value.name in taken and value not in graph.outputs:
            value.name += "_result"
    return program.model_proto


def _with_tracing(order: Order, onnx: Any) -> Any:
    signature, buffer = order.signature, io.BytesIO()
    names = signature.input_names + signature.output_names
    newer: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        FlatDeployed(order.module, signature),
        tuple(order.example),
        buffer,  # type: ignore[arg-type]
        dynamic_axes=None if signature.batch_size else {name: {0: "batch"} for name in names},
        input_names=signature.input_names,
        output_names=signature.output_names,
        opset_version=order.opset or _TRACING_OPSET,
        **newer,
    )
    model = onnx.load_from_string(buffer.getvalue())
    del model.graph.input[:]  # it leaves out the ones that the module ignores
    for name, x in zip(signature.input_names, order.example, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
        shape = [signature.batch_size or "batch", *x.shape[1:]]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return model


def _remove_stack_traces(message: Any) -> None:
    """Removes the stack traces, with the user's paths, that torch attaches to every node."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_stack_traces(part)


def _require_float32(model: Any, onnx: Any) -> None:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = [value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)]
    if onnx.TensorProto.DOUBLE in types + [tensor.data_type for tensor in graph.initializer]:
        raise RuntimeError("The module computes in float64, which many ONNX runtimes lack.")
