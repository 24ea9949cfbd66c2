import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchnorm
from tests.support.envs import Glitch
from tests.support.runs import short_run
from tests.support.truth import assert_close, assert_same, assert_statistics, snapshot
from torchnorm.agents import PPOAgent
from torchnorm.importers import agent_from_sb3
from torchnorm.training import PPO, SAC
from torchnorm.training._adam import make_adam, take_step
from torchnorm.wrappers import NormalizeObservation


def test_advantages_match_a_plain_loop_that_bootstraps_only_on_truncation():
    trainer = short_run("ppo", "CartPole-v1", num_envs=3, env_kwargs={"max_episode_steps": 14})
    trainer._update = dict
    trainer.learn(144)
    reward, terminated, ended = (
        trainer._storage.columns[name].view(48, 3) for name in ("reward", "terminated", "ended")
    )
    assert terminated.any() and (ended & ~terminated).any()
    value, next_value, expected = torch.randn(48, 3), torch.randn(48, 3), torch.zeros(49, 3)
    for t in reversed(range(48)):
        for i in range(3):
            expected[t, i] = (
                reward[t, i] - value[t, i] + (0 if terminated[t, i] else 0.99 * next_value[t, i])
            )
            expected[t, i] += 0 if ended[t, i] else 0.99 * 0.95 * expected[t + 1, i]
    assert_close(
        trainer._advantages(value.flatten(), next_value.flatten()), expected[:48].flatten()
    )


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_every_stored_row_is_a_real_transition_and_counts_once(kind):
    trainer = short_run(kind, "Pendulum-v1", env_kwargs={"max_episode_steps": 10}).learn(48)
    columns = {name: column[:48] for name, column in trainer._storage.columns.items()}
    assert columns["ended"].nonzero().flatten().tolist() == [9, 19, 29, 39]
    follows = (columns["next_0"][:-1] == columns["obs_0"][1:]).all(1)
    assert_same(follows, ~columns["ended"][:-1])
    assert_statistics(trainer.agent.obs_norm, columns["obs_0"])
    assert trainer.agent.reward_norm.running_count == 48


def test_probability_ratio_is_1_before_the_first_gradient_step():
    trainer = short_run("ppo", "Hopper-v5").learn(96)
    agent, choose, descend = trainer.agent, trainer._choose, trainer._descend
    when_acting, ratios = {}, []

    def recording_choose(obs):
        action, for_env = choose(obs)
        when_acting[action[0, 0].item()] = agent.actions.log_prob(
            agent.actor(agent.obs_norm(obs)), action
        )
        return action, for_env

    def recording_descend(obs, action, old_log_prob, *rest):
        then = torch.cat([when_acting[row[0].item()] for row in action])
        now = agent.actions.log_prob(agent.actor(obs), action).detach()
        ratios.append(torch.stack([now - then, now - old_log_prob]).exp())
        return descend(obs, action, old_log_prob, *rest)

    trainer._choose, trainer._descend = recording_choose, recording_descend
    trainer.learn(48)
    assert_close(ratios[0], torch.ones(2, 16))
    assert (ratios[-1] - 1).abs().max() > 1e-3


@pytest.mark.filterwarnings("ignore:No statistics")
def test_one_sac_update_matches_sb3(tmp_path, monkeypatch):
    def imported():
        theirs.save(tmp_path / "model.zip")
        return agent_from_sb3(tmp_path / "model.zip")

    theirs = sb3.SAC("MlpPolicy", "Hopper-v5", learning_starts=300, seed=0, device="cpu").learn(299)
    ours = SAC("Hopper-v5", agent=imported(), device="cpu")
    before, batch = snapshot(ours.agent), theirs.replay_buffer.sample(256)
    monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, **__: batch)
    assert batch.dones.any()
    rows = {"obs_0": batch.observations, "next_0": batch.next_observations, "action": batch.actions}
    rows |= {"reward": batch.rewards[:, 0], "terminated": batch.dones[:, 0].bool()}
    ours._storage.add({name: value.numpy() for name, value in rows.items()})
    torch.manual_seed(7), ours._generator.manual_seed(7)
    theirs.train(gradient_steps=1, batch_size=256)
    losses = ours._update(torch.arange(256))

    # Adam's first step shows only the gradient's sign, so the losses are compared as well.
    for name in ("critic_loss", "actor_loss"):
        assert_close(losses[f"losses/{name}"], theirs.logger.name_to_value[f"train/{name}"])
    for name, expected in imported().state_dict().items():
        assert_close(ours.agent.state_dict()[name], expected)
        assert name.startswith("actions") or (expected - before[name]).abs().max() > 2e-4
    assert_close(ours._log_alpha, theirs.log_ent_coef[0], 1e-8)
    for mine, expected in zip(
        ours._target.parameters(), theirs.critic_target.parameters(), strict=True
    ):
        assert_close(mine, expected, 2e-7)


def test_sac_trains_after_each_episode_with_one_gradient_step_per_transition():
    trainer = short_run(
        "sac",
        "Pendulum-v1",
        env_kwargs={"max_episode_steps": 25},
        train_every="episode",
        gradient_steps=None,
        learning_starts=0,
    ).learn(70)
    optimizer = trainer._optimizers["critic"]
    assert next(iter(optimizer.state.values()))["step"] == 50
    assert optimizer.param_groups[0]["lr"] == pytest.approx(3e-4 * (1 - 25 / 800))


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_reaches_neither_statistics_nor_weights(kind, value):
    trainer = short_run(kind, env_fn=lambda: Glitch(gym.make("Pendulum-v1"), 30, value))
    with pytest.warns(RuntimeWarning, match="At step 30 the environment gave NaN"):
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
        ({"env_fn": lambda: gym.make_vec("Pendulum-v1", 2)}, "one gymnasium.Env"),
        ({"env_id": "Pendulum-v1", "gamma": 2}, "gamma must be between"),
        ({"env_id": "Pendulum-v1", "num_envs": 0}, "num_envs must be"),
        ({"env_id": "Pendulum-v1", "num_steps": 8}, "Lower num_minibatches"),
        ({"env_id": "Pendulum-v1", "learning_rat": 1}, "learning_rat"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PPO(**arguments)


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


def test_value_clipping_starts_at_the_critics_own_output():
    trainer = short_run("ppo", "Pendulum-v1")
    descend, gaps = trainer._descend, []

    def recording_descend(obs, action, log_prob, old_value, *rest):
        gaps.append(trainer.agent.critic(obs).detach()[:, 0] - old_value)
        return descend(obs, action, log_prob, old_value, *rest)

    trainer._descend = recording_descend
    trainer.learn(48)
    assert_close(gaps[0], torch.zeros(16))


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


def test_the_lean_adam_step_is_torchs_to_the_bit():
    ours, theirs = ([torch.ones(5, 3, requires_grad=True), torch.ones(2)] for _ in range(2))
    lean, stock = make_adam(ours, 0.1, 1e-5), torch.optim.Adam(theirs, 0.1, eps=1e-5, fused=True)
    for _ in range(4):
        ours[0].grad = theirs[0].grad = torch.randn(5, 3)
        take_step(lean), stock.step()
    assert_same([ours, lean.state_dict()["state"]], [theirs, stock.state_dict()["state"]])
