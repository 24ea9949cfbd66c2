"""Statistics and agents from other libraries, each with its own formula, and the way back."""

from torchnorm.importers.datasets import from_dataset_statistics
from torchnorm.importers.gymnasium import from_gymnasium, to_gymnasium
from torchnorm.importers.robots.rl_games import agent_from_rl_games
from torchnorm.importers.robots.rsl_rl import agent_from_rsl_rl
from torchnorm.importers.robots.skrl import agent_from_skrl
from torchnorm.importers.sb3.agent import agent_from_sb3
from torchnorm.importers.sb3.vec_normalize import from_sb3, to_sb3
from torchnorm.importers.state_dicts import from_state_dict

__all__ = [
    "agent_from_rl_games",
    "agent_from_rsl_rl",
    "agent_from_sb3",
    "agent_from_skrl",
    "from_dataset_statistics",
    "from_gymnasium",
    "from_sb3",
    "from_state_dict",
    "to_gymnasium",
    "to_sb3",
]
