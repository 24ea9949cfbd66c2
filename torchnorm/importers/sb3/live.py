"""A live SB3 model of any algorithm, as a module that takes raw observations."""

import dataclasses
import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.envs.stack import attribute
from torchnorm.importers.sb3.inputs import is_image
from torchnorm.importers.sb3.saved_model import CHANNELS, used_vec_normalize
from torchnorm.importers.sb3.vec_normalize import from_sb3
from torchnorm.spaces import Spec, assemble, map_entries, pick, to_spec


class LivePolicy(nn.Module):
    """It shares the model's policy, and gives the actions of `predict(deterministic=True)`."""

    low: Tensor
    high: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.policy, wrapper = model.policy, model.get_vec_normalize_env()
        self.obs_norm = None if wrapper is None else from_sb3(wrapper).obs_norm
        if wrapper is None and used_vec_normalize(vars(model)):
            warnings.warn(
                "This model was trained with VecNormalize, and has none now, so it acts badly on "
                "raw observations. Load it with normalized(Algorithm).load(path, vecnormalize=).",
                stacklevel=4,
            )
        self.is_recurrent = hasattr(self.policy, "lstm_actor")
        self._policy_spec, self.action_spec = map(
            to_spec, (model.observation_space, model.action_space)
        )
        has_channels_last = getattr(model, CHANNELS, None) != "first"
        self.obs_spec = channels_last(self._policy_spec) if has_channels_last else self._policy_spec
        for name, bound in zip(("low", "high"), self.action_spec.bounds(), strict=True):
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32))
        self.to(model.device)

    def forward(self, obs: Any) -> Tensor:
        """A recurrent policy starts from an empty memory, and no action is masked."""
        if self.is_recurrent:
            return Predictions(self, deterministic=True)(obs)
        obs = obs if self.obs_norm is None else self.obs_norm(obs)
        entries = (
            _as_the_policy_takes(pick(obs, p), leaf) for p, leaf in self._policy_spec.leaves()
        )
        actions = self.policy._predict(assemble(self._policy_spec, entries), deterministic=True)
        actions = actions.reshape(-1, *self.action_spec.shape)
        if self.action_spec.kind != "Box":
            return actions
        if self.policy.squash_output:
            return self.low + 0.5 * (actions + 1) * (self.high - self.low)
        return actions.maximum(self.low).minimum(self.high)


class Predictions:
    """Acts through `predict`, with a recurrent policy's memory and the environment's masks."""

    def __init__(self, live: LivePolicy, deterministic: bool, env: Any = None) -> None:
        self._live, self._deterministic = live, deterministic
        self._memory: Any = None
        self._starts: np.ndarray | None = None
        self._masks = None
        if env is not None and "action_masks" in inspect.signature(live.policy.predict).parameters:
            self._masks = attribute(env, "action_masks")
            if self._masks is None:
                raise TypeError("A maskable model needs an environment with action_masks().")

    def reset(self, dones: Tensor | None = None) -> None:
        if dones is None:
            self._memory = None
        else:
            self._starts = dones.cpu().numpy()

    def __call__(self, obs: Any) -> Tensor:
        live, starts, self._starts = self._live, self._starts, None
        obs = obs if live.obs_norm is None else live.obs_norm(obs)
        arrays = map_entries(lambda entry: entry.cpu().numpy(), obs, live.obs_spec)
        masks = {} if self._masks is None else {"action_masks": np.asarray(self._masks())}
        actions, self._memory = live.policy.predict(
            arrays, self._memory, starts, self._deterministic, **masks
        )
        return torch.as_tensor(actions)


def channels_last(spec: Spec) -> Spec:
    """The space before SB3 has turned its images."""
    if spec.is_nested:
        return dataclasses.replace(
            spec, entries=tuple((k, channels_last(e)) for k, e in spec.entries)
        )
    return (
        dataclasses.replace(spec, shape=(*spec.shape[1:], spec.shape[0]))
        if is_image(spec)
        else spec
    )


def _as_the_policy_takes(entry: Tensor, leaf: Spec) -> Tensor:
    is_turned = is_image(leaf) and tuple(entry.shape[1:]) != leaf.shape
    return entry.permute(0, 3, 1, 2) if is_turned else entry
