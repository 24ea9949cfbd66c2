"""What can be imported from a file of unknown kind, and the call that does it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchnorm.agents.base import Agent
from torchnorm.files import CheckpointError, FilePath, archive
from torchnorm.files.foreign import read_pickle
from torchnorm.files.inert import attributes
from torchnorm.files.opening import blaming, open_for_reading
from torchnorm.importers.gymnasium import from_gymnasium, holds_statistics
from torchnorm.importers.robots.rl_games import agent_from_rl_games
from torchnorm.importers.robots.rsl_rl import agent_from_rsl_rl
from torchnorm.importers.robots.runs import library_of
from torchnorm.importers.robots.skrl import agent_from_skrl
from torchnorm.importers.sb3.agent import agent_from_sb3
from torchnorm.importers.sb3.inputs import entries_of_space
from torchnorm.importers.sb3.saved_model import SavedModel, class_path
from torchnorm.importers.sb3.vec_normalize import from_sb3, statistics_in_zip
from torchnorm.importers.state_dicts import Checkpoint, Unsaved, from_state_dict
from torchnorm.importers.statistics import MAX_KEYS
from torchnorm.spaces import to_spec


class Importable(NamedTuple):
    what: str
    call: str
    result: nn.Module
    prefix: str = ""  # where it lies in the file


_ROBOT_IMPORTERS: dict[str, Callable[..., Agent]] = {
    "rsl_rl": agent_from_rsl_rl,
    "skrl": agent_from_skrl,
    "rl_games": agent_from_rl_games,
}


def robot_importer_for(path: FilePath) -> Callable[..., Agent] | None:
    with contextlib.suppress(CheckpointError), blaming(path):
        return _ROBOT_IMPORTERS.get(library_of(read_pickle(path)) or "")
    return None


def robot_agent_in(path: FilePath, **given: object) -> dict[str, object]:
    """For `inspect`: how a checkpoint becomes an agent, or why it does not."""
    if (importer := robot_importer_for(path)) is None:
        return {}
    try:
        agent = importer(path, **given)
    except CheckpointError as refusal:
        return {"not_importable": refusal.reason}
    arguments = (f"{name}={str(value)!r}" for name, value in given.items())
    return {"options": agent._options, "whole_agent": _call_text(importer, path, *arguments)}


def model_in(path: FilePath) -> Importable:
    agent = agent_from_sb3(path, stats=False)
    with open_for_reading(path) as file:
        model = SavedModel(file)
        needs_none = model.adapter_arguments() is not None or model.used_vec_normalize() is False
        doubt = "" if model.used_vec_normalize() else ", if it had one"
    stats = [] if needs_none else [f"stats=<its VecNormalize file{doubt}>"]
    return Importable("SB3 model", _call_text(agent_from_sb3, path, *stats), agent)


def unconverted_model(path: FilePath) -> tuple[dict[str, Any], list[Importable]]:
    """What can be said of an SB3 zip that cannot become an agent, and its statistics."""
    with open_for_reading(path) as file:
        model = SavedModel(file)
        facts: dict[str, object] = {"policy": class_path(model.attribute("policy_class"))}
        for name in ("observation_space", "action_space"):
            with contextlib.suppress(ValueError):
                entries = entries_of_space(model.attribute(name))
                facts[name] = str(entries.get(None) or to_spec(entries))
        facts["steps"] = model.json_value("num_timesteps")
        if model.adapter_arguments() is None:
            return facts, []
        return facts, [
            Importable("its statistics", _call_text(from_sb3, path), statistics_in_zip(model))
        ]


def any_statistics(path: FilePath, prefix: str | None = None) -> nn.Module:
    """By the importer that suits the file."""
    with blaming(path):
        content = read_pickle(path)
        if archive.is_ours(content):
            raise ValueError("it is torchnorm's own, and needs no import.")
    if "ret_rms" in attributes(content):
        return from_sb3(path)
    return from_gymnasium(path) if holds_statistics(content) else from_state_dict(path, prefix)


def statistics_in(
    path: FilePath, content: object, as_tensor: Callable[[Any], Tensor]
) -> list[Importable]:
    """`content` is what the file at `path` holds."""
    if "ret_rms" in attributes(content):
        return [Importable("SB3 VecNormalize", _call_text(from_sb3, path), from_sb3(path))]
    if holds_statistics(content):
        what = "statistics of gymnasium or Tianshou"
        return [Importable(what, _call_text(from_gymnasium, path), from_gymnasium(path))]
    checkpoint = Checkpoint(content, as_tensor)
    if len(checkpoint.found) > MAX_KEYS:
        raise ValueError(f"it is past the limit of {MAX_KEYS} normalizers.")
    return [
        Importable(
            f"{found.library}, {checkpoint.role(name)!s}",
            _call_text(from_state_dict, path, f"prefix={name!r}"),
            checkpoint.obs_norm(name, Unsaved()),
            name,
        )
        for name, found in checkpoint.found.items()
    ]


def _call_text(function: Callable[..., object], path: FilePath, *arguments: str) -> str:
    listing = ", ".join([repr(os.fspath(path)), *arguments])
    return f"torchnorm.importers.{function.__name__}({listing})"
