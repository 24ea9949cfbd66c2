"""Each algorithm's update, against the library that it follows and against plain loops."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from tensordict import TensorDict

from examples.ppo_batched import Pendulums
from tests.support.runs import Recorder, short_run
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm.agents import PPOAgent
from torchnorm.envs.source import Transition
from torchnorm.training import PPO, SAC, TD3, TQC
from torchnorm.training.algorithms import ppo
from torchnorm.training.algorithms.off_policy import Batch, Inputs
from torchnorm.training.algorithms.ppo import advantages
from torchnorm.training.minibatches import Minibatch, Samples, minibatch, split_epoch
from torchnorm.training.optim import Adam, learning_rate_on

RAW = {"normalize_obs": False, "normalize_reward": False}


def copy_weights(source, target):
    with torch.no_grad():
        for theirs, ours in zip(source, target, strict=True):
            ours.copy_(theirs)


def assert_same_step(before, theirs, ours, atol):
    for old, expected, actual in zip(before, theirs, ours, strict=True):
        assert (expected - old).abs().max() > 20 * atol
        assert_close(actual, expected, atol)


class Tape(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.outcomes = []

    def step(self, action):
        self.outcomes.append(self.env.step(action))
        return self.outcomes[-1]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
@pytest.mark.parametrize("target_kl", [None, 0.004])
def test_one_ppo_update_matches_sb3(env_id, target_kl):
    def weights(policy):
        own = policy.mlp_extractor
        layers = [own.policy_net, policy.action_net, own.value_net, policy.value_net]
        spread = [policy.log_std] if hasattr(policy, "log_std") else []
        return spread + [weight for layer in layers for weight in layer.parameters()]

    tape = Tape(gym.make(env_id, max_episode_steps=18))
    shared = {"learning_rate": 3e-3, "ent_coef": 0.02, "target_kl": target_kl, "device": "cpu"}
    theirs = sb3.PPO("MlpPolicy", tape, n_steps=128, batch_size=128, n_epochs=8, seed=0, **shared)
    before = [weight.detach().clone() for weight in weights(theirs.policy)]
    theirs.learn(128)
    spaces = tape.observation_space, tape.action_space
    agent = PPOAgent(*spaces, action_mapping="clip", **RAW)
    copy_weights(before, agent.parameters())
    # SB3's value loss lacks our factor of one half.
    options = {"num_steps": 128, "num_minibatches": 1, "update_epochs": 8, "vf_coef": 1.0}
    algorithm = PPO(env_id, agent=agent, **options, **shared)._algorithm
    buffer, is_discrete = theirs.rollout_buffer, env_id == "CartPole-v1"
    for obs, action, outcome in zip(
        buffer.observations, buffer.actions, tape.outcomes, strict=True
    ):
        next_obs, reward, terminated, truncated, _ = outcome
        action = action.astype(int) if is_discrete else action
        values = obs, action, reward, next_obs, terminated, terminated or truncated, True
        step = Transition(*(torch.tensor(np.array([value])) for value in values))
        algorithm.storage.reserve(128)
        algorithm.storage.add(step, step.action, step.reward)
        algorithm.count(step)
    assert {outcome[2:4] for outcome in tape.outcomes} >= {(True, False), (False, True)}
    metrics = algorithm.update(0.0)

    assert_same_step(before, weights(theirs.policy), agent.parameters(), 2e-5)
    logged = theirs.logger.name_to_value
    assert_close(metrics["losses/explained_variance"], logged["train/explained_variance"], 1e-4)
    assert_close(metrics["losses/approx_kl"], logged["train/approx_kl"])
    assert (algorithm.optimizer.state[0]["step"] < 8) == (target_kl is not None)
    assert target_kl or metrics["losses/clip_fraction"] > 0


def off_policy_weights(actor, critic):
    if not hasattr(actor, "log_std"):
        return [*actor.parameters(), *critic.parameters()]
    heads = zip(actor.mu.parameters(), actor.log_std.parameters(), strict=True)
    return [*actor.latent_pi.parameters(), *map(torch.cat, heads), *critic.parameters()]


@pytest.mark.parametrize(
    "ours,theirs,options",
    [
        (SAC, sb3.SAC, {}),
        (SAC, sb3.SAC, {"ent_coef": 0.3}),
        (TQC, sb3_contrib.TQC, {"target_entropy": 5.0}),
        (TD3, sb3.TD3, {}),
    ],
)
def test_off_policy_updates_match_sb3s(ours, theirs, options, monkeypatch):
    assert_same_updates(ours, options, theirs, options, monkeypatch)


@pytest.mark.parametrize(
    "ours,options,theirs,their_options",
    [
        (
            TQC,
            {"num_critics": 3, "num_quantiles": 7, "dropped_quantiles": 1},
            sb3_contrib.TQC,
            {"policy_kwargs": {"n_critics": 3, "n_quantiles": 7}}
            | {"top_quantiles_to_drop_per_net": 1},
        ),
        (
            TD3,
            {"policy_delay": 1, "target_noise": 0.6, "target_noise_clip": 0.3},
            sb3.TD3,
            {"policy_delay": 1, "target_policy_noise": 0.6, "target_noise_clip": 0.3},
        ),
    ],
)
def test_off_policy_updates_match_sb3s_away_from_the_defaults(
    ours, options, theirs, their_options, monkeypatch
):
    shared = {"tau": 0.02, "learning_rate": 5e-4}
    assert_same_updates(ours, options | shared, theirs, their_options | shared, monkeypatch)


def algorithm_noise(algorithm):
    return torch.empty(algorithm.NOISES, 256, 3).normal_(generator=algorithm.generator)


def assert_same_updates(ours, options, theirs, their_options, monkeypatch):
    layers = {"policy_kwargs": {"net_arch": [32, 24], **their_options.get("policy_kwargs", {})}}
    theirs = theirs("MlpPolicy", "Hopper-v5", learning_starts=300, seed=0, **their_options | layers)
    batch = theirs.learn(299).replay_buffer.sample(256)
    monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, **__: batch)
    assert batch.dones.any()
    trainer = ours(
        "Hopper-v5", hidden_sizes=(32, 24), buffer_size=9, device="cpu", **RAW, **options
    )
    algorithm, agent = trainer._algorithm, trainer.agent
    before = [weight.detach().clone() for weight in off_policy_weights(theirs.actor, theirs.critic)]
    copy_weights(before, agent.parameters())
    targets = [*theirs.actor_target.parameters()] if ours is TD3 else []
    targets += theirs.critic_target.parameters()
    copy_weights(targets, algorithm.targets.parameters())
    obs, next_obs = (Inputs(x, x) for x in (batch.observations, batch.next_observations))
    mine = Batch(obs, batch.actions, batch.rewards[:, 0], next_obs, 0.99 * (1 - batch.dones[:, 0]))
    torch.manual_seed(7), algorithm.generator.manual_seed(7)
    # Adam's first step shows only the gradient's sign, and TD3's actor waits for the second.
    for _ in range(4):
        theirs.train(gradient_steps=1, batch_size=256)
        algorithm.counts["updates"] += 1
        losses = algorithm.learn_from(mine, algorithm_noise(algorithm), algorithm._moves_actor())

    for name in ("critic_loss", "actor_loss"):
        assert_close(losses[f"losses/{name}"], theirs.logger.name_to_value[f"train/{name}"])
    after = off_policy_weights(theirs.actor, theirs.critic)
    assert_same_step(before, after, agent.parameters(), 1e-5)
    for actual, expected in zip(algorithm.targets.parameters(), targets, strict=True):
        assert_close(actual, expected, 4e-7)
    if getattr(theirs, "log_ent_coef", None) is not None:
        assert_close(algorithm.log_alpha, theirs.log_ent_coef[0], 1e-8)


def test_advantages_match_a_plain_loop_that_bootstraps_only_on_truncation():
    reward, value, next_value = torch.randn(3, 48, 3)
    terminated, truncated, invalid = torch.rand(3, 48, 3) < 0.1
    ended, expected = terminated | truncated | invalid, torch.zeros(49, 3)
    for t in reversed(range(48)):
        for i in np.flatnonzero(~invalid[t]):
            future = 0 if terminated[t, i] else 0.99 * next_value[t, i]
            expected[t, i] = reward[t, i] - value[t, i] + future
            expected[t, i] += 0 if ended[t, i] else 0.99 * 0.95 * expected[t + 1, i]
    columns = {"reward": reward, "terminated": terminated, "ended": ended, "valid": ~invalid}
    rollout = TensorDict(columns, [48, 3]).view(-1)
    found = advantages(rollout, value.flatten(), next_value.flatten(), 48, 0.99, 0.95)
    assert_close(found, expected[:48].flatten())


@pytest.mark.parametrize("rows,count", [(24, 4), (23, 4), (21, 4), (9, 1)])
def test_padded_minibatches_hold_each_valid_row_once_and_ignore_the_others(rows, count):
    index, valid = torch.arange(rows), torch.arange(rows) % 7 != 3
    samples = Samples(index, {"a": -index}, *[index] * 4, index**2 + 1e4 * ~valid, valid)
    epoch, seen = split_epoch(samples, torch.randperm(rows), count), []
    for turn in range(count):
        batch = minibatch(samples, epoch, turn)
        assert_same(list(batch), list(minibatch(samples, epoch, torch.tensor([turn]))))
        assert len(batch.weight) == -(-rows // count)
        assert_same([batch.actor_input, batch.critic_input], [batch.action, {"a": -batch.action}])
        counted = batch.weight > 0
        seen += batch.action[counted].tolist()
        raw = batch.action[counted].double() ** 2
        assert_close(batch.advantage[counted], (raw - raw.mean()) / raw.std())
        assert_close((batch.action * batch.weight).mean(), batch.action[counted].float().mean())
    assert sorted(seen) == index[valid].tolist()


@pytest.mark.parametrize("clip_vloss", [False, True])
def test_every_term_of_ppos_loss_is_a_mean_over_only_the_rows_that_count(clip_vloss):
    options = {"ent_coef": 0.3, "vf_coef": 0.7, "clip_coef": 0.1, "clip_vloss": clip_vloss}
    algorithm = short_run("ppo", "CartPole-v1", **options)._algorithm
    torch.nn.init.normal_(algorithm.agent.actor.layers[-1].weight)  # so that entropies differ
    obs, action, counted = torch.randn(24, 4), torch.randint(2, (24, 1)), torch.arange(24) % 3 > 0
    columns = torch.rand(24).log(), *torch.randn(3, 24)
    found = algorithm._compute_gradient(Minibatch(obs, obs, action, *columns, 1.5 * counted))[0]

    agent, obs = copy.deepcopy(algorithm.agent).double(), obs[counted].double()
    old_log_prob, old_value, target, advantage = (column[counted].double() for column in columns)
    policy = torch.distributions.Categorical(logits=agent.actor(obs))
    ratio, value = (policy.log_prob(action[counted, 0]) - old_log_prob).exp(), agent.critic(obs)
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
    held = old_value + (value[:, 0] - old_value).clamp(-0.1, 0.1) if clip_vloss else value[:, 0]
    error = torch.maximum((value[:, 0] - target) ** 2, (held - target) ** 2)
    loss = (0.7 * error / 2 - gain - 0.3 * policy.entropy()).mean()
    expected = torch.autograd.grad(loss, list(agent.parameters()))
    assert_close(found, torch.cat([part.flatten() for part in expected]))


def test_the_first_gradient_step_starts_from_the_acting_policy_and_the_critics_own_values():
    trainer = short_run("ppo", "Hopper-v5").learn(96)
    agent, algorithm, batches = trainer.agent, trainer._algorithm, []
    loss, acting = (
        algorithm._compute_gradient,
        PPOAgent(11, agent._action_spec, **agent._options),
    )
    acting.load_state_dict(agent.state_dict())
    algorithm._compute_gradient = lambda batch: (batches.append(batch), loss(batch))[1]
    trainer.learn(48)
    obs = acting.obs_norm.inverse(batches[0].actor_input)
    assert_close(batches[0].old_log_prob, acting.log_prob(obs, batches[0].action), 1e-4)
    assert_close(batches[0].old_value, acting.critic(batches[0].critic_input)[:, 0])


@pytest.mark.parametrize("wanted,factor", [(1e3, 1.5**6), (1e-9, 1.5**-4)])
def test_the_adaptive_learning_rate_follows_the_kl_divergence(wanted, factor):
    """The first of the six gradient steps has a divergence of 0, and so always speeds up."""
    trainer = short_run("ppo", "Pendulum-v1", adaptive_kl=wanted, callbacks=[seen := Recorder()])
    trainer.learn(48)
    assert seen.metrics[0]["charts/learning_rate"] == pytest.approx(3e-4 * factor)


def test_the_forms_for_large_batches_give_the_same_update(monkeypatch):
    def trained():
        options = {"num_steps": 16, "num_minibatches": 2, "total_timesteps": 4096}
        return short_run("ppo", env_fn=lambda: Pendulums(128), **options).learn(2048).agent

    fast = trained()
    monkeypatch.setattr(ppo, "LEAST_ROWS", 10**9)
    pairs = list(zip(fast.parameters(), trained().parameters(), strict=True))
    assert 0 < max((ours - plain).abs().max() for ours, plain in pairs) < 1e-5


def test_sac_trains_after_each_episode_with_one_gradient_step_per_transition():
    options = {"train_every": "episode", "gradient_steps": None, "learning_starts": 0}
    trainer = short_run("sac", "Pendulum-v1", env_kwargs={"max_episode_steps": 25}, **options)
    algorithm = trainer.learn(70)._algorithm
    assert algorithm.optimizers["critic"].state[0]["step"] == 50
    assert algorithm.learning_rate == pytest.approx(3e-4 * (1 - 25 / 800))


def test_a_sampled_batch_is_normalized_with_the_present_statistics_and_stops_at_terminations():
    trainer = short_run("sac", "Hopper-v5", callbacks=[seen := Recorder()], batch_size=900).learn(
        140
    )
    agent, batch = trainer.agent, trainer._algorithm._sample(torch.randint(1 << 62, (900,)))
    steps = Transition(*map(torch.cat, zip(*seen.steps, strict=True)))
    rows = torch.cdist(batch.obs.actor, agent.obs_norm(steps.obs)).argmin(1)
    assert len(rows.unique()) > 130 and steps.terminated.any()
    assert_close(batch.next_obs.critic, agent.obs_norm(steps.next_obs)[rows])
    assert_close(batch.reward, agent.reward_norm(steps.reward)[rows])
    assert_close(agent.actions.to_bounds(batch.action), steps.action[rows])
    assert_close(batch.discount, 0.99 * ~steps.terminated[rows])


def test_the_lean_adam_is_torchs_to_the_bit_and_can_skip_a_step():
    ours, theirs = ([torch.ones(5, 3, requires_grad=True), torch.ones(2)] for _ in range(2))
    lean = Adam(ours, learning_rate_on(torch.device("cpu"), 0.1), 1e-5)
    stock = torch.optim.Adam(theirs, 0.1, eps=1e-5, fused=True)
    for _ in range(4):
        theirs[0].grad = torch.randn(5, 3)
        gradients = [theirs[0].grad.T.contiguous().T]  # laid out unlike the weight
        lean.step(gradients), lean.step(gradients, skip=torch.ones(())), stock.step()
    assert_same([ours, lean.state[0]], [theirs, stock.state_dict()["state"][0]])


@pytest.mark.parametrize("kind", ["sac", "tqc", "td3"])
def test_an_imported_agent_brings_its_training_and_plays_before_it_learns(kind):
    agent = short_run(kind, "Pendulum-v1").agent
    targets = short_run(kind, "Pendulum-v1", seed=5)._algorithm.targets.state_dict()
    found = {"hyperparameters": {"gamma": 0.9, "tau": 0.5, "batch_size": 7}, "log_alpha": -2.0}
    agent._inheritance, before = {**found, "targets": targets}, snapshot(agent.actor)
    trainer = short_run(kind, "Pendulum-v1", agent=agent, refill_steps=90).learn(89)
    algorithm, config = trainer._algorithm, trainer.config
    assert (config.gamma, agent.reward_norm.gamma, config.tau, config.batch_size) == (
        0.9,
        0.9,
        0.5,
        16,
    )
    assert_same(algorithm.targets.state_dict(), targets)
    assert kind == "td3" or algorithm.log_alpha == -2
    assert_same(snapshot(agent.actor), before)
    assert algorithm.counts["random_steps"] == 0 and agent._inheritance is None
    assert trainer.learn(8)._algorithm.counts["updates"] == 2
    assert algorithm.learning_rate < config.learning_rate / 80
