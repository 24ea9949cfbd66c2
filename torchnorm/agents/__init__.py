"""Agents that hold everything that decides an action."""

from torchnorm.agents._ppo import PPOAgent
from torchnorm.agents._sac import SACAgent

__all__ = ["PPOAgent", "SACAgent"]
