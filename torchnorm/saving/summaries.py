"""Describes a checkpoint's content as plain data, for `inspect`."""

import io
import urllib.parse
from typing import Any

import torch

from torchnorm.agents.base import unpack
from torchnorm.envs.record import record_text
from torchnorm.features import checked_names
from torchnorm.files import archive
from torchnorm.files.foreign import entries_of
from torchnorm.files.kinds import kind_of
from torchnorm.importers.exported import read_exported
from torchnorm.importers.survey import Importable
from torchnorm.kernels import slots
from torchnorm.kernels.interface import MOMENTS
from torchnorm.kernels.torch_backend import divisor
from torchnorm.normalizers.state import check_entry, decode_settings
from torchnorm.spaces import Spec


def with_imports(summary: dict[str, Any], found: list[Importable]) -> dict[str, object]:
    """Adds the statistics that importers find, and the call for each."""
    for item in found:
        prefix = item.prefix + "." * bool(item.prefix)
        summary["normalizers"] |= _normalizers(item.result.state_dict(prefix=prefix))
    return {**summary, "imports": [{"what": item.what, "call": item.call} for item in found]}


def summarize(content: Any) -> dict[str, object]:
    """Describes an agent, or the content of a checkpoint."""
    try:
        description, state = unpack(content)
    except ValueError:  # a script's own dict or tuple, with a state_dict somewhere inside
        description = None
        state = {key: value for key, value in entries_of(content).items() if torch.is_tensor(value)}
        if not state:
            raise
    summary: dict[str, object] = {
        "contents": "agent" if isinstance(content, torch.nn.Module) else "state_dict"
    }
    sections = content if archive.is_ours(content) else {}
    if description:
        summary |= {"algorithm": description["kind"], "options": description["options"]}
        summary |= _environment(description, description["environment"])
    elif played := sections.get("environment"):  # all that a file knows about a user's module
        summary |= _environment(played, played["record"])
    if sections:
        summary["contents"] = "agent" if description else "module"
        if held := content.get("export"):
            summary["contents"], file = (
                f"{held['format']} policy",
                io.BytesIO(held["content"].numpy()),
            )
            summary["normalizer_inside"] = read_exported(file, kind_of(file)).normalizer
        summary["format_version"] = content[archive.MARKER]
        if probe := content.get("probe"):
            steps = len(probe["trace"]["seeds"])
            summary["probe"] = {"observations": steps, "recent_return": probe["recent_return"]}
        if stored := content.get("step_model"):
            summary["step_model"] = {"steps": round(stored["count"])}
        if run := content.get("trainer"):
            summary |= {
                "contents": "trainer",
                "steps": run["steps"],
                "hyperparameters": run["config"],
                "evaluations": dict(run["evaluations"]) or None,
                "curve": [(int(steps), float(mean)) for steps, mean in run.get("curve", ())],
            }
        saved, here = content["system"], archive.system_info()
        summary["system"] = saved
        summary["system_differences"] = {
            name: {"file": value, "here": here.get(name)}
            for name, value in saved.items()
            if value != here.get(name)
        }
    names = checked_names((description or sections).get("names"), None, None)
    return {**summary, "names": names, "normalizers": _normalizers(state)}


def _environment(spaces: dict[str, Any], record: Any) -> dict[str, object]:
    names = "observation_space", "action_space"
    return {
        **{name: str(Spec.from_plain(spaces[name])) for name in names},
        "env_id": record and record["id"],
        "environment": record and record_text(record),
    }


def _normalizers(state: Any) -> dict[str, dict[str, Any]]:
    found, addresses = {}, set()
    for key, mean in state.items():
        prefix = key.removesuffix("running_mean")
        if prefix == key or prefix + "settings" not in state or mean.data_ptr() in addresses:
            continue
        addresses.add(mean.data_ptr())  # a shared layer appears under each of its names
        for name in ("settings", *MOMENTS):
            shape = torch.Size([slots.COUNT]) if name == "settings" else mean.shape
            try:
                check_entry(name, state.get(prefix + name), shape)
            except ValueError as error:
                raise ValueError(f"{prefix + name}: {error}") from None
        settings, var = state[prefix + "settings"].double(), state[prefix + "running_var"]
        by_name, peak = decode_settings(settings.tolist()), state.get(prefix + "running_peak")
        found[urllib.parse.unquote(prefix.rstrip(".")) or "normalizer"] = {
            "of": "discounted returns" if prefix + "returns" in state else "samples",
            "shape": list(mean.shape),
            "count": float(state[prefix + "running_count"].max()),
            "skipped": float(state[prefix + "skipped_count"].sum()),
            **{name: by_name[name] for name in ("eps", "clip", "frozen")},
            "settings": by_name,
            "mean": mean.flatten().tolist(),
            "std": var.sqrt().flatten().tolist(),
            "divisor": divisor(var.double(), settings, peak).flatten().tolist(),
        }
    return found
