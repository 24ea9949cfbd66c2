"""Notices a feature that is mostly clipped, under statistics that can no longer follow it."""

import warnings

import torch

from torchnorm.agents.base import Agent
from torchnorm.features import feature_names, features_text
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.stats import is_learning, reaches_clip
from torchnorm.spaces import pick

MOSTLY = 0.5
WINDOW = 2000  # rows; fewer may be one odd episode
INERT = 200  # statistics of this many windows or cycles hardly move any more


class ClippingWatch:
    """It works on the device. The loop reads `worst` along with a cycle's metrics."""

    def __init__(self, agent: Agent, device: torch.device) -> None:
        leaves = [] if agent.obs_norm is None else agent.obs_norm._leaves()
        self._agent = agent
        self._norms = {path: norm for path, norm in leaves if len(norm._sample().shape) == 1}
        self._shares = {p: torch.zeros_like(norm.running_mean) for p, norm in self._norms.items()}
        self.worst = torch.zeros((), device=device)

    def look(self, obs: Observation, steps_per_cycle: int) -> None:
        """`obs` is a sample of one cycle's raw observations."""
        weight = min(steps_per_cycle / WINDOW, 1.0)
        for path, norm in self._norms.items():
            is_clipped = reaches_clip(norm, pick(obs, path))
            is_inert = norm.running_count > INERT * max(steps_per_cycle, WINDOW)
            is_stuck = is_clipped & (is_inert | ~is_learning(norm))
            self._shares[path].lerp_(is_stuck.double().mean(0), weight)
        if self._shares:
            self.worst = torch.cat(list(self._shares.values())).max()

    def warn_if(self, worst: float) -> None:
        """Once in a run."""
        if worst <= MOSTLY:
            return
        shares, self._norms, self._shares = self._shares, {}, {}
        self.worst = torch.zeros_like(self.worst)
        for path, share in shares.items():
            if (is_clipped := share > MOSTLY).any():
                which = features_text(path, is_clipped, feature_names(self._agent.names, path))
                warnings.warn(
                    f"The networks cannot see {which}: it is mostly clipped, and the statistics "
                    "are frozen or have seen too much to follow. Unfreeze them, and train with "
                    "obs_count_limit=1e4. If the feature used to be constant, first update them "
                    "with new observations inside torchnorm.keeping_outputs(agent).",
                    stacklevel=5,
                )
