"""The manual's recipes for RL Zoo, the Hugging Face Hub and PettingZoo, with the real libraries."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import PyTorchModelHubMixin

import torchnorm
from tests.support.processes import ROOT, python
from tests.support.recipes import run_recipe
from tests.support.truth import assert_statistics
from torchnorm import ObsNorm, RewardNorm


def test_rl_zoo_trains_a_zip_that_verifies_and_that_its_own_enjoy_plays(tmp_path):
    script = re.search(r'title="train.py"\n(.*?)```', (ROOT / "docs/sb3.md").read_text(), re.S)[1]
    (tmp_path / "train.py").write_text(script)
    task = "--algo", "ppo", "--env", "Pendulum-v1", "-f", tmp_path
    small = "-n", 128, "-params", "normalize:False", "n_steps:32", "use_sde:False", "n_epochs:1"
    python(tmp_path / "train.py", *task, "--eval-freq", 128, "--eval-episodes", 1, *small)
    folder = tmp_path / "ppo/Pendulum-v1_1"
    assert not list(folder.rglob("*.pkl"))
    for name in ("Pendulum-v1.zip", "best_model.zip"):
        report = torchnorm.verify(folder / name)
        assert report.ok and len(report.passed) == 2
    assert torchnorm.load(folder / "Pendulum-v1.zip").obs_norm.running_count[0] == 128
    played = python("-m", "rl_zoo3.enjoy", *task, "--no-render", "-n", 200)
    assert "Episode Reward" in played.stdout


class HubPolicy(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self, features: int):
        super().__init__()
        self.obs_norm, self.head = ObsNorm(features), torch.nn.Linear(features, 1)

    def forward(self, obs):
        return self.head(self.obs_norm(obs))


def test_the_hubs_mixin_keeps_the_statistics_and_strict_notices_their_loss(tmp_path):
    policy, obs = HubPolicy(3), torch.randn(100, 3) + 50
    policy.obs_norm.update(obs)
    policy.save_pretrained(tmp_path / "policy")
    loaded = HubPolicy.from_pretrained(tmp_path / "policy")
    assert torch.equal(loaded(obs), policy(obs))
    assert loaded.obs_norm.running_mean.dtype == torch.float64
    weights = policy.head.state_dict(prefix="head.")
    safetensors.torch.save_file(weights, tmp_path / "policy/model.safetensors")
    assert not HubPolicy.from_pretrained(tmp_path / "policy").obs_norm.running_count.any()
    with pytest.raises(RuntimeError, match="running_mean"):
        HubPolicy.from_pretrained(tmp_path / "policy", strict=True)


def test_pettingzoos_agents_count_for_as_long_as_each_is_alive(tmp_path, monkeypatch):
    seen, steps = [], []
    for kind, calls in (ObsNorm, seen), (RewardNorm, steps):

        def observe(self, *args, calls=calls, original=kind.observe, **options):
            calls.append((args[0], options.get("env_ids")))
            return original(self, *args, **options)

        monkeypatch.setattr(kind, "observe", observe)
    recipe = run_recipe("recipes", "PettingZoo", tmp_path)
    assert_statistics(recipe["obs_norm"], torch.tensor(np.concatenate([x for x, _ in seen])))
    running, returns = np.zeros(3), []
    for rewards, ids in steps:
        running[ids] = 0.99 * running[ids] + rewards
        returns += running[ids].tolist()
    assert recipe["reward_norm"].running_var.item() == pytest.approx(np.var(returns))
    assert not recipe["reward_norm"].returns.any()
