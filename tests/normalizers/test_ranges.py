"""`ObsNorm.from_range` and `from_quantiles`."""

import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from torchnorm import ObsNorm

DATA = np.random.default_rng(0).lognormal(size=(1000, 4, 3))


def test_limits_go_to_one_and_nothing_is_clipped_or_learned():
    norm = ObsNorm.from_range([-0.01, 2, 5], [0.01, 6, 5])
    x = torch.tensor([[-0.01, 2, 5], [0.01, 6, 5], [1, 4, 7]], dtype=torch.float64)
    np.testing.assert_allclose(norm.observe(x), [[-1, -1, 0], [1, 1, 0], [100, 0, 2]], atol=1e-12)
    np.testing.assert_allclose(norm.inverse(norm(x)), x, atol=1e-12)
    assert ObsNorm.from_range(0, [2, 4])(torch.ones(2)).tolist() == [0, -0.5]


def from_one_buffer(data):
    buffer = np.empty_like(data[:100])
    for batch in np.split(data, 10):
        buffer[:] = batch
        yield buffer


@pytest.mark.parametrize(
    "form", [np.copy, torch.from_numpy, lambda x: np.array_split(x, 7), from_one_buffer]
)
def test_quantiles_of_each_step_of_a_chunk_leave_out_bad_values(form):
    data = DATA.copy()
    data[:3, 1, 2] = np.nan, np.inf, 1e30
    low, high = np.nanquantile(np.where(data < 1e20, data, np.nan), [0.01, 0.99], axis=0)
    found = ObsNorm.from_quantiles(form(data))(torch.from_numpy(DATA))
    np.testing.assert_allclose(found, 2 * (DATA - low) / (high - low) - 1, atol=1e-10)


def test_a_rare_gripper_action_comes_back_whole_and_the_data_stays():
    grips = torch.zeros(1000, 1, dtype=torch.float64)
    grips[[5, 70]] = 1
    norm = ObsNorm.from_quantiles(grips)
    assert grips[[5, 70]].all() and torch.equal(norm(grips), 2 * grips - 1)
    assert torch.equal(norm.inverse(norm(grips)), grips)


@pytest.mark.parametrize(
    "call,message",
    [
        (lambda: ObsNorm.from_range([0, 3], [1, 2]), "Feature 1 has the range 3 to 2"),
        (lambda: ObsNorm.from_range([0], [np.inf]), "finite limits"),
        (lambda: ObsNorm.from_range([0, 0], [[1], [1]]), "low has the shape"),
        (lambda: ObsNorm.from_quantiles(np.array([[0, np.nan]])), "Feature 1 has no finite"),
        (lambda: ObsNorm.from_quantiles(DATA, 0.9, 0.1), "below high"),
        (lambda: ObsNorm.from_quantiles(DATA, 1, 99), "high"),
        (lambda: ObsNorm.from_quantiles([*DATA[:, 0]]), "Stack single samples"),
        (lambda: ObsNorm.from_quantiles([]), "Batches need"),
        (lambda: ObsNorm.from_quantiles({"state": DATA}), "got dict"),
    ],
)
def test_bad_input_is_refused_by_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


class Imitator(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.state_norm = ObsNorm.from_range([-width, 0, 3], [width, 2, 3])
        self.action_norm = ObsNorm.from_range([0, -width], [1, width])
        self.net = nn.Linear(3, 2)

    def forward(self, state):
        return self.action_norm.inverse(self.net(self.state_norm(state)))


def test_a_policy_with_two_ranges_is_saved_compiled_and_exported(tmp_path):
    policy, other = Imitator(0.01).eval().requires_grad_(False), Imitator(5).eval()
    x = torch.rand(9, 3) * torch.tensor([0.01, 2, 4])
    y = policy.net((x - torch.tensor([0, 1, 3])) / torch.tensor([0.01, 1, 1]))
    expected = y * torch.tensor([0.5, 0.01]) + torch.tensor([0.5, 0])
    torchnorm.save(policy, tmp_path / "policy.pt")
    torchnorm.load(tmp_path / "policy.pt", into=other)
    torchnorm.export(policy, tmp_path / "policy.onnx", observation_space=3)
    exported = torchnorm.load(tmp_path / "policy.onnx").act(x)
    compiled = torch.compile(policy, backend="aot_eager", fullgraph=True)(x)
    for found in other(x), compiled, torch.as_tensor(exported):
        torch.testing.assert_close(found, expected)
    assert other.action_norm.is_frozen


def test_a_range_outlasts_resetting_the_parameters_and_the_meta_device():
    with torch.device("meta"):
        late = ObsNorm.from_range(np.array([0.0, 0.0]), np.array([10.0, 100.0]))
    (early := ObsNorm.from_range([0, 0], [10, 100])).reset_parameters()
    for norm in early, late.to_empty(device="cpu"):
        assert norm([10, 0]).tolist() == [1, -1] and norm.is_frozen


def test_quantiles_of_a_data_loader_are_those_of_its_one_part():
    from torch.utils.data import DataLoader, TensorDataset

    x = torch.randn(128, 3)
    norm = ObsNorm.from_quantiles(DataLoader(TensorDataset(x), 64))
    assert norm.mean.equal(ObsNorm.from_quantiles(x).mean)
    with pytest.raises(ValueError, match="2 parts"):
        ObsNorm.from_quantiles(DataLoader(TensorDataset(x, x), 64))
    with pytest.raises(TypeError, match="one of the entries"):
        ObsNorm.from_quantiles([{"state": x}])


def test_other_libraries_wrappers_stop_learning_when_they_get_a_range():
    import gymnasium as gym

    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    norm, env = ObsNorm.from_range([-1] * 3, [1] * 3), gym.make("Pendulum-v1")
    torchnorm.importers.to_gymnasium(wrapped := gym.wrappers.NormalizeObservation(env), norm)
    batch = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: env]), norm_reward=False)
    torchnorm.importers.to_sb3(batch, norm)
    assert not wrapped.update_running_mean and not batch.training
