"""No host sync and no mix of devices, in the modules and in the Triton launcher."""

import types

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

import torchnorm
from tests.support.fake_cuda import CrossesDevices, OneDeviceOnly, fake_device
from torchnorm import ObsNorm, RewardNorm, frozen
from torchnorm.kernels import dispatch, triton_backend, triton_launch
from torchnorm.training import PPO


@pytest.fixture(params=["plain torch", "triton launcher"])
def launches(request, monkeypatch):
    """Fake tensors take the plain-torch path, so the launcher is put in its place."""
    seen = []
    if request.param == "triton launcher":
        monkeypatch.setattr(dispatch, "PLAIN_TORCH", triton_backend)
        monkeypatch.setattr(
            triton_launch, "ordinary_launch", lambda kernel, *_: seen.append(kernel)
        )
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return seen


def use_everything():
    with fake_device():
        obs_norm, reward_norm, teams = ObsNorm(17), RewardNorm(), RewardNorm(num_envs=(600, 8))
        outputs, flags = [], torch.zeros(600, dtype=torch.bool)
        with OneDeviceOnly():
            for x in (torch.randn(8, 17), torch.randn(600, 17)):
                obs_norm.update(x, mask=x.sum(1) > 0)
                outputs += [obs_norm.observe(x), obs_norm(x), obs_norm.inverse(x)]
            reward = torch.randn(600)
            outputs += [
                reward_norm.observe(reward, flags, flags.float(), flags),
                reward_norm(reward),
            ]
            outputs += [reward_norm.observe(reward, False), obs_norm.observe(x, mask=True)]
            reward_norm.reset_returns(flags)
            outputs.append(obs_norm.observe(x, out=torch.empty_like(x)))
            outputs.append(reward_norm.observe(reward[:9], False, env_ids=torch.arange(9)))
            outputs.append(teams.observe(torch.randn(600, 8), flags))
            with frozen(obs_norm):
                outputs.append(obs_norm.eval().observe(x))
            obs_norm.freeze().merge(obs_norm)
    return outputs


def test_nothing_leaves_the_device(launches):
    assert {y.device.type for y in use_everything()} == {"cuda"}
    assert len(set(launches)) == (6 if dispatch.PLAIN_TORCH is triton_backend else 0)


@pytest.mark.parametrize(
    "fault,error",
    [
        (lambda x: x.sum().item(), DataDependentOutputException),
        (lambda x: x.cpu(), CrossesDevices),
    ],
)
def test_a_planted_sync_is_caught(launches, monkeypatch, fault, error):
    adopt = dispatch.PLAIN_TORCH.adopt
    monkeypatch.setattr(dispatch.PLAIN_TORCH, "adopt", lambda x: (fault(x), adopt(x))[1])
    with pytest.raises(error):
        use_everything()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_blank_normalizer_is_noticed_without_reading_the_gpu(is_frozen, recwarn):
    """Reading would break the capture of a CUDA graph."""
    with fake_device():
        norm = ObsNorm(3).freeze() if is_frozen else ObsNorm(3)
        for name, buffer in norm.named_buffers():  # as after .cuda(), with no write by the fakes
            if not (is_frozen and name == "settings"):
                setattr(norm, name, buffer.clone())
        for _ in range(2):
            norm._note_use_while_blank(torch.randn(8, 3))
    assert any("no data yet" in str(warning.message) for warning in recwarn) != is_frozen


def test_mps_is_refused_by_name(tmp_path):
    norm = ObsNorm(3)
    on_mps = types.SimpleNamespace(device=torch.device("mps"))
    torchnorm.save(norm, tmp_path / "norm.pt")
    for move in (
        lambda: norm._apply(lambda tensor: on_mps),
        lambda: torchnorm.load(tmp_path / "norm.pt", "mps", into=norm),
        lambda: PPO("Pendulum-v1", device="mps"),
    ):
        with pytest.raises(TypeError, match=r"Apple's MPS.*Use the CPU"):
            move()
    assert norm.running_mean.is_cpu
