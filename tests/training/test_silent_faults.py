"""A run that cannot learn, or whose numbers would mislead, is mended or says so."""

import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box

import torchnorm
from tests.support.runs import Recorder, short_run
from torchnorm.adapters.sb3 import normalized
from torchnorm.agents import PPOAgent
from torchnorm.training import SaveBest, resume


class Costs(gym.Env):
    """Observations near 100. A whole episode returns -10; a share of them blows up at step 2."""

    observation_space, action_space = Box(70, 130, (1,)), Box(-1, 1, (1,))

    def __init__(self, blow_ups=0.0):
        self.blow_ups = blow_ups

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([100]), {}

    def step(self, action):
        self.time += 1
        is_bad = self.time == 2 and self.np_random.random() < self.blow_ups
        return (
            np.float32([100 + self.time]),
            math.nan if is_bad else -1.0,
            False,
            self.time == 10,
            {},
        )


def inputs_with_gradients(layer):
    seen = []
    layer.register_forward_pre_hook(lambda _, x: seen.extend(x * torch.is_grad_enabled()))
    return seen


def test_ppos_first_gradient_step_sees_normalized_observations():
    trainer = short_run("ppo", env_fn=Costs)
    seen = inputs_with_gradients(trainer.agent.actor.layers[0])
    trainer.learn(96)
    assert seen[0].abs().max() < 2 and seen[0].std() > 0.5
    assert trainer.agent.obs_norm.running_count == 96


def test_so_does_that_of_a_normalized_sb3_model():
    model = normalized(sb3.PPO)("MlpPolicy", Costs(), n_steps=64, n_epochs=1)
    seen = inputs_with_gradients(model.policy.mlp_extractor.policy_net[0])
    model.learn(128)
    assert seen[0].abs().max() < 2 and seen[0].std() > 0.5
    assert model.obs_norm.running_count == 128


def batch_of(make):
    return lambda: gym.vector.SyncVectorEnv([make] * 2)


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("wrap", [lambda make: make, batch_of])
@pytest.mark.parametrize("blow_ups,is_saved", [(0.5, False), (0, True)])
def test_episodes_that_a_nan_cut_off_are_no_returns_and_no_best(blow_ups, is_saved, wrap, tmp_path):
    callbacks = [recorder := Recorder(), SaveBest(tmp_path / "best.pt")]
    trainer = short_run("ppo", env_fn=wrap(lambda: Costs(blow_ups)), callbacks=callbacks).learn(200)
    assert {episode.total_reward for episode in recorder.episodes} == {trainer.mean_return} == {-10}
    assert recorder.metrics[-1]["charts/cut_share"] == pytest.approx(blow_ups, abs=0.25)
    assert (tmp_path / "best.pt").exists() == is_saved


def test_a_policy_that_gives_nan_has_no_return():
    with pytest.warns(RuntimeWarning, match="given as NaN"):
        result = torchnorm.evaluate(lambda obs: np.float32([np.nan]), "Pendulum-v1", 2)
    assert np.isnan([*result.returns, result.mean_return]).all()


class Curriculum(Costs):
    """What it has counted will show only in later episodes."""

    total_steps = 0

    def step(self, action):
        self.total_steps += 1
        return super().step(action)


def walker():
    return gym.make("BipedalWalker-v3", max_episode_steps=20)


@pytest.mark.parametrize("env_fn,cause", [(Curriculum, "total_steps"), (walker, "Box2D")])
@pytest.mark.parametrize("whole_history", [False, True])
def test_a_resume_that_may_hide_another_state_says_so(env_fn, cause, whole_history, tmp_path):
    torchnorm.save(
        short_run("ppo", env_fn=env_fn, whole_history=whole_history).learn(21), tmp_path / "run"
    )
    with warnings.catch_warnings() if whole_history else pytest.warns(UserWarning, match=cause):
        warnings.filterwarnings("error" if whole_history else "always", ".*not exact")
        resume(tmp_path / "run", env_fn=env_fn, device="cpu")


@pytest.mark.parametrize(
    "options,complaint",
    [
        ({"train_every": 1000}, "too short to learn"),
        ({"learning_starts": 150, "buffer_size": 100}, "too short to learn"),
        ({"train_every": "episode"}, "no episode ended"),
    ],
)
def test_an_off_policy_run_that_never_learns_says_so(options, complaint):
    trainer = short_run("sac", "Pendulum-v1", total_timesteps=120, **options)
    with pytest.warns(UserWarning, match=complaint):
        trainer.learn()
    assert trainer._algorithm.counts["updates"] == 0


def test_a_gradient_step_for_each_of_many_environments_is_not_silent():
    with pytest.warns(UserWarning, match="which is 64 for each step"):
        short_run("sac", env_fn=Costs, num_envs=64, gradient_steps=None)


def test_td3_reports_the_same_metrics_in_every_cycle():
    options = {"policy_delay": 3, "train_every": 1, "gradient_steps": 1}
    short_run("td3", env_fn=Costs, callbacks=[recorder := Recorder()], **options).learn(270)
    assert [math.isfinite(metrics["losses/actor_loss"]) for metrics in recorder.metrics] == [
        True
    ] * 2


class TwoMotors(PPOAgent):
    def forward(self, obs):
        return super().forward(obs) * torch.tensor([1.0, -1.0])


def test_a_probe_that_could_not_be_read_is_not_written(tmp_path):
    def agent():
        return TwoMotors(
            Costs.observation_space, Costs.action_space, hidden_sizes=(16, 16), normalize_value=True
        )

    with pytest.warns(UserWarning, match="gets no probe"):
        short_run("ppo", env_fn=Costs, agent=agent(), out=tmp_path / "run").learn(20)
    assert resume(tmp_path / "run", env_fn=Costs, agent=agent()).steps == 20


def test_a_probe_that_cannot_be_read_does_not_block_a_resume(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torchnorm.info.probe.VERSION", 99)
        short_run("ppo", env_fn=Costs, out=tmp_path / "run").learn(20)
    with pytest.warns(UserWarning, match="recorded steps are left out"):
        assert resume(tmp_path / "run", env_fn=Costs).steps == 20


class Overflowing(Costs):
    observation_space = Box(-np.inf, np.inf, (1,), np.float16)

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * (1000 if self.time == 5 else 1), *rest


def test_a_value_that_its_dtype_cannot_hold_is_a_bad_value():
    with pytest.warns(RuntimeWarning, match="left out"):
        trainer = short_run("ppo", env_fn=Overflowing).learn(50)
    assert trainer.skipped_steps == 10 and trainer.agent.obs_norm.skipped == 0
