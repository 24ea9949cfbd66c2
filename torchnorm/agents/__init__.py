"""Agents that hold everything that decides an action."""

from torchnorm.agents.off_policy import SACAgent, TD3Agent, TQCAgent
from torchnorm.agents.ppo import PPOAgent
from torchnorm.agents.recurrent import RecurrentAgent

__all__ = ["PPOAgent", "RecurrentAgent", "SACAgent", "TD3Agent", "TQCAgent"]
