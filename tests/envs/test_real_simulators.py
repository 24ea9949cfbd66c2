"""Training on mjlab, envpool and ManiSkill. `make test-simulators` installs each by itself."""

import os
from unittest import mock

import pytest
import torch

import torchnorm
from tests.support.processes import python
from tests.support.runs import Recorder
from tests.support.truth import assert_same
from torchnorm import wrappers
from torchnorm.agents import PPOAgent
from torchnorm.files.configs import read_config
from torchnorm.training import PPO, SAC, resume

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILE = [False, True] if DEVICE == "cuda" else [False]


def assert_acts_alike_in_a_fresh_process(agent, obs, folder):
    torch.save(agent, folder / "agent.pt")
    torch.save(obs, folder / "obs.pt")
    code = """
import os, sys, torch, torchnorm
os.chdir(sys.argv[1])
torch.save(torch.from_numpy(torch.load("agent.pt").act(torch.load("obs.pt"))), "actions.pt")
"""
    python("-c", code, folder)
    assert_same(torch.load(folder / "actions.pt").numpy(), agent.act(obs))


def mjlab_cartpoles(auto_reset=True):
    os.environ.setdefault("MUJOCO_GL", "disable")
    envs = pytest.importorskip("mjlab.envs")
    from mjlab.tasks.cartpole.cartpole_env_cfg import cartpole_balance_env_cfg

    config = cartpole_balance_env_cfg()
    config.scene.num_envs, config.episode_length_s, config.auto_reset = 64, 10.0, auto_reset
    return envs.ManagerBasedRlEnv(config, device=DEVICE)


@pytest.mark.parametrize("compile", COMPILE)
def test_ppo_learns_mjlabs_cartpole(compile, tmp_path):
    """An episode lasts 10 seconds, and earns at most 1 a second."""
    env = mjlab_cartpoles()
    options = {
        "actor_keys": ["actor"],
        "critic_keys": ["critic"],
        "num_steps": 16,
        "gamma": 0.95,
        "compile": compile,
    }
    options |= {"num_minibatches": 4, "update_epochs": 5, "learning_rate": 3e-3, "progress": False}
    trainer = PPO(env_fn=lambda: env, total_timesteps=80_000, out=tmp_path / "run", **options)
    before = torchnorm.evaluate(trainer.agent, env, 64).mean_return
    after = torchnorm.evaluate(trainer.learn().agent, env, 64).mean_return
    print(f"mjlab: {before:.2f} untrained, {after:.2f} trained")
    assert before < 7 and after > 9
    obs = {"actor": env.reset()[0]["actor"].clone()}
    assert_acts_alike_in_a_fresh_process(trainer.agent, obs, tmp_path)
    with pytest.warns(UserWarning, match="64 environments did not return"):
        resume(tmp_path / "run", env_fn=lambda: env, total_timesteps=90_000, progress=False).learn(
            64
        )


def test_sac_and_the_wrappers_take_mjlab_with_resets_by_hand():
    env = mjlab_cartpoles(auto_reset=False)
    options = {"actor_keys": ["actor"], "action_bounds": (-1, 1), "gradient_steps": 1}
    trainer = SAC(env_fn=lambda: env, hidden_sizes=(16,), progress=False, **options).learn(64 * 201)
    assert trainer._algorithm.storage.size == 64 * 201 and 0 < trainer.mean_return < 10
    wrapped = wrappers.NormalizeReward(inner := wrappers.NormalizeObservation(env))
    wrapped.reset()
    wrapped.step(torch.zeros(64, 1, device=DEVICE))
    wrapped.reset(env_ids=torch.tensor([3], device=DEVICE))
    assert inner.obs_rms["actor"].count == pytest.approx(129, abs=1e-3)
    assert (wrapped.discounted_reward == 0).nonzero().tolist() == [[3]]


TASKS = {"cartpole": "Mjlab-Cartpole-Balance", "go1": "Mjlab-Velocity-Flat-Unitree-Go1"}


def mjlab_task(name, num_envs=16):
    os.environ.setdefault("MUJOCO_GL", "disable")
    envs = pytest.importorskip("mjlab.envs")
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(TASKS[name])
    config.scene.num_envs = num_envs
    return envs.ManagerBasedRlEnv(config, device=DEVICE)


WITHOUT_THE_LIBRARIES = """
import sys
sys.modules.update(mjlab=None, rsl_rl=None)
import torchnorm
torchnorm.save(torchnorm.load(sys.argv[1]), sys.argv[2])
"""


@pytest.mark.parametrize("task", TASKS)
def test_a_checkpoint_from_mjlabs_train_command_acts_as_its_own_export(task, tmp_path):
    env = mjlab_task(task)
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.rl.exporter_utils import get_base_metadata
    from onnx.reference import ReferenceEvaluator

    flags = "--gpu-ids None --env.scene.num-envs 16 --agent.max-iterations 2"
    flags += " --agent.logger tensorboard --agent.upload-model False"
    flags += " --agent.actor.obs-normalization True"
    flags += " --agent.actor.class-name torchnorm.adapters.rsl_rl:MLPModel"
    trained = python(
        "-m", "mjlab.scripts.train", TASKS[task], "--log-root", tmp_path, *flags.split()
    )
    assert "fused by torchnorm" in trained.stdout
    (path,) = tmp_path.rglob("model_1.pt")
    python("-c", WITHOUT_THE_LIBRARIES, path, tmp_path / "agent.pt")
    agent, config = (
        torchnorm.load(tmp_path / "agent.pt"),
        read_config(path.parent / "params/agent.yaml"),
    )
    config["actor"]["class_name"] = "MLPModel"
    runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env), config)
    runner.load(path)
    runner.export_policy_to_onnx(tmp_path)
    exported = ReferenceEvaluator(str(tmp_path / "policy.onnx"))
    for obs in env.reset()[0]["actor"].cpu().numpy()[:, None]:
        assert abs(agent.act(obs) - exported.run(None, {"obs": obs})[0]).max() < 1e-5

    torchnorm.save(agent, tmp_path / "agent.pt", env=env)
    names = torchnorm.load(tmp_path / "agent.pt").names
    if task == "go1":
        joints = get_base_metadata(env, "")["joint_names"]
        assert names["actions"] == joints
        assert names["observations"]["actor"][9:21] == [f"joint_pos/{joint}" for joint in joints]
        assert names["observations"]["actor"][33] == f"actions/{joints[0]}"
    else:
        assert names["observations"]["actor"][:2] == ["cart_pos/slider", "pole_angle/0"]


class InOtherOrder:
    """A simulator without names, whose joints are listed by depth, as Isaac Lab lists them."""

    BY_DEPTH = torch.arange(12).view(4, 3)[[1, 0, 3, 2]].T.flatten()

    def __init__(self, env, observations, actions):
        self.simulator, self.places = env, torch.arange(48)
        for start in (9, 21) if observations else ():
            self.places[start : start + 12] = start + self.BY_DEPTH
        self.driven = self.BY_DEPTH.argsort() if actions else torch.arange(12)
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(env, name))

    def show(self, obs):
        seen = obs["actor"][:, self.places]
        seen[:, 33:45] = seen[:, 33:45][:, self.driven.argsort()]  # the policy's own last action
        return {**obs, "actor": seen}

    def reset(self, seed=None):
        return self.show(self.simulator.reset(seed=seed)[0]), {}

    def step(self, action):
        obs, *rest = self.simulator.step(action[:, self.driven])
        return self.show(obs), *rest


def test_verify_names_isaac_labs_joint_order_on_mjlabs_go1(tmp_path):
    env = mjlab_task("go1")
    spaces, keys = (env.single_observation_space, env.single_action_space), ["actor"]
    agent = PPOAgent(*spaces, actor_keys=keys, critic_keys=keys)
    agent.obs_norm.update(env.reset()[0])
    for _ in range(60):  # after a reset alone, many features would count as constant
        agent.obs_norm.update(env.step(0.5 * torch.randn(env.num_envs, 12))[0])
    torchnorm.save(agent, tmp_path / "agent.pt", env=env)
    for observations, actions in (False, False), (True, False), (False, True), (True, True):
        other = InOtherOrder(env, observations, actions)
        report = torchnorm.verify(tmp_path / "agent.pt", other)
        print(report)
        places, driven = torch.arange(48), torch.arange(12)
        for finding in report.findings:
            order = {"permuted": places, "permuted_actions": driven}[finding.cause]
            order[list(finding.features)] = torch.tensor(finding.sources)
        assert places.equal(other.places) and driven.equal(other.driven.argsort())


def test_mjlabs_go1_keeps_its_curriculum_and_its_logs_over_a_resume(tmp_path):
    seen, run = Recorder(), {"out": tmp_path / "run.pt", "progress": False}
    options = {"actor_keys": ["actor"], "num_steps": 6, "num_minibatches": 2, "hidden_sizes": [8]}
    PPO(env_fn=lambda: mjlab_task("go1"), **run, **options).learn(16 * 12)
    env = mjlab_task("go1", num_envs=8)
    with pytest.warns(UserWarning, match="step counter, which drives curricula, goes on"):
        trainer = resume(run["out"], env_fn=lambda: env, callbacks=[seen], **run)
    assert env.common_step_counter == 12
    trainer.learn(8)
    env.episode_length_buf[0] = env.max_episode_length  # it logs when an episode ends
    trainer.learn(8 * 5)
    assert env.common_step_counter == 18 and len(env.episode_length_buf.unique()) > 4
    series = [name for name in seen.metrics[-1] if not name.startswith(("charts/", "losses/"))]
    print(f"Go1 logs {len(series)} series")
    assert {name.partition("/")[0] for name in series} >= {"Episode_Reward", "Curriculum"}


def test_the_mjlab_example_trains_goes_on_and_exports(tmp_path):
    pytest.importorskip("mjlab")
    for iterations in (1, 2):
        flags = "--num-envs", 8, "--iterations", iterations, "--out", tmp_path / "run.pt"
        python("examples/ppo_mjlab.py", *flags, env={"MUJOCO_GL": "disable"})
    assert torch.load(tmp_path / "run.pt")["trainer"]["steps"] == 2 * 8 * 32
    assert (tmp_path / "run.onnx").exists()


@pytest.fixture
def mani_skill_cubes(monkeypatch):
    """One environment without visuals, which is all that runs where there is no Vulkan."""
    pytest.importorskip("mani_skill.envs")
    import gymnasium as gym
    import sapien
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    monkeypatch.setattr(sapien.render, "RenderMaterial", mock.MagicMock())
    for name in dir(sapien.ActorBuilder):
        if name.startswith("add_") and "visual" in name:
            monkeypatch.setattr(sapien.ActorBuilder, name, lambda builder, *_, **__: builder)
    options = {"obs_mode": "state", "render_backend": "none", "max_episode_steps": 10}
    return lambda **more: ManiSkillVectorEnv(gym.make("PushCube-v1", **options, **more))


@pytest.mark.parametrize("reward_mode", ["normalized_dense", "sparse"])
def test_ppo_bootstraps_and_logs_success_on_mani_skill(mani_skill_cubes, reward_mode):
    env, seen = mani_skill_cubes(reward_mode=reward_mode), Recorder()
    options = {"num_steps": 40, "num_minibatches": 2, "callbacks": [seen], "progress": False}
    trainer = PPO(env_fn=lambda: env, **options).learn(35)
    env.base_env.goal_region.set_pose(env.base_env.obj.pose)
    trainer.learn(5)
    assert trainer.config.bootstrap_terminated and seen.steps[35].terminated
    assert seen.metrics[0]["charts/success_rate"] == 1 / 4


def envpool_cartpoles(**options):
    return pytest.importorskip("envpool").make("CartPole-v1", "gymnasium", num_envs=64, **options)


@pytest.mark.parametrize("compile", COMPILE)
def test_ppo_solves_envpools_cartpole(compile, tmp_path):
    options = {"num_steps": 32, "num_minibatches": 8, "learning_rate": 1e-3, "compile": compile}
    agent = (
        PPO(env_fn=envpool_cartpoles, total_timesteps=200_000, progress=False, **options)
        .learn()
        .agent
    )
    result = torchnorm.evaluate(agent, envpool_cartpoles(seed=1), 64)
    print(f"envpool: {result.mean_return:.1f}")
    assert result.mean_return >= 475 and result.returns == result.lengths
    assert_acts_alike_in_a_fresh_process(
        agent, torch.tensor(envpool_cartpoles().reset()[0]), tmp_path
    )


@pytest.mark.parametrize("library", [wrappers, wrappers.vector])
def test_the_wrappers_skip_envpools_filler_steps(library):
    env = library.NormalizeReward(library.NormalizeObservation(envpool_cartpoles()))
    env.reset()
    real_steps = sum(
        (env.step(torch.zeros(64).int().numpy())[4]["elapsed_step"] > 0).sum() for _ in range(30)
    )
    assert real_steps < 30 * 64 and env.return_rms.count == pytest.approx(real_steps, abs=1e-3)


def test_an_asynchronous_envpool_is_refused():
    with pytest.raises(TypeError, match="batch_size equal"):
        PPO(env_fn=lambda: envpool_cartpoles(batch_size=8))
