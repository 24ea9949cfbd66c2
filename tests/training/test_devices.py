import sys

import gymnasium as gym
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from tests.support.envs import Camera
from tests.support.fake_cuda import OneDeviceOnly
from tests.support.processes import python
from tests.support.runs import observations, short_run
from tests.support.truth import assert_close

RUNS = [("ppo", Camera), ("ppo", lambda: gym.make("CartPole-v1")), ("sac", Camera)]


def gradient_steps(trainer):
    return (
        trainer._update()
        if hasattr(trainer, "_advantages")
        else trainer._update(torch.zeros(16, dtype=torch.long, device=trainer._device))
    )


def on_fake_tensors(kind, env_fn, monkeypatch, fault=lambda output: None):
    """On `meta`, because `backward` on fake CUDA tensors needs a real GPU."""
    monkeypatch.setattr(torch, "Generator", lambda device: None)
    adam = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda parameter: None)
    env = env_fn()
    real = short_run(kind, env_fn=env_fn).agent
    agent_type, options = type(real), real._options
    with FakeTensorMode(allow_non_fake_inputs=True):  # torch.tensor stays a plain meta tensor
        with torch.device("meta"):
            agent = agent_type(env.observation_space, env.action_space, **options)
        monkeypatch.setattr(agent, "to", lambda device: agent)
        agent.actor.register_forward_hook(lambda module, inputs, output: fault(output))
        trainer = short_run(kind, env_fn=env_fn, agent=agent, device="meta", gamma=0.99)
        for optimizer in trainer._optimizers.values():
            optimizer.param_groups[0]["fused"] = True  # as on a GPU
        with OneDeviceOnly():
            return trainer, gradient_steps(trainer)


@pytest.mark.parametrize("kind,env_fn", RUNS)
def test_gradient_steps_never_sync_or_mix_devices(kind, env_fn, monkeypatch):
    trainer, losses = on_fake_tensors(kind, env_fn, monkeypatch)
    assert {loss.device.type for loss in losses.values()} == {"meta"}
    assert all(optimizer.state for optimizer in trainer._optimizers.values())


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_planted_sync_is_caught(kind, monkeypatch):
    with pytest.raises(DataDependentOutputException):
        on_fake_tensors(kind, Camera, monkeypatch, lambda output: [output.sum().item(), None][1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_agent_trained_on_cuda_loads_in_a_fresh_process_without_a_gpu(kind, tmp_path):
    trainer = short_run(kind, env_fn=Camera, device="cuda").learn(200)
    assert trainer._storage.data.device.type == "cuda"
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
