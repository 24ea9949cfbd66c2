"""What Isaac Lab, mjlab and ManiSkill expect of a trainer."""

import math
import types

import gymnasium as gym
import numpy as np
import pytest
import torch

import torchnorm
from tests.support import simulators as sims
from tests.support.runs import Recorder, short_run
from torchnorm.envs.episode_log import SimulatorLog
from torchnorm.training import PPO, resume

pytestmark = pytest.mark.filterwarnings(
    "ignore:The environment gives no last", "ignore:.*too short"
)


class Clocked:
    """Episodes of 20 steps, with a reward of 1 in each, and Isaac Lab's counters."""

    max_episode_length, common_step_counter = 20, 0
    single_observation_space, single_action_space = sims.OBSERVATIONS, sims.ACTIONS

    def __init__(self, num_envs=16):
        self.num_envs, self.reward = num_envs, torch.ones(num_envs)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def reset(self, seed=None):
        self.had_gradients = torch.is_grad_enabled()
        self.episode_length_buf.zero_()
        return torch.randn(self.num_envs, 3), {}

    def step(self, action):
        self.had_gradients |= torch.is_grad_enabled()
        self.common_step_counter += 1
        late = self.episode_length_buf.add_(1) >= 20
        self.episode_length_buf[late] = 0
        log = {"Curriculum/step": torch.tensor(self.common_step_counter), "note": "fine"}
        return torch.randn(self.num_envs, 3), self.reward, late & False, late, {"log": log}


def run(env, steps=48, kind="ppo", **options):
    trainer = short_run(kind, env_fn=lambda: env, callbacks=[seen := Recorder()], **options)
    return trainer.learn(steps * env.num_envs), seen


def test_a_simulator_runs_without_gradients_and_may_give_bool_rewards():
    env = Clocked()
    env.reward = env.reward.bool()
    trainer, seen = run(env)
    assert not env.had_gradients and trainer.mean_return == 20
    assert seen.metrics[0]["Curriculum/step"] == 24.5 and "note" not in seen.metrics[0]
    assert trainer.info["log"]["Curriculum/step"] == 48


def test_callbacks_reach_the_info_of_single_environments():
    infos = short_run("ppo", "Hopper-v5", num_envs=2).learn(2).info
    assert len(infos) == 2 and infos[0]["x_position"] != infos[1]["x_position"]


def test_the_log_takes_any_number_and_passes_over_the_rest():
    log = SimulatorLog()
    log.add({1: 2, "a": torch.tensor([1.0, math.nan]), "b": None, "c": np.array(["x"])})
    log.add({1: np.float32(4), "a": 5, "d": {"e": 1}, "f": math.nan, "g": torch.tensor(True)})
    log.add({"h": torch.zeros(0), "i": 1j, "j": 10**400})
    assert log.means() == {"1": 3, "a": 3, "g": 1}
    assert log.means() == {}


@pytest.mark.parametrize("staggers", [True, False])
def test_episodes_start_at_random_lengths_and_the_short_ones_do_not_count(staggers):
    _, seen = run(Clocked(), stagger_episodes=staggers)
    most_at_once = max(int(step.ended.sum()) for step in seen.steps)
    assert most_at_once <= 4 if staggers else most_at_once == 16
    assert {episode.length for episode in seen.episodes} == {20}


@pytest.mark.parametrize("envs", [1, 2])
def test_only_several_environments_are_staggered(envs):
    run(env := Clocked(envs), envs, num_steps=48)
    assert (env.episode_length_buf.tolist() == [1] * envs) == (envs == 1)


@pytest.mark.parametrize("is_finite", [True, False])
def test_with_a_finite_horizon_a_time_out_is_terminal(is_finite):
    env = Clocked()
    env.cfg = types.SimpleNamespace(is_finite_horizon=is_finite)
    last = run(env, 20, "sac", stagger_episodes=False)[1].steps[-1]
    assert last.ended.all() and last.terminated.tolist() == last.valid.tolist() == [is_finite] * 16


def test_isaac_lab_gets_discrete_actions_as_a_column():
    members = {"__module__": "isaaclab.envs", "single_action_space": gym.spaces.Discrete(2)}
    env = type("DirectRLEnv", (sims.IsaacCounters,), members)()  # which asserts the shape
    assert run(env, 5, actor_keys=["policy"])[1].steps[0].action.shape == (4,)


@pytest.mark.parametrize("num_envs", [16, 8])
def test_a_resume_keeps_the_curriculum_and_says_what_it_lost(num_envs, tmp_path):
    run(Clocked(), 30, out=tmp_path / "run")
    env = Clocked(num_envs)
    with pytest.warns(UserWarning, match="curricula, goes on. All its other state"):
        resume(tmp_path / "run", env_fn=lambda: env)
    assert env.common_step_counter == 30


def test_an_imported_agent_brings_its_curriculum():
    agent = run(Clocked(), 0)[0].agent
    agent._inheritance = {"simulator": {"common_step_counter": 700}}
    run(env := Clocked(), 1, agent=agent)
    assert env.common_step_counter == 701


def test_a_resume_with_other_environments_says_that_their_state_is_dropped(tmp_path):
    run(sims.SavedPendulums(4), out=tmp_path / "run")
    with pytest.warns(UserWarning, match=r"state_dict\(\) gave is dropped"):
        resume(tmp_path / "run", env_fn=lambda: sims.SavedPendulums(8))


class Reach(gym.vector.VectorEnv):
    """ManiSkill's pattern: a positive reward that grows towards a goal where the episode ends."""

    num_envs, reconfiguration_freq = 64, 0
    single_observation_space, single_action_space = gym.spaces.Box(-9, 9, (1,)), sims.ACTIONS

    def reset(self, seed=None):
        self.place, self.elapsed = torch.ones(64), torch.zeros(64)
        return self.place[:, None], {}

    def step(self, action):
        place, self.elapsed = self.place + 0.1 * action[:, 0], self.elapsed + 1
        success, late = place.abs() < 0.1, self.elapsed >= 40
        ended = success | late
        self.place, self.elapsed = place.where(~ended, 1), self.elapsed * ~ended
        info = {"final_observation": place[:, None], "final_info": {"success": success}}
        return self.place[:, None], 1 - place.abs().tanh(), success, late, info


def test_bootstrapping_at_every_end_keeps_an_agent_from_avoiding_success():
    def success_rate(**options):
        options |= {"num_steps": 40, "learning_rate": 3e-3, "gamma": 0.9, "update_epochs": 5}
        seen = run(Reach(), 40 * 30, total_timesteps=64 * 40 * 30, **options)[1]
        return seen.metrics[-1]["charts/success_rate"]

    assert success_rate() > 0.95 and success_rate(bootstrap_terminated=False) < 0.5


@pytest.mark.parametrize("bootstraps", [None, True])
def test_off_policy_trainers_can_bootstrap_at_every_end(bootstraps):
    algorithm = short_run("sac", "Hopper-v5", bootstrap_terminated=bootstraps).learn(59)._algorithm
    assert (algorithm._sample(torch.arange(59)).discount > 0).all() == bool(bootstraps)


def test_mjlabs_settings_reach_the_agent_and_the_entropy_bonus_can_change(tmp_path):
    options = {"init_std": 0.5, "critic_sizes": (7,), "clip_actions": 0.25}
    trainer, seen = run(Clocked(), 3, out=tmp_path / "run", **options)
    assert trainer.agent.actions.log_std.exp().item() == pytest.approx(0.5)
    assert trainer.agent.critic.layers[0].out_features == 7
    assert torch.cat([step.action for step in seen.steps]).abs().max() == 0.25
    with pytest.warns(UserWarning, match="not exact"):
        assert resume(tmp_path / "run", env_fn=Clocked, ent_coef=0.02).config.ent_coef == 0.02
    torchnorm.save(short_run("sac", "Pendulum-v1"), tmp_path / "sac")
    with pytest.raises(ValueError, match="only in a run of PPO"):
        resume(tmp_path / "sac", ent_coef=0.1)


@pytest.mark.parametrize("envs,period", [(16, 50_000), (40_960, 500 * 40_960)])
def test_the_default_checkpoint_period_grows_with_the_environments(envs, period):
    assert PPO(env_fn=lambda: Clocked(envs)).config.checkpoint_every == period


def test_a_second_simulation_that_cannot_be_made_fails_at_the_start():
    def second():
        raise RuntimeError("Simulation context already exists.")

    with pytest.raises(RuntimeError, match=r"already exists\. Isaac Lab allows one"):
        PPO(env_fn=Clocked, eval_env_fn=second, eval_every=10**6)


def test_a_vec_env_of_an_old_rsl_rl_is_named():
    env = sims.RslRlCounters()
    env.get_observations = lambda: (torch.zeros(4, 3), {})
    with pytest.raises(TypeError, match="rsl_rl 2 or older"):
        PPO(env_fn=lambda: env)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_on_only_while_the_trainer_learns(tf32):
    env, flags = Clocked(), []
    step = env.step
    env.step = lambda action: flags.append(torch.backends.cuda.matmul.allow_tf32) or step(action)
    run(env, 1, tf32=tf32)
    assert flags == [tf32] and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.skipif(torch.__version__ < "2.9", reason="has only the older switch")
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_tf32_works_after_torchs_newer_switch_and_leaves_it_as_it_was(precision, request):
    env, flags, matmul = Clocked(), [], torch.backends.cuda.matmul
    step = env.step
    env.step = lambda action: flags.append(matmul.fp32_precision) or step(action)
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = precision
    run(env, 1, tf32=True)
    assert flags == ["tf32"] and matmul.fp32_precision == precision
