"""Target networks that use the online network's statistics."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm, PopArt, tie


def actor(features=3):
    return nn.Sequential(ObsNorm(features), nn.Linear(features, 1), nn.Dropout(0.0))


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, pickle.dumps])
def test_a_td3_target_normalizes_as_its_actor_does_and_keeps_its_own_weights(clone):
    online, data = actor(), torch.randn(600, 3) * 4 + 9
    target = copy.deepcopy(online)
    tie(online, target)
    pair = clone((online, target))
    online, target = pickle.loads(pair) if isinstance(pair, bytes) else pair
    target.load_state_dict(online.state_dict())
    assert target.eval() is target and not target[2].training
    nn.init.ones_(online[1].weight)
    for batch in data.split(100):
        online[0].observe(batch)
        for mine, theirs in zip(online.parameters(), target.parameters(), strict=True):
            theirs.detach().lerp_(mine.detach(), 0.005)
    assert_statistics(target[0], data)
    assert_close(target(data), target[1](torch.tensor(normalized(data, data)).float()))
    assert target[1].weight.max() < 0.7
    assert not online.eval()[0].training


def test_a_normalizer_for_a_dict_is_tied_wherever_it_is_used():
    norm = ObsNorm({"a": 2, "b": {"c": 1}})
    online = nn.ModuleDict({"first": nn.Sequential(norm), "second": nn.Sequential(norm)})
    target = copy.deepcopy(online)
    tie(online, target)
    assert target["first"][0] is target["second"][0] is norm


@pytest.mark.parametrize(
    "online,target,complaint",
    [
        (actor(), actor(4), r"At '0' the online network has ObsNorm.*\(3,\).*\(4,\)"),
        (actor(), nn.Sequential(actor()), r"at \['0'\], and the target at \['0.0'\]"),
        (nn.Linear(1, 1), actor(), "holds no normalizer"),
        (ObsNorm(3), ObsNorm(3), "two networks"),
        (*(actor().append(PopArt(nn.Linear(1, 1))) for _ in range(2)), "PopArt at '3'"),
    ],
)
def test_networks_that_do_not_correspond_are_refused_unchanged(online, target, complaint):
    before = list(target.modules())
    with pytest.raises((TypeError, ValueError), match=complaint):
        tie(online, target)
    assert list(target.modules()) == before


class Critic(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.layer = norm, nn.Linear(4, 1)

    def forward(self, obs, action):
        return self.layer(torch.cat([self.norm(obs), action], -1))


def td3_loss(make_norm):
    from tensordict.nn import TensorDictModule
    from torchrl.objectives import SoftUpdate, TD3Loss

    torch.manual_seed(0)
    policy = TensorDictModule(nn.Sequential(make_norm(), nn.Linear(3, 1)), ["obs"], ["action"])
    critic = TensorDictModule(Critic(make_norm()), ["obs", "action"], ["state_action_value"])
    loss = TD3Loss(policy, critic, bounds=(-9, 9), policy_noise=0.0)
    return policy, critic, loss, SoftUpdate(loss, tau=0.005)


def test_a_torchrl_loss_with_soft_updates_sees_the_live_statistics():
    pytest.importorskip("torchrl")
    from tensordict import TensorDict

    def losses(loss, updater, obs):
        done = torch.zeros(8, 1, dtype=torch.bool)
        following = {"obs": obs[8:16], "reward": torch.ones(8, 1), "done": done, "terminated": done}
        batch = TensorDict({"obs": obs[:8], "action": torch.ones(8, 1), "next": following}, [8])
        updater.step()
        result = loss(batch)
        return torch.stack([result["loss_actor"], result["loss_qvalue"]])

    data = torch.randn(600, 3) * 4 + 9
    policy, critic, loss, updater = td3_loss(lambda: ObsNorm(3))
    for network in (policy, critic, policy):
        tie(network, loss)
    policy.module[0].update(data)
    critic.module.norm.update(data)
    by_hand = torch.tensor(normalized(data, data)).float()
    assert_close(losses(loss, updater, data), losses(*td3_loss(nn.Identity)[2:], by_hand))

    *networks, loaded, _ = td3_loss(lambda: ObsNorm(3))
    for network in networks:
        tie(network, loaded)
    loaded.load_state_dict(loss.state_dict())
    assert_same(snapshot(networks[1].module.norm), snapshot(critic.module.norm))


def test_to_module_after_tie_is_refused_and_before_it_works():
    from tensordict import from_module

    def net():
        return nn.Sequential(ObsNorm(3), nn.Linear(3, 1))

    tie(online := net(), target := net())
    online.double().float().load_state_dict(net().state_dict(), assign=True)
    online[0].update(torch.randn(8, 3))
    from_module(online).data.clone().to_module(target)
    with pytest.raises(RuntimeError, match="tie after to_module"):
        online[0].update(torch.randn(8, 3))

    from_module(online := net()).data.to_module(acting := net())
    from_module(online).data.clone().to_module(target := net())
    tie(online, target)
    online[0].update(torch.randn(8, 3))
    assert [network[0].running_count[0] for network in (acting, target)] == [8, 8]
