"""What must also work on CleanRL's own pins. `scripts/version_sets.sh` runs this file there."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.truth import assert_close, normalized
from torchnorm import ObsNorm, RewardNorm, wrappers

on_old_gymnasium = pytest.mark.skipif(gym.__version__ >= "1", reason="needs gymnasium 0.29")


def test_single_wrappers_normalize_and_save():
    raw, norm = gym.make("Pendulum-v1"), ObsNorm(3)
    env = wrappers.NormalizeReward(
        wrappers.NormalizeObservation(gym.make("Pendulum-v1"), norm=norm)
    )
    seen, action = [raw.reset(seed=0)[0]], np.ones(1, np.float32)
    env.reset(seed=0)
    for _ in range(20):
        seen.append(raw.step(action)[0])
        assert_close(env.step(action)[0], normalized(seen[-1], seen))
    loaded = torch.nn.ModuleDict({"obs_norm": ObsNorm(3), "reward_norm": RewardNorm()})
    loaded.load_state_dict(wrappers.find_normalizers(env).state_dict())
    assert loaded["reward_norm"].running_var.item() == env.return_rms.var > 1
    assert gym.make(env.spec).get_wrapper_attr("obs_norm") is norm


@on_old_gymnasium
def test_what_needs_more_says_so():
    with pytest.raises(ImportError, match=r"need gymnasium 1\.1"):
        wrappers.vector.NormalizeObservation(gym.make("Pendulum-v1"))
