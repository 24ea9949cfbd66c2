"""Lets float64 observations reach a normalized SB3 policy's extractor, which SB3 would round."""

import functools

import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from torchnorm.adapters.sb3_extractor import NormalizingExtractor


def keep_float64(policy: nn.Module) -> None:
    """Changes the class of each network, since SB3's own methods reach past an instance's."""
    for network in policy.modules():
        if isinstance(network, BaseModel) and not isinstance(network, _Exact):
            stock: type = type(network)
            network.__class__ = _exact_class(stock)


class _Exact(BaseModel):
    def extract_features(
        self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor
    ) -> Tensor:
        inputs = preprocess_obs(obs, self.observation_space, self.normalize_images)
        if isinstance(features_extractor, NormalizingExtractor):
            for path in features_extractor._float64_entries:
                if isinstance(obs, dict) and isinstance(inputs, dict):
                    inputs[str(path[0])] = obs[str(path[0])]
                elif isinstance(obs, Tensor) and obs.dtype == torch.float64:
                    inputs = obs
        features: Tensor = features_extractor(inputs)
        return features

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _blank, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _exact_class(stock: type) -> type[BaseModel]:
    return type(stock.__name__, (stock, _Exact), {"__module__": stock.__module__})


def _blank(stock: type) -> BaseModel:
    return object.__new__(_exact_class(stock))
