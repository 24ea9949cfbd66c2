"""The manual's recipes for CleanRL's scripts, against the arithmetic that they replace."""

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumStatistics

from tests.support.recipes import run_recipe
from tests.support.truth import assert_close, normalized
from torchnorm import ObsNorm, RunningMeanStd
from torchnorm.importers import from_gymnasium


def test_pixels_go_wrong_in_both_ways_that_the_manual_names():
    frames = torch.randint(0, 256, (8, 4, 84, 84), dtype=torch.uint8)
    (norm := ObsNorm((4, 84, 84), channel_dim=0, std_floor=1.0)).update(frames)
    assert len(norm(frames)[:, 0].unique()) == 256
    assert norm(frames / 255).std() < 0.01
    norm.reset()
    assert len(norm(frames).unique()) == 11
    norm.update(torch.zeros_like(frames))
    assert_close(norm(frames % 4), frames % 4)  # a blank first frame magnifies nothing


def test_td3s_target_actor_has_the_actors_statistics(tmp_path):
    recipe = run_recipe("scripts", "TD3", tmp_path)
    expected = normalized(recipe["obs"], recipe["obs"])
    assert_close(recipe["critic_input"], expected)
    assert_close(recipe["next_actions"], recipe["actor"][1:](torch.tensor(expected).float()))


def test_rnd_scales_frames_per_pixel_and_rewards_by_a_return_that_never_ends(tmp_path):
    recipe = run_recipe("scripts", "RND", tmp_path)
    frames, rewards = recipe["b_obs"][:, 3:], recipe["curiosity_rewards"].double().numpy()
    assert_close(recipe["rnd_next_obs"], normalized(frames, frames, clip=5))
    returns = [sum(0.99 ** (t - k) * rewards[k] for k in range(t + 1)) for t in range(len(rewards))]
    assert_close(recipe["scaled_rewards"], rewards / np.std(returns))
    assert {"obs_norm.running_var", "reward_norm.returns"} <= set(recipe["rnd_model"].state_dict())


def test_running_mean_std_takes_the_moments_that_rnds_script_gives_it():
    ours, theirs = RunningMeanStd(), GymnasiumStatistics(epsilon=0)
    for returns in np.random.default_rng(0).gamma(2, 3, (5, 8, 16)).astype(np.float32):
        for statistics in (ours, theirs):
            statistics.update_from_moments(returns.mean(), returns.std() ** 2, len(returns))
    assert ours.running_var.item() == pytest.approx(theirs.var, rel=1e-6)


def test_an_old_checkpoint_gives_its_old_values_on_raw_observations(tmp_path):
    recipe = run_recipe("scripts", "An old checkpoint", tmp_path)
    agent, rms, raw = recipe["agent"], recipe["env"].obs_rms, torch.randn(50, 3) * 5
    agent.obs_norm.reset_parameters()
    agent.load_state_dict(torch.load(tmp_path / "new.pt", weights_only=True))
    as_wrapped = np.clip((raw.numpy() - rms.mean) / np.sqrt(rms.var + 1e-8), -10, 10)
    old_values = recipe["critic"](torch.tensor(as_wrapped).float())
    assert_close(agent.critic(agent.obs_norm(raw)), old_values)
    with_returns = {**recipe["old"], "return_rms": GymnasiumStatistics(epsilon=7)}
    assert from_gymnasium(with_returns, clip=10).reward_norm.running_count == 7
