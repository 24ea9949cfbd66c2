"""The command that shows and plots what a file holds."""

import json as json_format
import urllib.parse
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchnorm import files
from torchnorm.agents.base import Agent, unpack
from torchnorm.cli import plots
from torchnorm.cli.terminal import File, printable
from torchnorm.envs.names import checked_names
from torchnorm.envs.record import record_text
from torchnorm.files import archive
from torchnorm.files.foreign import ForeignFile, entries_of
from torchnorm.files.inert import class_name
from torchnorm.files.kinds import TORCH_ZIPS, Kind, kind_of
from torchnorm.importers.exported import FORMATS, read_exported
from torchnorm.importers.sb3.saved_model import SavedModel
from torchnorm.importers.survey import (
    Importable,
    model_in,
    robot_agent_in,
    statistics_in,
    unconverted_model,
)
from torchnorm.kernels import slots
from torchnorm.normalizers.state import check_entry, decode_setting, padded
from torchnorm.spaces import Spec

_STATISTICS = ("running_mean", "running_var", "running_count", "skipped_count")
_SHOWN_APART = ("env_id", "system_differences", "names", "normalizers", "imports", "curve")
_NO_STATISTICS = (
    "No running means and variances were recognized. They may have been kept in a wrapper, or be "
    "here under other names, or never have existed: see docs/troubleshooting.md."
)


def inspect(file: File, /, json: bool = False, plot: Path | None = None) -> None:
    """Show what a file holds: agent, run, statistics and system.

    Args:
        file: A torchnorm file, a state_dict, an exported policy, or anything that can be imported.
        json: Print everything as JSON, with each feature's mean and spread.
        plot: Draw a run's learning curve, and each feature's mean and spread, into this PNG.
    """
    with files.blaming(file):
        summary = _summarize_file(file)
        text = json_format.dumps(summary) if json else "\n".join(map(printable, _lines(summary)))
    if plot is not None:
        if not (summary["normalizers"] or summary.get("curve")):
            raise ValueError(f"Nothing to plot. {_NO_STATISTICS}")
        plots.draw_statistics(summary["normalizers"], summary.get("curve") or [], plot)
    print(text)


def _summarize_file(path: Path) -> dict[str, Any]:
    with files.open_for_reading(path) as file:
        if (kind := kind_of(file)) is Kind.SB3_MODEL:
            try:
                model: Any = model_in(path)
            except files.CheckpointError as refusal:
                if "policy_class" not in SavedModel(file):
                    raise
                facts, found = unconverted_model(path)
                summary = {
                    "contents": "SB3 model",
                    **facts,
                    "not_importable": str(refusal.__cause__),
                }
                return _with_imports({**summary, "normalizers": {}}, found)
            summary = _summarize(model.result)
            inherited = model.result.inheritance["hyperparameters"]
            summary |= {"contents": model.what, "hyperparameters": inherited}
            return {**summary, "imports": [{"what": model.what, "call": model.call}]}
        if kind in FORMATS:
            return _summarize_export(path, file, kind)
        try:
            content = archive.read(path)
        except files.CheckpointError as refusal:
            if kind not in (Kind.PICKLE, *TORCH_ZIPS):
                raise
            return _summarize_foreign(path, file, refusal) | robot_agent_in(path)
    if isinstance(content, Agent) or archive.is_ours(content):
        return _summarize(content)
    found = statistics_in(path, content, torch.as_tensor)
    return _with_imports(_summarize(content), found) | robot_agent_in(path)


def _summarize_export(path: Path, file: BinaryIO, kind: Kind) -> dict[str, Any]:
    answer, description = read_exported(file, kind)
    summary: dict[str, Any] = {"contents": f"{FORMATS[kind]} export", "normalizer_inside": answer}
    summary |= {name: description.get(name) for name in ("inputs", "outputs", "metadata")}
    found = []
    if kind is Kind.TORCHSCRIPT:
        file.seek(0)
        scripted = ForeignFile(file)
        found = statistics_in(path, scripted.content, scripted.tensor)
    names = checked_names(description.get("names"), None, None)
    return _with_imports({**summary, "names": names, "normalizers": {}}, found)


def _summarize_foreign(path: Path, file: BinaryIO, refusal: Exception) -> dict[str, Any]:
    """A file that `torch.load` would not open safely, read without running anything."""
    foreign = ForeignFile(file)
    if archive.is_ours(foreign.content):
        raise refusal
    tensors, found = foreign.tensors(), statistics_in(path, foreign.content, foreign.tensor)
    if tensors:
        return _with_imports(_summarize(tensors), found)
    if found:
        return _with_imports({"contents": "statistics", "normalizers": {}}, found)
    if kind_of(file) is Kind.PICKLE:
        raise ValueError(f"its {class_name(foreign.content)} holds no tensors and no statistics.")
    raise refusal


def _with_imports(summary: dict[str, Any], found: list[Importable]) -> dict[str, Any]:
    for item in found:
        prefix = item.prefix + "." * bool(item.prefix)
        summary["normalizers"] |= _normalizers(item.result.state_dict(prefix=prefix))
    return {**summary, "imports": [{"what": item.what, "call": item.call} for item in found]}


def _summarize(content: Any) -> dict[str, Any]:
    try:
        description, state = unpack(content)
    except ValueError:  # a script's own dict or tuple, with a state_dict somewhere inside
        description = None
        state = {key: value for key, value in entries_of(content).items() if torch.is_tensor(value)}
        if not state:
            raise
    summary: dict[str, Any] = {"contents": "agent" if isinstance(content, Agent) else "state_dict"}
    sections = content if archive.is_ours(content) else {}
    if description:
        summary |= {"algorithm": description["kind"], "options": description["options"]}
        summary |= _environment(description, description["environment"])
    elif played := sections.get("environment"):  # all that a file knows about a user's module
        summary |= _environment(played, played["record"])
    if sections:
        summary["contents"] = "agent" if description else "module"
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


def _environment(spaces: dict[str, Any], record: Any) -> dict[str, Any]:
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
        for name in ("settings", *_STATISTICS):
            shape = torch.Size([slots.COUNT]) if name == "settings" else mean.shape
            try:
                check_entry(name, state.get(prefix + name), shape)
            except ValueError as error:
                raise ValueError(f"{prefix + name}: {error}") from None
        values = padded(state[prefix + "settings"]).tolist()
        found[urllib.parse.unquote(prefix.rstrip(".")) or "normalizer"] = {
            "of": "discounted returns" if prefix + "returns" in state else "samples",
            "shape": list(mean.shape),
            "count": float(state[prefix + "running_count"].max()),
            "skipped": float(state[prefix + "skipped_count"].sum()),
            **{name: decode_setting(values, name) for name in ("eps", "clip", "frozen")},
            "mean": mean.flatten().tolist(),
            "std": state[prefix + "running_var"].sqrt().flatten().tolist(),
        }
    return found


def _lines(summary: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in summary.items():
        if name not in _SHOWN_APART and value is not None:
            if isinstance(value, dict):
                value = ", ".join(f"{key}={item}" for key, item in value.items())
            lines.append(f"{name.replace('_', ' ')}: {value}")
    if "system" in summary:
        differences = summary["system_differences"].items()
        changes = [f"{name} {pair['file']} (here {pair['here']})" for name, pair in differences]
        lines.append(f"differs from this machine in: {', '.join(changes) or 'nothing'}")
    for place, names in entries_of(summary.get("names") or {}).items():
        lines.append(f"names of {place}: {', '.join(f'{i} {n}' for i, n in enumerate(names))}")
    for name, norm in summary["normalizers"].items():
        flags = (", frozen" if norm["frozen"] else "") + (
            "" if norm["count"] else ", NEVER UPDATED"
        )
        lines.append(
            f"{name}: shape {tuple(norm['shape'])}, {norm['count']:,.0f} {norm['of']}, "
            f"{norm['skipped']:.0f} skipped, eps {norm['eps']:g}, clip {norm['clip']}{flags}"
        )
        for column in ("mean", "std"):
            shown = " ".join(f"{value:9.3g}" for value in norm[column][:8])
            lines.append(f"  {column:<4} {shown}{' ...' if len(norm[column]) > 8 else ''}")
    lines += [f"import ({item['what']}): {item['call']}" for item in summary.get("imports", ())]
    is_answered = any(map(summary.get, ("normalizers", "imports", "normalizer_inside")))
    return lines if is_answered else [*lines, _NO_STATISTICS]
