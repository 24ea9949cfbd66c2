"""`torchnorm.save` and `torchnorm.load`."""

from typing import Any

import torch

from torchnorm import files
from torchnorm.agents._base import Agent, rebuild_agent, unpack
from torchnorm.agents._compiled import uncompiled
from torchnorm.files import archive


def save(agent_or_trainer: Any, path: files.FilePath) -> None:
    """Write one file, atomically. A trainer's file also holds all that `resume` needs."""
    source = uncompiled(agent_or_trainer)
    if isinstance(source, Agent):
        archive.write(path, {"agent": agent_content(source)})
    elif hasattr(source, "write_run"):
        source.write_run(path)
    else:
        raise TypeError(
            f"torchnorm.save takes a torchnorm agent or trainer, got {type(source).__name__}."
            " For a module of your own, torch.save(module.state_dict(), path) holds everything."
        )


def load(path: files.FilePath, device: str | torch.device | None = None) -> Agent:
    """The agent in a file from `torchnorm.save`, or from `torch.save` of it or its `state_dict`.

    It is on the CPU unless `device` says otherwise, wherever it was saved.
    """
    content = archive.read(path)
    with files.blaming(path):
        agent = agent_in(content)
    return agent if device is None else agent.to(device)


def agent_content(agent: Agent) -> dict[str, Any]:
    return {"description": agent.describe_design(), "state": agent.uncompiled_state()}


def agent_in(content: Any) -> Agent:
    if isinstance(content, Agent):
        return content
    description, state = unpack(content)
    if description is None:
        raise ValueError(
            "it is a state_dict that does not describe its network. Build the module and call "
            "load_state_dict; `torchnorm inspect` shows what is inside."
        )
    return rebuild_agent(description, state)
