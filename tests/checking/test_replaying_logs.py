"""What `diagnose` may and may not conclude when it runs a policy on a log."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from torchnorm import ObsNorm
from torchnorm.agents import PPOAgent
from torchnorm.wrappers import NormalizeObservation

ROWS = torch.randn(300, 3, generator=torch.Generator().manual_seed(1)) * 2 + 5


class Actor(nn.Module):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        self.norm, self.net = ObsNorm(3), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.norm.update(ROWS)

    @torch.no_grad()
    def choose(self, obs):
        return self.net(self.norm(obs))


def diagnosed(actor, actions, rows=ROWS):
    return torchnorm.diagnose(actor, rows, actions=actions, policy=actor.choose)


def causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize("cause", ["other weights", "without its normalizer"])
def test_a_part_that_acts_is_compared_too(cause):
    actor = Actor()
    actions = Actor().choose(ROWS) if cause == "other weights" else actor.net(ROWS).detach()
    (finding,) = diagnosed(actor, actions).findings
    assert finding.cause == "different_actions" and cause in finding.message


def test_rows_that_differ_are_not_counted_as_agreeing():
    actions = (actor := Actor()).choose(ROWS)
    actions[250:] = torch.linspace(3, 4, 50)[:, None]
    report = diagnosed(actor, actions)
    assert report.ok and "actions on 250 rows." in report.passed[0]
    assert "50 rows, the first being row 250" in report.unchecked[0]


def test_actions_that_are_nearly_all_clipped_prove_nothing():
    actor = Actor()
    report = diagnosed(actor, actor.choose(ROWS).clamp(-0.001, 0.001))
    assert "clipped at ±0.001" in report.unchecked[0]
    assert not any("actions" in text for text in report.passed)


def test_nan_in_the_actions_is_a_finding():
    report = diagnosed(Actor(), torch.full((300, 1), torch.nan))
    assert causes(report) == ["skipped_values"] and "NaN" in report.unchecked[0]


def test_a_memory_without_a_reset_is_left_alone_and_blames_no_robot():
    class Smoothing(Actor):
        last = None

        def choose(self, obs):
            self.last = super().choose(obs) + (0 if self.last is None else 0.99 * self.last)
            return self.last

    actor = Smoothing()
    actions = torch.cat([actor.choose(row[None]) for row in ROWS])
    report = diagnosed(actor, actions)
    assert report.ok and "reset()" in report.unchecked[0] and actor.last.equal(actions[-1:])


def test_a_policy_that_was_saved_behind_its_wrapper_gets_normalized_rows(cli, monkeypatch):
    actor = Actor()
    env = NormalizeObservation(gym.make("Pendulum-v1"), norm=actor.norm)
    torchnorm.save(actor, "a.pt", env=env, policy=actor.net, step_model=False)
    monkeypatch.setattr("__main__.build", lambda: (one := Actor(), one.net), raising=False)
    np.savez("sound.npz", observations=ROWS, actions=actor.choose(ROWS))
    np.savez("raw.npz", observations=ROWS, actions=actor.net(ROWS).detach())
    assert "on 300 rows" in cli("diagnose a.pt sound.npz --policy __main__:build").out
    assert "without its normalizer" in cli("diagnose a.pt raw.npz --policy __main__:build", 3).out


def test_a_normalizer_of_actions_is_not_taken_for_that_of_observations():
    actor = Actor()
    actor.action_norm = ObsNorm.from_range([100.0] * 3, [101.0] * 3)
    assert torchnorm.diagnose(actor, ROWS).passed
    assert causes(torchnorm.diagnose(actor, ROWS + 100)) == ["out_of_range"]


def follower(steps, seconds=None):
    """The reference and a log of a feature that follows its action."""
    actions, obs = torch.randn(steps, 1), torch.zeros(steps + 1, 1)
    for t, action in enumerate(actions):
        obs[t + 1] = 0.5 * obs[t] + action
    model = torchnorm.StepModel(1, 1)
    model.update(obs[:-1], actions, obs[1:])
    model.seconds_per_step = seconds
    return model, obs[:300], actions[:300]


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("steps", [600, 6000])
def test_only_a_long_reference_knows_the_range_also_where_rows_repeat(steps, repeats):
    model, obs, actions = follower(steps)
    obs, actions = (x.repeat_interleave(repeats, 0) for x in (obs + 100, actions))
    actions = actions if repeats > 1 else None  # else the dynamics would name the offset
    report = torchnorm.diagnose(nn.Identity(), obs, actions=actions, model=model)
    said = report.findings if steps > 5000 else report.leads
    assert "out_of_range" in [one.cause for one in said] and report.ok == (steps < 5000)


def test_a_counter_that_restarts_is_no_clock():
    model, obs, actions = follower(6000, seconds=0.02)
    options = {"actions": actions, "model": model, "times": np.arange(300) % 100}
    report = torchnorm.diagnose(nn.Identity(), obs, **options)
    assert report.ok and not any("as long" in text for text in report.unchecked)


def played(env, act, steps):
    rows, obs = [], env.reset(seed=0)[0]
    for _ in range(steps):
        after, _, *ends, _ = env.step(action := act(obs))
        rows.append((obs, action, after, any(ends)))
        obs = env.reset()[0] if any(ends) else after
    return map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize("name", ["Pendulum-v1", "Ant-v5"])
def test_a_barely_trained_policy_raises_no_alarm(name):
    """Its faint actions only follow the features, and most of Ant's contact forces stay at 0."""
    env = gym.make(name)
    env.action_space.seed(0)
    obs, actions, after, ended = played(env, lambda _: env.action_space.sample(), 4000)
    model = torchnorm.StepModel(obs.shape[1], actions.shape[1])
    model.update(obs, actions, after)
    for seed in range(4):
        weight = np.random.default_rng(seed).normal(0, 0.1, (actions.shape[1], obs.shape[1]))
        obs, actions, _, ended = played(env, lambda x, weight=weight: np.tanh(weight @ x) / 3, 600)
        report = torchnorm.diagnose(nn.Identity(), obs, actions=actions, ended=ended, model=model)
        assert report.ok, report


def test_discrete_actions_of_an_export_are_not_called_clipped(tmp_path):
    agent = PPOAgent(4, gym.spaces.Discrete(2), normalize_obs=False)
    torchnorm.export(agent, tmp_path / "a.onnx")
    obs = torch.randn(100, 4)
    report = torchnorm.diagnose(tmp_path / "a.onnx", obs, actions=agent.act(obs))
    assert "The policy gives the log's actions on 100 rows." in report.passed
