"""Statistics and agents from other libraries, each with its own formula, and the way back."""

from torchnorm.importers._gymnasium import from_gymnasium, to_gymnasium
from torchnorm.importers._sb3 import from_sb3, to_sb3
from torchnorm.importers._sb3_model import agent_from_sb3
from torchnorm.importers._state_dicts import from_state_dict

__all__ = [
    "agent_from_sb3",
    "from_gymnasium",
    "from_sb3",
    "from_state_dict",
    "to_gymnasium",
    "to_sb3",
]
