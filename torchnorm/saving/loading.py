"""`torchnorm.load`."""

import contextlib
import os
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torchnorm.agents.base import Agent
from torchnorm.files import FilePath
from torchnorm.importers.robots.runs import GivenConfig
from torchnorm.normalizers.inputs import require_float64
from torchnorm.policy.conversion import SB3Model, is_sb3_model
from torchnorm.saving.readers import open_file

Module = TypeVar("Module", bound=nn.Module)
Device = str | torch.device | None


@overload
def load(
    path: FilePath | SB3Model,
    device: Device = None,
    *,
    into: None = None,
    state: dict[Any, Any] | None = None,
    config: GivenConfig = None,
    activation: str | None = None,
) -> Agent: ...
@overload
def load(
    path: FilePath | SB3Model,
    device: Device = None,
    *,
    into: Module,
    state: dict[Any, Any] | None = None,
    config: GivenConfig = None,
    activation: str | None = None,
) -> Module: ...
def load(
    path: FilePath | SB3Model,
    device: Device = None,
    *,
    into: nn.Module | None = None,
    state: dict[Any, Any] | None = None,
    config: GivenConfig = None,
    activation: str | None = None,
) -> nn.Module:
    """Load the agent in a file, or fill a module of yours from it, and return that.

    Args:
        path: A file from `torchnorm.save`, or from `torch.save` of an agent or a `state_dict`. Or a
            checkpoint of rsl_rl, skrl or rl_games. Or an SB3 model, live or as its zip; a live one
            that cannot become an agent gives a module that shares its policy. Or an ONNX file,
            which gives a module with `act`, `reset` and `step`.
        device: Where to move the result. By default a new agent is on the CPU, wherever it was
            saved, and `into` stays where it is.
        into: A module to fill, in place of building a new agent.
        state: A dict with the entries that `save` got. Objects, tensors, arrays, generators and
            containers are filled in place, the rest is put into them, and the global generators
            are set. An optimizer needs its module as `into`.
        config: For a robot library's checkpoint: the run's config, if that is not found beside it.
        activation: For a checkpoint of rsl_rl without a config: its activation, such as `elu`.

    Raises:
        CheckpointError: The file cannot be read, or does not fit `into` or `state`. Neither has
            changed then.
    """
    if device is not None:
        require_float64(torch.device(device))
        torch.empty(0, device=device)  # a missing device fails before anything is filled
    saved = open_file(path, into, config=config, activation=activation)
    with contextlib.nullcontext() if state is None else saved.restoring_loop(state):
        loaded = saved.load()
    module = loaded if into is None else into
    return module if device is None else module.to(device)


def module_of(thing: object) -> Any:
    """Gives a file or a live SB3 model as a module. Anything else stays as it is."""
    is_file = isinstance(thing, str | os.PathLike)
    return open_file(thing).module if is_file or is_sb3_model(thing) else thing
