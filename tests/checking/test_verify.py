import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import torchnorm
from tests.support import cleanrl_agent as cleanrl
from tests.support import simulators as sims
from tests.support import verify_cases as cases
from tests.support.envs import Glitch
from tests.support.runs import short_run
from tests.support.truth import assert_same
from tests.support.verify_cases import Ball, Changed, Six
from torchnorm.files import archive
from torchnorm.training import resume

pendulum = cases.MAKERS["Pendulum"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    cases.trainer_file(pendulum, path := tmp_path_factory.mktemp("verify") / "a.pt", 0)
    return path


def causes(report):
    return [finding.cause for finding in report.findings]


def test_two_faults_give_two_findings_with_the_mapping_factor_and_offset(trained):
    env = Changed(pendulum(), lambda x: np.array([x[1], x[0], 57.3 * x[2] - 4]))
    moved, rescaled = torchnorm.verify(trained, env).findings
    assert (moved.cause, moved.features, moved.sources) == ("permuted", (0, 1), (1, 0))
    assert (rescaled.cause, rescaled.features) == ("changed_units", (2,))
    assert rescaled.factors + rescaled.offsets == pytest.approx((57.3, -4), rel=1e-4)
    assert "feature 2 is the recorded value * 57.3 - 4" in rescaled.message


@pytest.mark.parametrize(
    "wrap,cause",
    [
        (lambda env: Changed(env, lambda x: x / 255), "changed_units"),
        (lambda env: Changed(env, lambda x: x * [1, 1, 0]), "dead_sensor"),
        (
            lambda env: Changed(env, lambda x: (x - [0.1, 0.2, 1]) / [0.7, 0.6, 3]),
            "already_normalized",
        ),
        (gym.wrappers.NormalizeObservation, "already_normalized"),
        (lambda env: gym.wrappers.TransformReward(env, lambda r: r / 10), "different_rewards"),
        (lambda env: gym.wrappers.TimeLimit(env, 30), "different_dynamics"),
        (lambda env: Changed(env, lambda x: x * [1, np.nan, 1]), "different_dynamics"),
        (lambda env: gym.make("CartPole-v1"), "different_spaces"),
        (lambda env: gym.wrappers.RescaleAction(env, -1, 1), "different_spaces"),
        (lambda env: cases.Skip(cases.OtherRounding(env), 2), "different_dynamics"),
        (lambda env: Changed(cases.OtherRounding(env), lambda x: x[::-1]), "permuted"),
    ],
)
def test_a_changed_environment_gives_one_finding(trained, wrap, cause):
    assert causes(torchnorm.verify(trained, lambda: wrap(pendulum()))) == [cause]


def test_a_late_difference_is_named_with_its_step(trained):
    class Gust(gym.Wrapper):
        def step(self, action):
            return self.env.step(action - (self.env._elapsed_steps == 40))

    (finding,) = torchnorm.verify(trained, Gust(pendulum())).findings
    assert (finding.cause, finding.step) == ("different_dynamics", 41)


def test_an_environment_that_cannot_be_made_twice_is_played_twice(trained):
    robots = [cases.Skip(pendulum(), 2)]
    assert causes(torchnorm.verify(trained, robots.pop)) == ["different_dynamics"]


def test_a_swap_of_image_channels_stays_one_short_finding(path):
    net = cases.module_file(Ball, path, 0)
    env = Changed(Ball(), lambda x: x.reshape(3, -1)[::-1], "image")
    (finding,) = torchnorm.verify(path, env, into=net).findings
    assert (finding.cause, finding.key, len(finding.features)) == ("permuted", ("image",), 288)
    assert len(finding.message) < 800


def test_an_environment_that_raises_gives_an_error_with_the_step(trained):
    env = gym.Wrapper(pendulum())
    env.step = lambda action: 1 / 0
    with pytest.raises(RuntimeError, match=r"step 1 of the probe.*ZeroDivisionError"):
        torchnorm.verify(trained, env)


def test_the_report_says_which_question_could_not_be_asked(trained, path):
    def unchecked(*arguments, **options):
        report = torchnorm.verify(*arguments, **options)
        assert not {"different_actions", "different_dynamics"} & set(causes(report))
        return " ".join(report.unchecked)

    assert unchecked(trained) == ""
    assert "batch" in unchecked(trained, gym.vector.SyncVectorEnv([pendulum]))
    assert "does not repeat" in unchecked(
        trained, cases.Unseeded(pendulum(), "start", np.random.default_rng(0))
    )
    assert "max_episode_steps=100" in unchecked(
        trained, gym.make("Pendulum-v1", max_episode_steps=100)
    )
    torchnorm.save(torchnorm.load(trained), path)
    assert unchecked(path).count("no probe") == 2
    agent = cleanrl.used_agent()
    with pytest.warns(UserWarning, match="other actions each time"):
        torchnorm.save(agent, path, env=cleanrl.make_env, policy=agent.get_action_and_value)
    text = unchecked(path, into=agent, policy=agent.get_action_and_value)
    assert "The policy" in text and "ClipAction" in text


def test_without_a_probe_statistics_still_find_a_gross_fault(trained, path):
    torchnorm.save(torchnorm.load(trained), path)
    assert "out_of_range" in causes(
        torchnorm.verify(path, Changed(pendulum(), lambda x: x * [1, 1, 57]))
    )


def test_a_function_alone_is_checked_against_the_recorded_actions(path):
    net = cases.module_file(Six, path, 0)
    assert len(torchnorm.verify(path, Six, policy=lambda obs: net(obs).numpy()).passed) == 2
    assert causes(torchnorm.verify(path, Six, policy=lambda obs: 1.01 * net(obs))) == [
        "different_actions"
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda probe: probe.pop("trace"),
        lambda probe: probe.update(version=2),
        lambda probe: probe.update(recent_return="high"),
        lambda probe: probe.update(policy_actions=torch.zeros(3, 1)),
        lambda probe: probe.update(policy_scores=torch.zeros(65, 5000)),
        lambda probe: probe["trace"].update(seeds=torch.zeros(1000, dtype=torch.int64)),
        lambda probe: probe["trace"].update(observations=[[1.0]]),
        lambda probe: probe["trace"]["observations"][0].fill_(torch.nan),
        lambda probe: probe["trace"]["seeds"].fill_(-5),
    ],
)
def test_a_damaged_or_oversized_probe_is_refused_by_name(trained, path, damage):
    content = torch.load(trained, weights_only=True)
    damage(content["probe"])
    torch.save(content, path)
    with pytest.raises(torchnorm.CheckpointError, match="checksum of its 'probe'"):
        torchnorm.verify(path)
    archive.write(path, {name: content[name] for name in ("agent", "probe")})
    with pytest.raises(torchnorm.CheckpointError, match="its probe"):
        torchnorm.verify(path)


@pytest.mark.parametrize("size,has_probe", [(200, True), (600, False)])
def test_a_probe_takes_a_megabyte_at_most(size, has_probe, path, recwarn):
    class Screen(Six):
        observation_space = Box(0, 255, (3, size, size), np.uint8)

        def reset(self, **options):
            return self.picture(), super().reset(**options)[1]

        def step(self, action):
            return self.picture(), *super().step(action)[1:]

        def picture(self):
            return np.zeros(self.observation_space.shape, np.uint8)

    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1))
    torchnorm.save(net, path)
    without = path.stat().st_size
    torchnorm.save(net, path, env=Screen)
    assert path.stat().st_size - without <= 1_000_000
    assert len(torchnorm.verify(path, Screen, into=net).passed) == 2 * has_probe
    assert any("no probe" in str(warning.message) for warning in recwarn) != has_probe


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_the_probe_costs_no_step_and_leaves_training_as_it_was(kind, path):
    def train(with_probe):
        calls = []

        class Counting(gym.Wrapper):
            def step(self, action):
                calls.append(action.tolist())
                return self.env.step(action)

        trainer = short_run(kind, env_fn=lambda: calls.append("made") or Counting(Six()))
        if not with_probe:
            trainer._recorder.phase = "done"
        for _ in range(3):
            trainer.learn(40)
            if with_probe:
                torchnorm.save(trainer, path)
        assert len(calls) == 1 + 120
        return trainer.agent.state_dict(), calls

    assert_same(train(True), train(False))


@pytest.mark.parametrize("split", [0, 7, 20, 100])
def test_a_resumed_run_writes_the_probe_of_an_unbroken_one(split, path):
    def probe_of(trainer):
        torchnorm.save(trainer, path)
        return torch.load(path, weights_only=True).get("probe")

    whole = probe_of(short_run("ppo", env_fn=Six).learn(110))
    probe_of(short_run("ppo", env_fn=Six).learn(split))
    assert_same(probe_of(resume(path, env_fn=Six, progress=False).learn(110 - split)), whole)


@pytest.mark.filterwarnings("ignore:The environment gave NaN")
def test_a_probe_ends_before_a_bad_step(path):
    cases.trainer_file(lambda: Glitch(pendulum(), 11), path, 0)
    assert "11 recorded observations" in str(torchnorm.verify(path, pendulum))


def test_a_batch_gets_the_first_question(path):
    trainer = short_run("ppo", env_fn=lambda: sims.SavedPendulums(4, "cpu"), num_steps=8).learn(64)
    torchnorm.save(trainer, path)
    assert "16 recorded actions" in str(torchnorm.verify(path))
    trainer.agent.actor.layers[0].register_forward_hook(lambda layer, inputs, output: output.relu())
    assert causes(torchnorm.verify(path, into=trainer.agent)) == ["different_actions"]


def test_resume_names_the_cause_and_takes_a_new_probe(path, monkeypatch):
    torchnorm.save(short_run("ppo", env_fn=Six).learn(70), path)
    for name, original in (("reset", Six.reset), ("step", Six.step)):

        def swapped(*arguments, original=original, **options):
            obs, *rest = original(*arguments, **options)
            return obs[[0, 4, 2, 3, 1, 5]], *rest

        monkeypatch.setattr(Six, name, swapped)
    with pytest.warns(UserWarning, match="feature 1 holds what was feature 4") as caught:
        trainer = resume(path, env_fn=Six, progress=False)
    assert "whole_history" not in str(caught[0].message)
    torchnorm.save(trainer.learn(70), path)
    assert len(torchnorm.verify(path, Six).passed) == 2


def trained_file(env_fn, folder, **options):
    short_run("ppo", env_fn=env_fn, out=folder / "run.pt", **options).learn(192)
    return folder / "run.pt"


def edited(env_id, change):
    def make():
        env = gym.make(env_id)
        step = env.unwrapped.step
        env.unwrapped.step = lambda action: change(*step(action))
        return env

    return make


def test_rewards_that_do_not_repeat_are_listed_as_not_checked(tmp_path):
    noisy = edited(
        "Pendulum-v1", lambda obs, r, *rest: (obs, np.random.default_rng().normal(), *rest)
    )
    report = torchnorm.verify(trained_file(lambda: gym.make("Pendulum-v1"), tmp_path), noisy)
    assert report.ok and report.unchecked == (
        "The rewards, which do not repeat themselves from a seed.",
    )


def test_a_small_reward_is_compared_beside_a_large_one(tmp_path):
    def paying(cost):
        return edited(
            "CartPole-v1", lambda obs, r, end, *rest: (obs, -100 if end else cost, end, *rest)
        )

    (finding,) = torchnorm.verify(trained_file(paying(0.1), tmp_path), paying(-0.1)).findings
    assert (finding.cause, finding.step) == ("different_rewards", 1)


def test_a_termination_that_is_reported_as_a_truncation_is_found(tmp_path):
    cut = edited("CartPole-v1", lambda obs, r, end, _, info: (obs, r, False, end, info))
    (finding,) = torchnorm.verify(
        trained_file(lambda: gym.make("CartPole-v1"), tmp_path), cut
    ).findings
    assert "is truncated, where in the recording it terminates" in finding.message


def test_steps_past_what_looks_like_rounding_are_listed(tmp_path):
    def thicker():
        (env := gym.make("Swimmer-v5")).unwrapped.model.opt.viscosity *= 1.1
        return env

    report = torchnorm.verify(trained_file(lambda: gym.make("Swimmer-v5"), tmp_path), thicker)
    assert not report.ok or "of the 65 recorded steps" in report.unchecked[0]


class GloballySeeded(gym.Env):
    observation_space, action_space = gym.spaces.Box(-99, 99, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        self.state = np.random.randn(2)
        return np.float32(self.state), {}

    def step(self, action):
        self.state = 0.9 * self.state + action + np.random.randn(2)
        return np.float32(self.state), 0.0, False, False, {}


def test_environments_that_share_a_generator_raise_no_alarm(tmp_path):
    report = torchnorm.verify(trained_file(GloballySeeded, tmp_path, num_envs=2), GloballySeeded)
    assert report.ok and "does not repeat itself" in report.unchecked[0]


def test_a_task_that_needs_a_config_is_not_built(tmp_path, monkeypatch):
    path = trained_file(lambda: gym.make("Pendulum-v1"), tmp_path)
    monkeypatch.setitem(gym.registry["Pendulum-v1"].kwargs, "env_cfg_entry_point", "a:Cfg")
    assert "cannot be built without its config" in torchnorm.verify(path).unchecked[0]


@pytest.mark.parametrize("env_id", ["Acrobot-v1", "MountainCar-v0", "Swimmer-v5"])
def test_a_barely_trained_batch_raises_no_alarm(env_id, tmp_path):
    short_run(
        "ppo",
        env_fn=lambda: gym.make_vec(env_id, 16),
        total_timesteps=1024,
        num_steps=32,
        out=tmp_path / "run.pt",
    ).learn()
    assert torchnorm.verify(tmp_path / "run.pt", gym.make_vec(env_id, 16)).ok
