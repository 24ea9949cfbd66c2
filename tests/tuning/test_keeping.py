import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.runs import TRAINERS, lively_agent, saved_state, short_run
from tests.support.truth import assert_close, assert_same, assert_statistics, snapshot
from tests.support.tuned import (
    ACTIONS,
    DATA,
    ByHand,
    Script,
    all_outputs,
    box,
    cloned,
    rows,
    with_data,
)
from torchnorm import ObsNorm, RewardNorm, keeping_outputs
from torchnorm.agents import PPOAgent, SACAgent
from torchnorm.importers import agent_from_sb3
from torchnorm.training import SAC, resume


def small_policy(data, **settings):
    module = nn.Sequential(ObsNorm(data.shape[1], **settings), nn.Linear(data.shape[1], 4))
    module[0].update(data)
    return module


@pytest.mark.parametrize("kind", TRAINERS)
def test_an_agent_computes_what_it_did_under_other_statistics(kind, device):
    obs, new = {"a": rows(2), "b": rows(3)}, {"a": 3 * rows(2), "b": rows(3) - 4}
    agent = with_data(TRAINERS[kind].ALGORITHM.AGENT({"a": 2, "b": 3}, ACTIONS).to(device), obs)
    expected, weights = all_outputs(agent, obs), list(agent.parameters())
    with keeping_outputs(agent):
        agent.obs_norm.update(new)
        assert (all_outputs(agent, obs) - expected).abs().max() > 0.01
    assert_close(all_outputs(agent, obs), expected)
    assert_statistics(agent.obs_norm["a"], torch.cat([obs["a"], new["a"]]))
    assert all(now is then for now, then in zip(agent.parameters(), weights, strict=True))


def test_a_reset_another_formula_nesting_and_an_exception_are_all_made_up_for():
    module, x, layers = ByHand(), rows(3), {"first": 0, "q": 2}
    expected = module(x)
    with pytest.raises(KeyError), keeping_outputs(module, layers):
        with keeping_outputs(module, layers):
            module.norm.reset()
            module.norm.update(2 * x)
        module.norm.std_offset = 0.5
        raise KeyError
    assert_close(module(x), expected)
    with pytest.raises(RuntimeError, match="not inside"), keeping_outputs(module, layers):
        torchnorm.remap(module, [2, 1, 0], layers=layers)


def test_a_feature_that_was_constant_starts_anew_and_others_stay():
    old, new = rows(3), rows(3)
    old[:, 1:], new[:, 2] = 2.5, 2.5
    module = small_policy(old)
    module[0].running_count.fill_(1e9)
    expected, weight = module(old), module[1].weight.clone()
    with pytest.warns(UserWarning, match="feature 1 of observation was"), keeping_outputs(module):
        assert torch.equal(module(old), expected)
        module[0].limit_count(100)
        module[0].update(new)
    assert_close(module(torch.cat([old[:, :1], new[:, 1:]], 1)), expected)
    assert module[0].running_count.tolist() == [164, 64, 164]
    assert_close(module[0].running_var[1], new[:, 1].var(correction=0), 1e-4)
    assert not module[1].weight[:, 1].any() and torch.equal(module[1].weight[:, 2], weight[:, 2])


def test_a_context_in_which_nothing_is_learned_changes_nothing():
    module = small_policy(torch.cat([rows(1), torch.ones(64, 1)], 1))
    before = snapshot(module)
    with keeping_outputs(module):
        pass
    assert_same(snapshot(module), before)


def test_a_constant_with_a_librarys_prior_is_still_known_after_its_count_is_limited():
    module = small_policy(torch.cat([rows(1), torch.full((64, 1), 5.0)], 1))
    module[0].running_count.fill_(1e6)
    module[0].running_var[1] = 1e-4 * 26 / 1e6
    module[0].limit_count(100)
    with pytest.warns(UserWarning, match="was constant"), keeping_outputs(module):
        module[0].update(rows(2))
    assert not module[1].weight[:, 1].any()


def test_networks_that_share_a_normalizer_may_each_have_a_context():
    module, x = Script(3), rows(3)
    module.norm.update(x)
    expected = module.actor(x), module.critic(x)
    with keeping_outputs(module.actor), keeping_outputs(module.critic):
        module.norm.update(3 * x)
    torch.testing.assert_close((module.actor(x), module.critic(x)), expected)


def test_weights_that_were_loaded_inside_are_not_rescaled():
    module, other = small_policy(rows(3)), small_policy(3 * rows(3))
    with pytest.raises(RuntimeError, match="changed inside"), keeping_outputs(module):
        module.load_state_dict(other.state_dict())
    assert_same(snapshot(module), snapshot(other))


def test_a_live_trainers_target_networks_are_rescaled_too():
    trainer = short_run("td3", "Pendulum-v1", agent=cloned("td3"))
    agent, targets, x = trainer.agent, trainer._algorithm.targets, torch.randn(9, 3)

    def outputs():
        return targets["actor"](y := agent.obs_norm(x)), targets["critic"](y, x[:, :1])

    expected = outputs()
    with keeping_outputs(agent):
        agent.obs_norm.update(rows(3))
        with pytest.raises(RuntimeError, match="outside keeping_outputs"):
            trainer.learn(1)
    torch.testing.assert_close(outputs(), expected)
    assert agent._has_learned("actor") and not agent._has_learned("critic")


def test_what_cannot_be_kept_is_refused():
    stacked = agent_from_sb3(DATA / "imported/ppo_stacked.zip", DATA / "imported/ppo_stacked.pkl")
    raw = PPOAgent(box(3), ACTIONS, normalize_obs=False)
    for agent, cause in (lively_agent(), "an image"), (stacked, "stacks"), (raw, "not normalize"):
        with pytest.raises(ValueError, match=cause):
            keeping_outputs(agent)


def test_a_limited_count_weighs_as_that_many_samples(device):
    old, new = rows(3, 50), rows(3) + 9
    norm = ObsNorm({"a": 3, "image": (2, 4, 4)}, channel_dim=0, until=200).to(device)
    norm.update({"a": old.repeat(4, 1), "image": torch.rand(200, 2, 4, 4)})
    norm.limit_count(50)
    norm.limit_count(1e6)
    norm.update({"a": new, "image": torch.rand(64, 2, 4, 4)})
    assert_statistics(norm["a"], torch.cat([old, new]))
    assert norm["image"].running_count.tolist() == [114 * 16] * 2
    with pytest.raises(ValueError, match="count must be"):
        norm.limit_count(0)


@pytest.mark.parametrize("envs", [(), (3,), (3, 2)])
def test_a_trajectory_gives_what_its_steps_do(envs, device):
    rng, num_envs = np.random.default_rng(0), envs if len(envs) == 2 else None
    reward = np.where(rng.random((77, *envs)) < 0.05, np.nan, rng.normal(1, 3, (77, *envs)))
    terminated, truncated = rng.random((2, 77, *envs[:1])) < 0.05
    whole, stepped = (RewardNorm(0.9, num_envs=num_envs).to(device) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole.update_from_trajectory(reward, terminated, truncated)
        for step in zip(reward, terminated, truncated, strict=True):
            stepped.update(*step)
    for name in RewardNorm._LEARNED:
        torch.testing.assert_close(whole.get_buffer(name), stepped.get_buffer(name))
    assert not whole.returns.any()


@pytest.mark.filterwarnings("ignore:.*kept 1")
def test_a_trajectory_may_have_flags_or_halves_for_rewards():
    (flags := RewardNorm(0.5)).update_from_trajectory(torch.tensor([True, False, True]), False)
    assert_statistics(flags, [1, 0.5, 1.25])
    (halves := RewardNorm(0.5)).update_from_trajectory(torch.tensor([1, np.inf, 1]).half(), False)
    assert_statistics(halves, [1, 1.25])


def test_frozen_statistics_take_no_count_limit():
    (agent := pendulum_agent()).obs_norm.freeze()
    with pytest.raises(ValueError, match="unfreeze"):
        short_run("ppo", "Pendulum-v1", agent=agent, obs_count_limit=10)


def test_an_episode_given_to_update_is_pointed_to_the_right_method():
    norm, last = RewardNorm(), np.arange(200) == 199
    with pytest.warns(RuntimeWarning, match="update_from_trajectory"):
        norm.update(np.ones(200), np.zeros(200, bool), last)
    with pytest.raises(ValueError, match="update_from_trajectory"):
        norm.update(np.ones(1), False)
    for reward, ends in (1.0, False), (np.ones((5, 2)), np.zeros(2)), (np.ones(5), np.zeros(4)):
        with pytest.raises(ValueError, match="shape"):
            RewardNorm().update_from_trajectory(reward, ends)


def pendulum_agent(kind="ppo"):
    options = {"normalize_value": True} if kind == "ppo" else {}
    return lively_agent(kind, gym.make("Pendulum-v1"), hidden_sizes=(16, 16), **options)


def test_a_trainer_limits_the_count_once_and_resumes_exactly(tmp_path):
    def start():
        torch.manual_seed(0)
        return short_run("ppo", "Pendulum-v1", agent=pendulum_agent(), obs_count_limit=10)

    torchnorm.save(start().learn(100), tmp_path / "half.pt")
    resumed = resume(tmp_path / "half.pt", progress=False).learn(92)
    assert_same(
        saved_state(resumed, tmp_path / "a"), saved_state(start().learn(192), tmp_path / "b")
    )
    assert resumed.agent.obs_norm.running_count.tolist() == [10 + 192] * 3


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("state", ["old", "frozen", "limited", "fitting"])
def test_a_feature_that_stays_clipped_is_named_with_the_remedy(kind, state):
    agent = pendulum_agent(kind)
    agent.names = {"observations": ["cos", "sin", "speed"]}
    agent.obs_norm.running_var[2] = 9 if state == "fitting" else 0
    agent.obs_norm.freeze() if state == "frozen" else agent.obs_norm.running_count.fill_(1e9)
    options = {"obs_count_limit": 100} if state == "limited" else {}
    options |= {"num_envs": 8, "total_timesteps": 4000}
    if kind == "sac":
        options |= {"train_every": 20, "gradient_steps": 20, "batch_size": 4}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        short_run(kind, "Pendulum-v1", agent=agent, **options).learn()
    found = [str(one.message) for one in caught if "clipped" in str(one.message)]
    assert len(found) == (state in ("old", "frozen"))
    assert all("feature 2 (speed) of" in text and "keeping_outputs" in text for text in found)


@pytest.mark.parametrize("kind", ["sac", "tqc", "td3"])
def test_a_clone_plays_by_itself_and_waits_for_its_critic(kind, tmp_path):
    torchnorm.save(cloned(kind), tmp_path / "clone.pt")
    agent = torchnorm.load(tmp_path / "clone.pt")
    options = {"refill_steps": 70, "train_every": 1, "gradient_steps": 1}
    trainer = short_run(kind, "Pendulum-v1", agent=agent, **options)
    assert trainer._algorithm.counts["random_steps"] == 0
    actor, critic = snapshot(agent.actor), snapshot(agent.critic)
    trainer.learn(69)
    assert_same(snapshot(agent.critic), critic)
    torchnorm.save(trainer.learn(60), tmp_path / "run.pt")
    assert_same(snapshot(agent.actor), actor)
    assert agent._has_learned("critic") and agent.obs_norm.running_count[0] == 64
    resumed = resume(tmp_path / "run.pt", progress=False).learn(60)
    assert_same(
        saved_state(resumed, tmp_path / "a"), saved_state(trainer.learn(60), tmp_path / "b")
    )
    assert not torch.equal(agent.actor.layers[0].weight, actor["layers.0.weight"])
    assert trainer.learn(300).agent.obs_norm.running_count[0] == 64 + 489 - 6 * 70


def test_who_starts_gently(tmp_path):
    def starts_gently(agent, **options):
        algorithm = short_run("sac", "Pendulum-v1", agent=agent, **options)._algorithm
        is_gentle = algorithm.counts["random_steps"] == 0
        assert algorithm.log_alpha.exp().item() == pytest.approx(0.01 if is_gentle else 1)
        return is_gentle

    def new():
        return SACAgent(box(3), gym.make("Pendulum-v1").action_space, hidden_sizes=(16, 16))

    fitted, initialized = new(), new()
    fitted.obs_norm.update(rows(3))
    nn.init.orthogonal_(initialized.actor.layers[0].weight)
    torchnorm.save(fitted, tmp_path / "new.pt")
    assert not any(
        map(starts_gently, [None, fitted, initialized, torchnorm.load(tmp_path / "new.pt")])
    )
    assert starts_gently(short_run("sac", "Pendulum-v1").learn(100).agent)
    assert starts_gently(new(), gentle_start=True)
    assert not starts_gently(cloned("sac"), gentle_start=False)


def swing_up(obs):
    cos, sin, speed = obs.unbind(-1)
    energy = speed**2 / 2 + 15 * (cos - 1)
    balancing = -10 * torch.atan2(sin, cos) - 2 * speed
    return balancing.where(cos > 0.8, -0.1 * energy * speed).clamp(-2, 2)[..., None]


@pytest.mark.slow
def test_a_clone_keeps_its_return_in_a_gentle_start_and_loses_it_without():
    env, angle = gym.make("Pendulum-v1"), torch.rand(20_000) * 2 * torch.pi
    obs = torch.stack([angle.cos(), angle.sin(), torch.rand(20_000) * 16 - 8], 1)
    clone = SACAgent(env.observation_space, env.action_space, hidden_sizes=(64, 64))
    clone.obs_norm.update(obs)
    optimizer = torch.optim.Adam(clone.actor.parameters(), 3e-3)
    for batch in obs[torch.randint(len(obs), (3000, 256))]:
        optimizer.zero_grad()
        (clone(batch) - swing_up(batch)).square().mean().backward()
        optimizer.step()
    first, worst = torchnorm.evaluate(clone, env, 10).mean_return, {}
    for is_gentle in None, False:
        options = {"total_timesteps": 16_000, "gentle_start": is_gentle, "batch_size": 64}
        trainer = SAC("Pendulum-v1", agent=copy.deepcopy(clone), progress=False, **options)
        returns = [
            torchnorm.evaluate(trainer.learn(1000).agent, env, 10).mean_return for _ in range(16)
        ]
        print(f"cloned: {first:.0f}; gentle_start={is_gentle}: {np.round(returns)}")
        worst[is_gentle] = min(returns)
    assert worst[None] > first - 300 > worst[False]
