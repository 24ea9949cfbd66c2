"""The whole loop on tensors without data, where a host sync or a mix of devices raises."""

import sys

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from tests.support import simulators as sims
from tests.support.envs import Camera
from tests.support.fake_cuda import CrossesDevices, FakeMode, OneDeviceOnly
from tests.support.processes import python
from tests.support.runs import observations, short_run
from tests.support.truth import assert_close
from torchnorm import RewardNorm, agents
from torchnorm.envs.episode_log import EpisodeLog
from torchnorm.normalizers.base import is_blank
from torchnorm.training.algorithms import ppo

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def reads_on_fake_tensors(kind, env_type, monkeypatch, fault=lambda output: None, **options):
    """The steps at which the loop read its metrics. Any other read raises.

    It runs on `meta`, because `backward` on fake CUDA tensors needs a real GPU.
    """
    reads, fused_adam = [], torch._fused_adam_

    def adam_without_tensor_rate(weights, *lists, lr, **settings):
        assert lr.device == weights[0].device  # on a GPU torch takes it; on `meta` it cannot
        fused_adam(weights, *lists, lr=0.1, **settings)

    monkeypatch.setattr(torch, "_fused_adam_", adam_without_tensor_rate)
    monkeypatch.setattr(torch, "Generator", lambda device, real=torch.Generator: real())
    monkeypatch.setattr(EpisodeLog, "read", lambda log: reads.append(trainer.steps) or [])
    monkeypatch.setattr(RewardNorm, "clear", "after")  # read once, before the loop
    limits = {} if kind == "ppo" else {"action_bounds": (-1, 1)}
    spaces = env_type.single_observation_space, env_type.single_action_space
    with FakeMode(allow_non_fake_inputs=True):  # torch.tensor stays a plain meta tensor
        with torch.device("meta"):
            agent_type = getattr(agents, f"{kind.upper()}Agent")
            extras = {"normalize_value": True} if kind == "ppo" else limits
            agent = agent_type(*spaces, hidden_sizes=(16, 16), actor_keys=["policy"], **extras)
        monkeypatch.setattr(agent, "to", lambda device: agent)
        monkeypatch.setattr(agent, "_is_stock", lambda: True)
        agent.actor.register_forward_hook(lambda module, inputs, output: fault(output))
        env = env_type(4, "meta")
        trainer = short_run(
            kind, env_fn=lambda: env, agent=agent, device=None, gamma=0.99, **options
        )
        monkeypatch.setattr(trainer, "_read_metrics", lambda metrics: {})
        trainer._algorithm.generator = None
        with OneDeviceOnly():
            trainer.learn(32)
    return reads


class Choices(sims.IsaacCounters):
    single_action_space = sims.gym.spaces.MultiDiscrete([3])

    def step(self, action):
        return super().step(action.float())


@pytest.mark.parametrize("env_type", [sims.IsaacCountersWithFinalObs, Choices])
def test_ppo_reads_its_device_only_once_per_rollout(env_type, monkeypatch):
    options = {"num_steps": 4, "target_kl": 0.01, "adaptive_kl": 0.01, "ent_coef": 0.1}
    assert reads_on_fake_tensors("ppo", env_type, monkeypatch, **options) == [16, 32, 32]


def test_ppo_stops_asking_whether_its_statistics_are_blank(monkeypatch):
    """Fake tensors hide that read, which waits for a real GPU."""
    asked, trainer = [], short_run("ppo", "Pendulum-v1", num_steps=8, num_envs=1)
    monkeypatch.setattr(ppo, "is_blank", lambda norm: asked.append(trainer.steps) or is_blank(norm))
    trainer.learn(40).agent.obs_norm.reset()
    trainer.learn(8)
    assert asked == [8, 16, 48]


@pytest.mark.parametrize("kind", ["sac", "tqc", "td3"])
def test_off_policy_loops_read_their_device_only_once_a_cycle(kind, monkeypatch):
    monkeypatch.setattr(
        sys.modules["torchnorm.training.algorithms.off_policy"], "UPDATES_PER_CYCLE", 3
    )
    options = {"learning_starts": 16, "train_every": 1, "gradient_steps": 1}
    assert reads_on_fake_tensors(kind, sims.IsaacCounters, monkeypatch, **options) == [24, 32]


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: x.cpu()])
def test_a_planted_sync_is_caught(kind, fault, monkeypatch):
    options = {"learning_starts": 0} if kind == "sac" else {}
    with pytest.raises((DataDependentOutputException, CrossesDevices)):
        reads_on_fake_tensors(
            kind, sims.IsaacCounters, monkeypatch, lambda x: (fault(x), None)[1], **options
        )


@on_gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_real_gpu_is_never_waited_for_inside_a_cycle(kind, compile):
    options = {"num_steps": 8} if kind == "ppo" else {"train_every": 1, "gradient_steps": 1}
    trainer = short_run(
        kind, env_fn=lambda: sims.SavedPendulums(8, "cuda"), device=None, compile=compile, **options
    ).learn(256)
    source, algorithm = trainer._source, trainer._algorithm
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(8):
            algorithm.count(source.step(algorithm.act(source.observation()), algorithm.record))
        algorithm.update(0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.is_cuda and weight.isfinite().all() for weight in trainer.agent.parameters())


@on_gpu
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_agent_trained_on_cuda_loads_in_a_fresh_process_without_a_gpu(kind, tmp_path):
    trainer = short_run(kind, env_fn=Camera, device="cuda").learn(200)
    torch.save(trainer.agent, tmp_path / "agent.pt")
    code = """
import sys, torch, torchnorm
from tests.support.envs import Camera
from tests.support.runs import observations
actions = torchnorm.load(sys.argv[1] + "/agent.pt").act(observations(Camera(), 4))
torch.save(torch.from_numpy(actions), sys.argv[1] + "/actions.pt")
"""
    python("-c", code, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    expected = trainer.agent.act(observations(Camera(), 4))
    assert_close(torch.load(tmp_path / "actions.pt"), expected, 1e-2)  # convolutions use TF32
