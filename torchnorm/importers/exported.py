"""Looks for the normalizer in an exported policy, ours or another's, without running the file."""

import functools
import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from torchnorm.files.exports import DESCRIPTION_NAME, onnx_model
from torchnorm.files.foreign import MAX_TENSOR_BYTES, ForeignFile
from torchnorm.files.inert import MAX_BYTES
from torchnorm.files.kinds import Kind
from torchnorm.files.opening import read_member
from torchnorm.importers.state_dicts import normalizers_among

FORMATS = {Kind.ONNX: "ONNX", Kind.TORCHSCRIPT: "TorchScript", Kind.PT2: "torch.export"}
_NO_STEP = (
    "no: its input reaches the first layer as it is. Statistics may be folded into that layer"
)
_BLANK = "no: it has a normalizer, but that was never updated. Its mean is 0"
_KNOWN_TENSORS = r"(weight|bias|actions\.(low|high|centre|radius))$"
_ONLY_REARRANGE = ("Identity", "Cast", "Concat", "Reshape", "Flatten", "Clip")
_ARITHMETIC: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_ARITHMETIC |= {"Div": np.divide, "Sqrt": np.sqrt, "Identity": np.asarray, "Cast": np.asarray}
_LARGEST_CONSTANT = 1 << 16

Tensors = dict[str, Callable[[], np.ndarray]]  # each is read on request


class Exported(NamedTuple):
    normalizer: str  # "yes", "no" or "cannot tell", and why
    description: dict[str, Any]  # empty unless torchnorm has written the file


def read_exported(file: BinaryIO, kind: Kind) -> Exported:
    if kind is Kind.ONNX:
        model = onnx_model(file.read(MAX_TENSOR_BYTES + 1))
        text = {entry.key: entry.value for entry in model.metadata_props}.get(DESCRIPTION_NAME)
        answer = _answer_for_onnx(model.graph)
    else:
        archive = zipfile.ZipFile(file)
        text = _member_ending(archive, DESCRIPTION_NAME)
        tensors = _pt2_tensors(archive) if kind is Kind.PT2 else _scripted_tensors(file, archive)
        answer = _answer_for_tensors(tensors)
    description = dict(json.loads(text or "{}"))
    if description.get("normalizes"):
        answer = "yes: torchnorm has exported it with statistics that have seen data"
    return Exported(answer, description)


def _member_ending(archive: zipfile.ZipFile, *endings: str) -> bytes | None:
    name = next((name for name in archive.namelist() if name.endswith(endings)), None)
    return None if name is None else read_member(archive, name, MAX_BYTES)


def _pt2_tensors(archive: zipfile.ZipFile) -> Tensors:
    tensors: Tensors = {}
    for name in archive.namelist():
        if name.endswith(("_weights_config.json", "_constants_config.json")):
            folder = name.rpartition("/")[0]
            for key, entry in json.loads(read_member(archive, name, MAX_BYTES))["config"].items():
                member = f"{folder}/{entry['path_name']}"
                tensors[key] = functools.partial(_values_in, archive, member, entry)
        elif name.endswith(("serialized_state_dict.pt", "/weights/model.pt")):  # before torch 2.9
            saved = ForeignFile(io.BytesIO(read_member(archive, name, MAX_TENSOR_BYTES)))
            tensors |= {key: value.numpy for key, value in saved.tensors().items()}
    return tensors


def _values_in(archive: zipfile.ZipFile, member: str, entry: dict[str, Any]) -> np.ndarray:
    """Good only for telling zeros from other values."""
    values = np.frombuffer(read_member(archive, member, MAX_BYTES), np.uint8)
    rows = entry["tensor_meta"]["sizes"][0]["as_int"] if entry["tensor_meta"]["sizes"] else 1
    return values.reshape(rows, -1)


def _scripted_tensors(file: BinaryIO, archive: zipfile.ZipFile) -> Tensors:
    tensors: Tensors = {key: value.numpy for key, value in ForeignFile(file).tensors().items()}
    constants = (name for name in archive.namelist() if "/constants/" in name)  # of a trace
    return tensors | dict.fromkeys(constants, lambda: np.zeros(1))


def _answer_for_tensors(tensors: Tensors) -> str:
    means = {keys.mean: tensors[keys.mean]() for keys in normalizers_among(tensors).values()}
    for name in tensors:
        if name.endswith(".table"):  # ours, with the mean in its first row
            means[name] = tensors[name]()[0]
        elif name.endswith("running_mean") and name.replace("_mean", "_count") in tensors:
            means[name] = tensors[name]()
    if learned := [name for name, mean in means.items() if mean.any()]:
        return f"yes: it holds the statistics {learned[0]!r}"
    if means:
        return _BLANK
    if others := [name for name in tensors if not re.search(_KNOWN_TENSORS, name)]:
        return f"cannot tell: it has no statistics of a known kind, but {others[0]!r} may be some"
    if not tensors:
        return "cannot tell: its tensors are not listed"
    return "no: it holds only weights and biases. Statistics may be folded into the first layer"


class _Flow(NamedTuple):
    """What has been done to an input so far."""

    mean: np.ndarray | None = None
    is_scaled: bool = False


def _answer_for_onnx(graph: Any) -> str:
    """Follows the inputs to the first layers, past subtractions and divisions of constants."""
    constants = {tensor.name: _small_array(tensor) for tensor in graph.initializer}
    flows = {value.name: [_Flow()] for value in graph.input if value.name not in constants}
    arrived: list[_Flow] = []
    unknown = None
    for node in graph.node:
        reaching = [flow for name in node.input for flow in flows.get(name, ())][:100]
        if not reaching:
            constants[node.output[0]] = _constant_of(node, constants)
        elif node.op_type in _ONLY_REARRANGE:
            flows[node.output[0]] = reaching
        elif (moved := _after(node, reaching, constants)) is not None:
            flows[node.output[0]] = moved
        elif node.op_type != "Shape":
            arrived += reaching
            is_layer = node.op_type in ("Gemm", "MatMul", "Conv", "LSTM", "GRU")
            unknown = unknown if is_layer else node.op_type
    arrived += [flow for value in graph.output for flow in flows.get(value.name, ())]
    means = [flow.mean for flow in arrived if flow.mean is not None and flow.is_scaled]
    if any(mean.any() for mean in means):
        shown = " ".join(f"{value:.3g}" for value in means[0].ravel()[:4])
        return f"yes: it subtracts a mean ({shown} ...) from its input, and then scales it"
    if means:
        return _BLANK
    if unknown or not arrived or any(flow.mean is not None or flow.is_scaled for flow in arrived):
        return f"cannot tell: its input passes through {unknown or 'other arithmetic'}"
    return _NO_STEP


def _after(node: Any, flows: list[_Flow], constants: dict[str, Any]) -> list[_Flow] | None:
    """None unless the node subtracts a constant, or scales by one."""
    if len(node.input) != 2 or (constant := constants.get(node.input[1])) is None:
        return None
    if node.op_type == "Sub":
        return [_Flow(constant if flow.mean is None else flow.mean) for flow in flows]
    is_scaling = node.op_type in ("Div", "Mul")
    return [flow._replace(is_scaled=True) for flow in flows] if is_scaling else None


def _constant_of(node: Any, constants: Mapping[str, object]) -> np.ndarray | None:
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return _small_array(node.attribute[0].t)
    inputs: list[Any] = [constants.get(name) for name in node.input]
    if node.op_type not in _ARITHMETIC or any(value is None for value in inputs):
        return None
    if np.broadcast(*inputs, 0).size > _LARGEST_CONSTANT:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[node.op_type](*inputs[:2]))


def _small_array(tensor: Any) -> np.ndarray | None:
    from onnx import numpy_helper

    is_at_hand = not tensor.external_data and tensor.data_location == tensor.DEFAULT
    is_small = np.prod(tensor.dims, dtype=float) <= _LARGEST_CONSTANT
    return numpy_helper.to_array(tensor) if is_at_hand and is_small else None
