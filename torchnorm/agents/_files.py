"""An agent as a section of a file."""

from typing import Any

from torchnorm.agents._base import Agent, rebuild_agent, unpack


def agent_content(agent: Agent) -> dict[str, Any]:
    return {"description": agent.describe_design(), "state": agent.uncompiled_state()}


def agent_in(content: Any) -> Agent:
    if isinstance(content, Agent):
        return content
    description, state = unpack(content)
    if description is None:
        raise ValueError(
            "it is a state_dict that does not describe its network. Build the module and pass it "
            "as into=, or with --policy; `torchnorm inspect` shows what is inside."
        )
    return rebuild_agent(description, state)
