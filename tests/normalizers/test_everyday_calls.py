"""`device=`, `mean`, `std` and `summary`."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm import ObsNorm, PercentileScale, PopArt, RewardNorm, RunningMeanStd, ValueNorm
from torchnorm.training import PPO, SAC, Callback

KINDS = {
    "obs": lambda **device: ObsNorm(3, **device),
    "dict": lambda **device: ObsNorm({"a": 2, "b": {"c": 1}}, **device),
    "reward": lambda **device: RewardNorm(num_envs=2, **device),
    "statistics": lambda **device: RunningMeanStd(3, **device),
    "value": ValueNorm,
    "popart": lambda **device: PopArt(nn.Linear(2, 1, device="cpu"), **device),
    "percentiles": PercentileScale,
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_device_places_all_state_whatever_the_default_device(make):
    on_meta = make(device="meta")
    assert all(tensor.is_meta for tensor in (*on_meta.buffers(), *on_meta.parameters()))
    with torch.device("meta"):
        norm = make(device="cpu")
    assert all(buffer.is_cpu for buffer in norm.buffers())
    assert_same(list(norm.buffers()), list(make().buffers()))
    assert set(map(type, json.loads(json.dumps(norm.summary())).values())) == {float}
    with pytest.raises(TypeError, match="MPS"):
        make(device="mps")


def test_mean_and_std_are_copies_of_what_is_applied():
    norm, x = ObsNorm(2, std_offset=0.01, std_floor=0.5, clip=None), torch.randn(99, 2).double()
    norm.update(x := x * torch.tensor([0.1, 3]) + 7)
    assert_close(norm.std, [0.5, np.sqrt(x[:, 1].numpy().var() + 1e-8) + 0.01], 1e-12)
    before = snapshot(norm)
    assert_close((x - norm.mean) / norm.std, norm(x), 1e-12)
    norm.mean.zero_(), norm.std.zero_()
    assert_same(snapshot(norm), before)
    nested = ObsNorm({"a": {"b": 2}}, std_offset=0.01, std_floor=0.5)
    nested.update({"a": {"b": x}})
    assert_same([nested.mean, nested.std], [{"a": {"b": norm.mean}}, {"a": {"b": norm.std}}])


class Rescaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = ObsNorm.from_range([0, 2], [4, 3])

    def forward(self, x):
        return self.norm(x).tanh() * self.norm.std.float() + self.norm.mean.float()


def test_a_policy_that_reads_mean_and_std_compiles_and_exports_but_is_not_fused(tmp_path):
    policy, x = Rescaling(), torch.randn(5, 2)
    torchnorm.export(policy, tmp_path / "policy.jit", 2)
    assert_close(torch.jit.load(tmp_path / "policy.jit")(x), policy(x))
    assert_close(torch.compile(policy, fullgraph=True, backend="aot_eager")(x), policy(x))
    with pytest.raises(TypeError, match="cannot"):
        torchnorm.fuse(policy)


def test_the_std_of_rewards_has_the_bound_on_returns():
    norm = RewardNorm(return_bound=5)
    norm.update([100.0, 101.0], False)
    assert norm.std == pytest.approx(101 / 5)
    assert norm.summary([1.0, 300.0]) == pytest.approx(
        {"count": 2, "skipped": 0, "mean": 100.5, "std": 20.2, "clipped": 0.5}
    )


def test_a_summary_has_each_entry_and_changes_nothing():
    norm = ObsNorm({"arm": {"joints": 2}, "camera": (2, 2, 2)}, channel_dim=0, eps=0, clip=2)
    camera = np.arange(16, dtype=np.uint8).reshape(2, 2, 2, 2)
    norm.update({"arm": {"joints": [[1, 10], [3, 30]]}, "camera": camera})
    before = snapshot(norm)
    summary = norm.summary({"arm": {"joints": [[9, 20], [np.nan, 25]]}, "camera": camera})
    assert {k.removeprefix("arm/joints/"): v for k, v in summary.items() if "arm" in k} == {
        "count": 2,
        "skipped": 0,
        "clipped": 0.25,
        "mean_min": 2,
        "mean_max": 20,
        "std_min": 1,
        "std_max": 10,
    }
    assert (summary["camera/mean_max"], summary["camera/clipped"]) == (9.5, 0)
    assert_same(snapshot(norm), before)
    assert ObsNorm(1, clip=None).summary([[1e9]])["clipped"] == 0


@pytest.mark.parametrize(
    "kind,options",
    [
        (PPO, {"num_steps": 64, "update_epochs": 1}),
        (SAC, {"learning_starts": 10, "batch_size": 4, "hidden_sizes": (8,)}),
    ],
)
def test_trainers_log_the_summary_once_a_cycle(kind, options):
    seen = []

    class Watch(Callback):
        def on_update(self, trainer, metrics):
            own = {k.split("/")[1]: v for k, v in metrics.items() if k.startswith("obs_norm/")}
            seen.append((own, trainer.agent.obs_norm.summary()))

    kind("Pendulum-v1", callbacks=[Watch()], **options).learn(128)
    assert seen and all(logged == truth and logged["count"] > 60 for logged, truth in seen)
