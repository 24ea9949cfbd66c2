"""What can be imported from a file of unknown kind, and the call that does it."""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchnorm.files import FilePath
from torchnorm.files.inert import attributes
from torchnorm.importers.gymnasium import from_gymnasium, holds_statistics
from torchnorm.importers.sb3.agent import agent_from_sb3
from torchnorm.importers.sb3.vec_normalize import from_sb3
from torchnorm.importers.state_dicts import Checkpoint, Unsaved, from_state_dict
from torchnorm.importers.statistics import MAX_KEYS


class Importable(NamedTuple):
    what: str
    call: str
    result: nn.Module
    prefix: str = ""  # where it lies in the file


def model_in(path: FilePath) -> Importable:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No statistics were given")
        agent: Any = agent_from_sb3(path)
    has_statistics = agent.obs_norm is not None or agent.reward_norm is not None
    stats = [] if has_statistics else ["stats=<its VecNormalize file, if it had one>"]
    return Importable("SB3 model", _call(agent_from_sb3, path, *stats), agent)


def statistics_in(
    path: FilePath, content: Any, as_tensor: Callable[[Any], Tensor]
) -> list[Importable]:
    """`content` is what the file at `path` holds."""
    if "ret_rms" in attributes(content):
        return [Importable("SB3 VecNormalize", _call(from_sb3, path), from_sb3(path))]
    if holds_statistics(content):
        what = "statistics of gymnasium or Tianshou"
        return [Importable(what, _call(from_gymnasium, path), from_gymnasium(path))]
    checkpoint = Checkpoint(content, as_tensor)
    if len(checkpoint.found) > MAX_KEYS:
        raise ValueError(f"it is past the limit of {MAX_KEYS} normalizers.")
    return [
        Importable(
            f"{found.peer}, {checkpoint.role(name)!s}",
            _call(from_state_dict, path, f"prefix={name!r}"),
            checkpoint.obs_norm(name, Unsaved()),
            name,
        )
        for name, found in checkpoint.found.items()
    ]


def _call(function: Callable[..., Any], path: FilePath, *arguments: str) -> str:
    listing = ", ".join([repr(os.fspath(path)), *arguments])
    return f"torchnorm.importers.{function.__name__}({listing})"
