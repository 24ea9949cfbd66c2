"""A few steps of TorchRL's PPO, with a policy that takes raw observations and holds its statistics.

They are updated after the epochs, so that the loss sees what the policy saw when it acted.
"""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchnorm import ObsNorm, RewardNorm

env = GymEnv("Pendulum-v1")
obs_norm, reward_norm = ObsNorm(env.observation_spec_unbatched["observation"]), RewardNorm(0.99)
normalize = TensorDictModule(obs_norm, ["observation"], ["normalized"])

network = torch.nn.Sequential(MLP(3, 2, num_cells=[64]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["normalized"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2, "high": 2},
    return_log_prob=True,
)
critic = ValueOperator(MLP(3, 1, num_cells=[64]), in_keys=["normalized"])
policy = TensorDictSequential(normalize, actor)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
loss_module = ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(loss_module.parameters(), 3e-4)

collector = Collector(env, policy, frames_per_batch=64, total_frames=192)
for rollout in collector:
    for step in rollout["next"].unbind(-1):  # time is the last batch dimension
        step["reward"].copy_(reward_norm.observe(step["reward"], step["done"]))
    normalize(rollout), normalize(rollout["next"])
    with torch.no_grad():
        advantage(rollout)
    for _ in range(4):
        losses = loss_module(rollout)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        optimizer.step()
    obs_norm.update(rollout["observation"])
    collector.update_policy_weights_()

torch.save({"policy": policy.state_dict(), "reward": reward_norm.state_dict()}, "ppo.pt")
