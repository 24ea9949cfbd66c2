"""Agents that hold everything that decides an action."""

from torchnorm.agents.off_policy import SACAgent, TD3Agent, TQCAgent
from torchnorm.agents.ppo import PPOAgent

__all__ = ["PPOAgent", "SACAgent", "TD3Agent", "TQCAgent"]
