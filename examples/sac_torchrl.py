"""A few steps of TorchRL's SAC, with a policy that takes raw observations and holds its statistics.

The replay buffer holds raw observations. Each sampled batch is normalized once, for all networks.
"""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchnorm import ObsNorm

env = GymEnv("Pendulum-v1")
obs_norm = ObsNorm(env.observation_spec_unbatched["observation"])
normalize = TensorDictModule(obs_norm, ["observation"], ["normalized"])

network = torch.nn.Sequential(MLP(3, 2, num_cells=[64]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["normalized"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2, "high": 2},
)
critic = ValueOperator(MLP(4, 1, num_cells=[64]), in_keys=["normalized", "action"])
policy = TensorDictSequential(normalize, actor)
loss_module = SACLoss(actor, critic)
targets = SoftUpdate(loss_module, tau=0.005)
optimizer = torch.optim.Adam(loss_module.parameters(), 3e-4)
buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=32)

collector = Collector(env, policy, frames_per_batch=64, total_frames=192)
for rollout in collector:
    obs_norm.update(rollout["observation"])
    buffer.extend(rollout.exclude("normalized").reshape(-1))
    for _ in range(4):
        batch = buffer.sample()
        normalize(batch), normalize(batch["next"])
        losses = loss_module(batch)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        targets.step()
    collector.update_policy_weights_()

torch.save(policy.state_dict(), "sac.pt")
