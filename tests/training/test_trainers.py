import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests.support.envs import Glitch
from tests.support.runs import Recorder, short_run
from tests.support.truth import assert_same, assert_statistics, snapshot
from torchnorm.agents import PPOAgent
from torchnorm.envs.source import Transition
from torchnorm.training import PPO
from torchnorm.wrappers import NormalizeObservation


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_every_stored_row_is_a_real_transition_and_counts_once(kind):
    options = {"env_kwargs": {"max_episode_steps": 10}, "callbacks": [seen := Recorder()]}
    trainer = short_run(kind, "Pendulum-v1", **options).learn(48)
    steps = Transition(*map(torch.cat, zip(*seen.steps, strict=True)))
    assert steps.ended.nonzero().flatten().tolist() == [9, 19, 29, 39]
    assert_same((steps.next_obs[:-1] == steps.obs[1:]).all(1), ~steps.ended[:-1])
    assert_statistics(trainer.agent.obs_norm, steps.obs)
    assert trainer.agent.reward_norm.running_count == 48


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_reaches_neither_statistics_nor_weights(kind, value):
    trainer = short_run(kind, env_fn=lambda: Glitch(gym.make("Pendulum-v1"), 30, value))
    with pytest.warns(RuntimeWarning, match="The environment gave NaN"):
        trainer.learn(144)
    assert trainer.skipped_steps == 1
    assert trainer.agent.reward_norm.running_count == 143
    assert all(tensor.isfinite().all() for tensor in trainer.agent.state_dict().values())


def test_progress_and_tensorboard_report_returns(tmp_path, capsys):
    trainer = short_run("ppo", "CartPole-v1", progress=True, log_dir=tmp_path).learn(200)
    assert f"mean_return={trainer.mean_return:.1f}" in capsys.readouterr().err
    log = EventAccumulator(str(tmp_path)).Reload()
    episodes = log.Scalars("charts/episodic_return")
    assert np.cumsum([event.value for event in episodes]).tolist() == [
        event.step for event in episodes
    ]
    assert [event.step for event in log.Scalars("losses/value_loss")] == [48, 96, 144, 192]


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ({"env_id": "Nowhere-v0"}, "Cannot make the environment 'Nowhere-v0'"),
        ({}, "Give either"),
        ({"env_fn": lambda: NormalizeObservation(gym.make("Pendulum-v1"))}, "already normalizes"),
        (
            {"env_fn": lambda: gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"))},
            "already normalizes",
        ),
        ({"env_id": "Pendulum-v1", "gamma": 2}, "gamma must be between"),
        ({"env_id": "Pendulum-v1", "num_envs": 0}, "num_envs must be"),
        ({"env_id": "Pendulum-v1", "num_steps": 8}, "Lower num_minibatches"),
        ({"env_id": "Pendulum-v1", "learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"env_id": "Pendulum-v1", "n_steps": 8}, "Did you mean 'num_steps'"),
        ({"env_id": "Pendulum-v1", "tensorboard_log": "a"}, "Did you mean 'log_dir'"),
        ({"env_id": "Pendulum-v1", "hidden_sizes": "256"}, "hidden_sizes must be"),
        ({"env_id": "Pendulum-v1", "hidden_sizes": (2.5,)}, "hidden_sizes must be"),
        ({"env_id": "Pendulum-v1", "normalize_obs": "no"}, "True or False"),
        ({"env_id": "Pendulum-v1", "overwrite": "never", "out": "a"}, "True or False"),
        ({"env_id": "Pendulum-v1", "actor_keys": ["policy"]}, "does not fit"),
        ({"env_id": "Pendulum-v1", "callbacks": [print]}, "instances of"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PPO(**arguments)


def test_options_are_read_as_they_were_meant():
    options = {"hidden_sizes": np.array([8, 4]), "normalize_obs": "false", "normalize_reward": 0}
    options |= {"seed": np.int64(3), "total_timesteps": 1e4, "anneal_lr": np.True_}
    config = PPO("CartPole-v1", activation=torch.nn.ReLU, **options).config
    meant = [(8, 4), False, False, 3, 10_000, True]
    assert [repr(getattr(config, name)) for name in options] == list(map(repr, meant))
    assert PPOAgent(3, 1, normalize_obs="False", normalize_value="false").value_norm is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_learning_is_the_same_where_the_caller_has_turned_gradients_off(mode):
    trainer, expected = short_run("ppo", "CartPole-v1"), short_run("ppo", "CartPole-v1").learn(48)
    with mode():
        trainer.learn(48)
    assert_same(snapshot(trainer.agent), snapshot(expected.agent))


def test_a_replaced_config_reaches_the_algorithm():
    trainer = short_run("ppo", "CartPole-v1", callbacks=[seen := Recorder()])
    trainer.config = dataclasses.replace(trainer.config, learning_rate=0.5)
    trainer.learn(48)
    assert seen.metrics[0]["charts/learning_rate"] == 0.5


def test_a_layer_with_reentrant_checkpointing_learns():
    agent = PPOAgent(4, gym.spaces.Discrete(2), hidden_sizes=(16, 16), normalize_value=True)
    layer, before = agent.actor.layers[2], agent.actor.layers[2].weight.clone()
    layer.forward = lambda x, forward=layer.forward: checkpoint(forward, x, use_reentrant=True)
    short_run("ppo", "CartPole-v1", agent=agent).learn(48)
    assert not torch.equal(layer.weight, before)


def test_learning_past_the_schedule_is_refused():
    with pytest.raises(ValueError, match="Raise total_timesteps"):
        short_run("ppo", "Pendulum-v1").learn(801)


def test_evaluation_gives_raw_returns_and_changes_nothing():
    agent, env = short_run("ppo", "CartPole-v1").learn(96).agent, gym.make("CartPole-v1")
    before, result = snapshot(agent), torchnorm.evaluate(agent, env, episodes=3)
    assert result.returns == result.lengths
    assert result == torchnorm.evaluate(agent, "CartPole-v1", episodes=3)
    assert_same(snapshot(agent), before)
    assert agent.training
    with pytest.raises(ValueError, match="already normalizes"):
        torchnorm.evaluate(agent, gym.wrappers.NormalizeObservation(env))
    with pytest.raises(ValueError, match="does not fit"):
        torchnorm.evaluate(agent, "Pendulum-v1")


def test_a_wrapper_that_holds_the_agents_normalizer_never_updates_it():
    agent = short_run("ppo", "CartPole-v1").learn(48).agent
    env = NormalizeObservation(gym.make("CartPole-v1"), norm=agent.obs_norm, collect_only=True)
    with pytest.warns(UserWarning, match="trained on"):
        torchnorm.evaluate(agent, env, 1)
    with pytest.raises(ValueError, match="count twice"):
        PPO(env_fn=lambda: env, agent=agent)
    assert agent.obs_norm.running_count[0] == 48


def test_a_diverged_run_stops_and_keeps_its_last_checkpoint(tmp_path):
    trainer = short_run("ppo", "CartPole-v1", out=tmp_path / "run", checkpoint_every=48).learn(48)
    before = snapshot(trainer.agent)
    next(trainer.agent.actor.parameters()).register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(RuntimeError, match="diverged"):
        trainer.learn()
    with pytest.raises(RuntimeError, match="diverged"):
        torchnorm.save(trainer, tmp_path / "run")
    assert trainer.steps == 96
    assert_same(snapshot(torchnorm.load(tmp_path / "run")), before)


def test_a_given_agent_brings_its_options_and_none_is_ignored():
    agent = PPOAgent(4, gym.spaces.Discrete(2), hidden_sizes=(8,), gamma=0.9)
    config = PPO("CartPole-v1", agent=agent).config
    assert (config.hidden_sizes, config.gamma, agent.reward_norm.gamma) == ((8,), 0.9, 0.9)
    with pytest.raises(ValueError, match="the agent has True"):
        PPO("CartPole-v1", agent=agent, normalize_obs=False)
    with pytest.warns(UserWarning, match="trained on CartPole-v1"):
        PPO("CartPole-v1", env_kwargs={"max_episode_steps": 9}, agent=agent)


class BadFirstReset(gym.Wrapper):
    resets = 0

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        self.resets += 1
        return obs * (np.nan if self.resets == 1 else 1), info


def test_nan_at_a_reset_is_reported_also_where_actions_are_discrete():
    def env_fn():
        return BadFirstReset(gym.make("CartPole-v1"))

    with pytest.warns(RuntimeWarning, match="A reset gave NaN"):
        agent = short_run("ppo", env_fn=env_fn).learn(48).agent
    with pytest.warns(RuntimeWarning, match="seed 0 ended early"):
        lengths = torchnorm.evaluate(agent, env_fn, 2).lengths
    assert lengths[0] == 0 < lengths[1]


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_run_too_short_to_learn_says_so(kind):
    with pytest.warns(UserWarning, match="too short to learn"):
        short_run(kind, "Pendulum-v1", total_timesteps=40).learn()
