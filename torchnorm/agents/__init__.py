"""Agents that hold everything that decides an action."""

from torchnorm.agents._ppo import PPOAgent
from torchnorm.agents._sac import SACAgent, TQCAgent
from torchnorm.agents._td3 import TD3Agent

__all__ = ["PPOAgent", "SACAgent", "TD3Agent", "TQCAgent"]
