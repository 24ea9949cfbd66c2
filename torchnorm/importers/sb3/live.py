"""A live SB3 model of any algorithm, as a module that takes raw observations."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.envs.stack import is_a, normalizing_layers
from torchnorm.importers.sb3.inputs import is_image
from torchnorm.importers.sb3.saved_model import CHANNELS, used_vec_normalize
from torchnorm.importers.sb3.vec_normalize import from_sb3
from torchnorm.normalizers.inputs import Observation
from torchnorm.spaces import Spec, assemble, map_entries, pick, to_spec


class LivePolicy(nn.Module):
    """It shares the model's policy, and gives the actions of `predict(deterministic=True)`."""

    low: Tensor
    high: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.policy, wrapper = model.policy, model.get_vec_normalize_env()
        self.obs_norm = None if wrapper is None else from_sb3(wrapper).obs_norm
        self.missing_statistics = _why_statistics_are_missing(model)
        self.is_recurrent = hasattr(self.policy, "lstm_actor")
        self._policy_spec, self.action_spec = map(
            to_spec, (model.observation_space, model.action_space)
        )
        has_channels_last = getattr(model, CHANNELS, None) != "first"
        self.obs_spec = channels_last(self._policy_spec) if has_channels_last else self._policy_spec
        for name, bound in zip(("low", "high"), self.action_spec.bounds(), strict=True):
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32))
        self.to(model.device)

    def forward(self, obs: Observation) -> Tensor:
        """A recurrent policy starts from an empty memory, and no action is masked."""
        if self.is_recurrent:
            return self.predict(obs, None, None, deterministic=True)[0]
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

    def predict(
        self,
        obs: Observation,
        memory: object,
        starts: Tensor | None,
        deterministic: bool,
        **masks: object,
    ) -> tuple[Tensor, object]:
        """Gives the actions and the new memory of the policy's own `predict`, for raw `obs`."""
        obs = obs if self.obs_norm is None else self.obs_norm(obs)
        arrays = map_entries(lambda entry: entry.cpu().numpy(), obs, self.obs_spec)
        flags = None if starts is None else starts.cpu().numpy()
        actions, memory = self.policy.predict(arrays, memory, flags, deterministic, **masks)
        return torch.as_tensor(actions), memory


def _why_statistics_are_missing(model: Any) -> str | None:
    """Gives a refusal for a model whose observations were normalized by something left behind."""
    wrappers = [] if model.env is None else normalizing_layers(model.env, "observations")
    if others := [wrapper for wrapper in wrappers if not is_a(wrapper, "VecNormalize")]:
        is_ours = "_obs_norm" in vars(others[0])
        stats = "env.get_wrapper_attr('obs_norm')" if is_ours else "importers.from_gymnasium(env)"
        return (
            "A wrapper in this model's environment normalizes its observations, and those "
            "statistics would be lost. Save the model, and join them to it with "
            f"importers.agent_from_sb3(path, stats={stats})."
        )
    if not wrappers and used_vec_normalize(vars(model)):
        return (
            "This model was trained with VecNormalize, and has none now, so it would act on raw "
            "observations. Load it with normalized(Algorithm).load(path, vecnormalize=)."
        )
    return None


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
