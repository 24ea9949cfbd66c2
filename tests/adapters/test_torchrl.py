"""The examples for TorchRL, with the real library."""

import runpy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate

from tests.support.processes import ROOT
from tests.support.truth import assert_close, assert_statistics, normalized
from torchnorm import ObsNorm, tie

pytestmark = pytest.mark.filterwarnings("ignore:::torchrl", "ignore::DeprecationWarning")


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda algorithm: runpy.run_path(str(ROOT / f"examples/{algorithm}_torchrl.py"))


def record_calls(monkeypatch, owner, method, record):
    original = getattr(owner, method)

    def recording(self, data, *args, **kwargs):
        record(data.clone())
        return original(self, data, *args, **kwargs)

    monkeypatch.setattr(owner, method, recording)


@pytest.mark.parametrize(("algorithm", "loss_class"), [("ppo", ClipPPOLoss), ("sac", SACLoss)])
def test_the_losses_get_what_the_current_statistics_give(
    algorithm, loss_class, monkeypatch, run_example
):
    seen, batches = [], []
    record_calls(monkeypatch, ObsNorm, "update", seen.append)
    record_calls(monkeypatch, loss_class, "forward", lambda data: batches.append((data, seen[:])))
    recipe = run_example(algorithm)
    assert_statistics(recipe["obs_norm"], torch.cat(seen))
    assert len(torch.cat(seen)) == 192 and len(batches) == 12
    assert "observation" not in recipe["loss_module"].in_keys
    for batch, rows in batches[4:]:
        for part in (batch, batch["next"]):
            assert_close(part["normalized"], normalized(part["observation"], torch.cat(rows)))
    acted_on = recipe["rollout"]["observation"], torch.cat(seen[:-1])
    if algorithm == "sac":  # PPO's recipe overwrites this entry
        assert_close(recipe["rollout"]["normalized"], normalized(*acted_on))
    else:
        assert recipe["reward_norm"].running_count == 192
        assert recipe["rollout"]["next", "reward"].abs().max() < 1
    assert any(name.endswith("running_mean") for name in recipe["policy"].state_dict())


def test_a_normalizer_inside_a_sac_critic_misses_its_updates_until_it_is_tied(run_example):
    recipe, norm = run_example("sac"), ObsNorm(3)
    critic = TensorDictSequential(
        TensorDictModule(norm, ["observation"], ["inside"]),
        ValueOperator(MLP(4, 1, num_cells=[4]), in_keys=["inside", "action"]),
    )
    loss_module = SACLoss(recipe["actor"], critic)
    targets = SoftUpdate(loss_module, tau=0.5)

    def critics_loss():
        torch.manual_seed(0)
        return loss_module(recipe["batch"].clone())["loss_qvalue"]

    blank = critics_loss()
    norm.update(torch.randn(10, 3) + 5)
    targets.step()
    torch.testing.assert_close(critics_loss(), blank)
    tie(critic, loss_module)
    assert not torch.isclose(critics_loss(), blank)
