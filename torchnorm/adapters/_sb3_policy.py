"""Puts normalizers into the policy of an SB3 model, and makes its networks share them."""

from collections.abc import Mapping
from typing import Any

import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn

from torchnorm.adapters._sb3_envs import keys_to_normalize
from torchnorm.adapters.sb3_extractor import NormalizingExtractor
from torchnorm.normalizers.base import normalizers_in

_EXTRACTOR_NAMES = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


def normalizing_extractors(policy: nn.Module) -> list[NormalizingExtractor]:
    return [module for module in policy.modules() if isinstance(module, NormalizingExtractor)]


def add_normalizers(
    model: Any,
    norm_obs: bool,
    norm_obs_keys: list[str] | None,
    norm_reward: bool,
    stacks: list[dict[str, Any]] | None = None,
) -> None:
    """Wraps the policy's extractors, and has `policy_kwargs` build the same when it is loaded.

    The parameters stay the very tensors that the optimizers know.
    """
    policy, space = model.policy, model.observation_space
    arguments = {
        "extractor_class": policy.features_extractor_class,
        "extractor_kwargs": policy.features_extractor_kwargs,
        "norm_obs": norm_obs,
        "norm_obs_keys": keys_to_normalize(space, norm_obs_keys) if norm_obs else None,
        "norm_reward": norm_reward,
    }
    if stacks:
        arguments["stacks"] = stacks
    changes: dict[str, object] = {
        "features_extractor_class": NormalizingExtractor,
        "features_extractor_kwargs": arguments,
    }
    if policy.features_extractor_class is NatureCNN:
        changes["net_arch"] = policy.net_arch  # its default depends on the extractor's class
    model.policy_kwargs = {**model.policy_kwargs, **changes}
    policy.features_extractor_class = NormalizingExtractor
    policy.features_extractor_kwargs = arguments
    with torch.random.fork_rng(devices=[]):  # a seed gives the same run as with the stock class
        _wrap_extractors(policy)
        _check_that_it_would_load(model)
    policy.to(model.device)


def without_normalizers(policy_kwargs: dict[str, Any]) -> dict[str, object]:
    if policy_kwargs.get("features_extractor_class") is not NormalizingExtractor:
        return policy_kwargs
    arguments = policy_kwargs["features_extractor_kwargs"]
    return {
        **policy_kwargs,
        "features_extractor_class": arguments["extractor_class"],
        "features_extractor_kwargs": arguments["extractor_kwargs"],
    }


def require_same_kwargs(given: Mapping[str, object], stored: dict[str, object]) -> None:
    """SB3's check of `load(policy_kwargs=)`, which allows for what `add_normalizers` adds."""
    added = "features_extractor_class", "features_extractor_kwargs", "net_arch"
    own = {k: v for k, v in without_normalizers(stored).items() if k in given or k not in added}
    if given not in (own, stored):
        raise ValueError(f"The given policy_kwargs, {given}, are not the stored ones, {own}.")


def share_normalizers(model: Any) -> None:
    """Gives actor, critics and targets one set of statistics, so that none can lag."""
    first, *others = extractors = normalizing_extractors(model.policy)
    _stop_copying_statistics_to_targets(model)
    for other in others:
        other.obs_norm, other.reward_norm = first.obs_norm, first.reward_norm
    for extractor in extractors:
        extractor.is_fed = True


def _wrap_extractors(policy: Any) -> None:
    wrappers: dict[nn.Module, NormalizingExtractor] = {}  # a shared extractor stays shared
    for network in [module for module in policy.modules() if isinstance(module, BaseModel)]:
        for name in _EXTRACTOR_NAMES:
            if (extractor := getattr(network, name, None)) is None:
                continue
            if extractor not in wrappers:
                wrappers[extractor] = policy.make_features_extractor()
                wrappers[extractor].extractor = extractor
                wrappers[extractor].training = extractor.training
            setattr(network, name, wrappers[extractor])


def _check_that_it_would_load(model: Any) -> None:
    """Builds the policy as `load` will, since finding out after the training is too late."""
    complaint = (
        f"{type(model.policy).__name__} cannot be normalized. A policy must take "
        "features_extractor_class and features_extractor_kwargs from policy_kwargs, and read its "
        "observations through that extractor."
    )
    kwargs = dict(model.policy_kwargs)
    if isinstance(model, OnPolicyAlgorithm) and model.use_sde:
        kwargs["use_sde"] = True
    try:
        rebuilt = model.policy_class(
            model.observation_space, model.action_space, model.lr_schedule, **kwargs
        )
    except (TypeError, AttributeError) as error:
        raise TypeError(complaint) from error
    is_same = rebuilt.state_dict().keys() == model.policy.state_dict().keys()
    if not is_same or not normalizing_extractors(rebuilt):
        raise TypeError(complaint)


def _stop_copying_statistics_to_targets(model: Any) -> None:
    """SB3 lists buffers named `running_*` as batch-norm statistics, to copy them to the targets.

    It clears the target and then adds the source, which wipes a buffer that is both.
    """
    ours = {b.data_ptr() for norm in normalizers_in(model.policy) for b in norm.buffers()}
    for listed in vars(model).values():
        if isinstance(listed, list) and all(isinstance(item, Tensor) for item in listed):
            listed[:] = [tensor for tensor in listed if tensor.data_ptr() not in ours]
