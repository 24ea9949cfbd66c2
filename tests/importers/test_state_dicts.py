"""Statistics gathered by the real libraries."""

import numpy as np
import pytest
import torch
from rl_games.algos_torch.running_mean_std import RunningMeanStd
from rsl_rl.modules import EmpiricalNormalization
from skrl.resources.preprocessors.torch import RunningStandardScaler
from tensordict import TensorDict
from torchrl.envs.transforms import VecNormV2

from tests.support.truth import assert_close
from torchnorm.importers import from_state_dict


def batch():
    return torch.randn(50, 3) * torch.tensor([1e-4, 1, 30]) + torch.tensor([0.5, -2, 9])


def rsl_rl():
    module = EmpiricalNormalization(3)
    return module, module.update, module, {}


def rl_games():
    module = RunningMeanStd((3,))
    return module, module, lambda x: module.eval()(x), {}


def skrl():
    module = RunningStandardScaler(3, device="cpu")
    return module, lambda x: module(x, train=True), module, {}


def torchrl(decay):
    module = VecNormV2(["obs"], decay=decay, reduce_batch_dims=True)

    def step(x):
        data = TensorDict(
            obs=x * torch.tensor([1e-2, 1, 1]) - torch.tensor([5e-3, 0, 0]), batch_size=[50]
        )
        return module._step(data, data)["obs"]

    def apply(x):
        return module.freeze()._step(None, TensorDict(obs=x, batch_size=[50]))["obs"]

    return module, step, apply, {"decay": decay}


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "peer", [rsl_rl, rl_games, skrl, lambda: torchrl(0.999), lambda: torchrl(1.0)]
)
def test_imported_statistics_give_the_peers_outputs(peer, from_file, tmp_path):
    module, learn, apply, options = peer()
    for _ in range(200):
        learn(batch())
    state = {"model": torch.nn.Sequential(torch.nn.BatchNorm1d(3), module).state_dict()}
    torch.save({**state, "best": np.float32(3), "config": range(3)}, tmp_path / "file")
    norm = from_state_dict(tmp_path / "file" if from_file else state, **options)
    x = batch() * torch.tensor([1e-4 if options else 1, 3, 1])
    assert_close(norm(x), apply(x))


def test_several_candidates_need_a_prefix():
    modules = {"running_mean_std": RunningMeanStd((3,)), "value_mean_std": RunningMeanStd((1,))}
    state = {"model": torch.nn.ModuleDict(modules).state_dict()}
    for prefix in (None, "other"):
        with pytest.raises(
            ValueError, match=r"prefix=.*'model.running_mean_std'.*'model.value_mean"
        ):
            from_state_dict(state, prefix)
    assert from_state_dict(state, "value_mean_std.").running_mean.shape == (1,)
    with pytest.raises(ValueError, match="no statistics"):
        from_state_dict(torch.nn.BatchNorm1d(3).state_dict())
