"""Writes a policy that is an export already, with what has become known about it."""

import json
from typing import Any

import torch

from torchnorm.exporting.description import VERSION
from torchnorm.files.exports import DESCRIPTION_NAME, onnx_model, scripted_bytes
from torchnorm.held import copy_without_graphs
from torchnorm.normalizers.inputs import CPU
from torchnorm.policy.kept_memory import KeptMemory
from torchnorm.policy.onnx_policy import OnnxPolicy

Export = OnnxPolicy | torch.jit.ScriptModule


def copy_of_export(
    module: Export, suffix: str, facts: dict[str, Any], texts: dict[str, str]
) -> bytes:
    """`texts` are the metadata, as ONNX's properties hold them."""
    is_onnx = isinstance(module, OnnxPolicy)
    if suffix not in ((".onnx",) if is_onnx else (".pt", ".jit")):
        raise ValueError(
            f"The policy is {'ONNX' if is_onnx else 'TorchScript'} already, and cannot become "
            f"{suffix}. Keep its format, or export the checkpoint that it came from."
        )
    known = vars(module).get("_description", {})
    facts = facts | {"metadata": {**(known.get("metadata") or {}), **(facts["metadata"] or {})}}
    added = {name: value for name, value in facts.items() if value}
    description = json.dumps({"version": VERSION, **known, **added})
    if not isinstance(module, OnnxPolicy):
        fresh = copy_without_graphs(module).eval()
        KeptMemory(fresh, fresh).reset(torch.ones(1, dtype=torch.bool), CPU)
        return scripted_bytes(fresh, description)
    model = onnx_model(module._content)
    texts = {entry.key: entry.value for entry in model.metadata_props} | texts
    del model.metadata_props[:]
    for key, value in {**texts, DESCRIPTION_NAME: description}.items():
        model.metadata_props.add(key=key, value=value)
    return bytes(model.SerializeToString())
