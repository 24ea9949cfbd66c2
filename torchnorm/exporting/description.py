"""The JSON that travels in every exported file. docs/robots.md has its fields."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchnorm.exporting.examples import TOLERANCE, outputs_on
from torchnorm.exporting.signature import Runner, Signature
from torchnorm.files.exports import DESCRIPTION_NAME
from torchnorm.info.step_model import StepModel, step_model_section, vector_entries
from torchnorm.spaces import Spec, flat_name

VERSION = 1


def json_metadata(metadata: Mapping[str, object] | None) -> dict[str, object]:
    """Arrays and tensors become lists, and infinities become strings, as in `_json_numbers`."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise TypeError("metadata must be a dict whose keys are strings.")
    if DESCRIPTION_NAME in metadata:
        raise ValueError(f"The key {DESCRIPTION_NAME!r} of metadata is taken. Choose another.")
    try:
        return json.loads(json.dumps(dict(metadata), default=_as_list), parse_constant=_infinity)
    except ValueError as error:
        raise ValueError(f"metadata must be plain data: {error}.") from None


def metadata_texts(metadata: Mapping[str, object], comma_separated: bool) -> dict[str, str]:
    """As ONNX's properties have it: text as it is, and anything else as JSON."""
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}
    lists = {key: v for key, v in metadata.items() if comma_separated and isinstance(v, list)}
    return texts | {key: _joined(key, items, ",;") for key, items in lists.items()}


def _joined(key: str, value: object, separators: str) -> str:
    if isinstance(value, list) and separators:
        return separators[0].join(_joined(key, item, separators[1:]) for item in value)
    if isinstance(value, list | dict) or {",", ";"} & set(str(value)):
        raise ValueError(f"metadata[{key!r}] cannot be separated by commas: it holds {value!r}.")
    text = str(int(value) if isinstance(value, bool) else value)
    return {"Infinity": "inf", "-Infinity": "-inf"}.get(text, text)


def _infinity(constant: str) -> str:
    if constant == "NaN":
        raise ValueError("it holds NaN")
    return constant


def _as_list(value: object) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise ValueError(f"it holds a {type(value).__name__}")


def step_model_facts(model: StepModel | None, spec: Spec) -> dict[str, Any]:
    """With the size of each entry that it is for, under the name that a log has it by."""
    entries = {flat_name(path): leaf.size for path, leaf in vector_entries(spec).leaves()}
    if model is None or model.observation_size != sum(entries.values()):
        return {}
    section = step_model_section(model, is_exact=False)
    return {name: {**stored, "entries": entries} for name, stored in section.items()}


def describe(
    signature: Signature,
    run: Runner,
    example: list[Tensor],
    real: list[Tensor] | None,
    facts: Mapping[str, object],
) -> str:
    """`example` is one batch that the file takes."""
    description: dict[str, object] = {
        "version": VERSION,
        "batch_size": signature.batch_size,
        "inputs": _tensor_types(signature.input_names, example),
        "outputs": _tensor_types(signature.output_names, run(example)),
        "state": signature.state_names,
        "like": signature.like,
        **facts,
    }
    if real is not None:
        rows, outputs = len(real[0]), outputs_on(real, run, signature)
        description["check"] = {
            "inputs": [_json_numbers(x) for x in real],
            # A fixed batch was filled up.
            "outputs": [_json_numbers(y[:rows] if signature.batch_size else y) for y in outputs],
            "tolerance": TOLERANCE,
        }
    return json.dumps(description, allow_nan=False)


def _json_numbers(tensor: Tensor) -> Any:
    """JSON has no number for an infinity, such as a masked logit, or NaN. They become strings."""
    return json.loads(json.dumps(tensor.tolist()), parse_constant=str)


def _tensor_types(names: list[str], tensors: list[Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(x.shape[1:]), "dtype": str(x.dtype).removeprefix("torch.")}
        for name, x in zip(names, tensors, strict=True)
    ]
