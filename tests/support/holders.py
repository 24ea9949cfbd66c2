"""Modules that hold one normalizer each, and what other processes do with them."""

import gymnasium as gym
import torch
from torch import nn

from torchnorm import ObsNorm, PercentileScale, PopArt, RewardNorm, ValueNorm
from torchnorm.agents import PPOAgent

X = torch.arange(12.0).view(4, 3).square() / 3


class Holder(nn.Module):
    """`forward` is pure, and `learn` changes what it gives."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x)

    def learn(self, x):
        self.norm.update(x)


class BatchNormHolder(Holder):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(3, momentum=None).eval())

    def learn(self, x):
        self.norm.train()(x)
        self.norm.eval()


class DictHolder(Holder):
    def forward(self, x):
        return self.norm({"speed": x})["speed"]

    def learn(self, x):
        self.norm.update({"speed": x})


class RewardHolder(Holder):
    def learn(self, x):
        self.norm.update(x[:, 0], False)


class AgentHolder(Holder):
    def learn(self, x):
        self.norm.obs_norm.update(x)


def agent():
    spaces = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Box(-1000, 1000, (3,))
    return PPOAgent(*spaces, hidden_sizes=(4,))


SUBJECTS = {
    "BatchNorm": BatchNormHolder,
    "ObsNorm": lambda: Holder(ObsNorm(3, clip=2)),
    "dict": lambda: DictHolder(ObsNorm({"speed": 3}, clip=2)),
    "RewardNorm": lambda: RewardHolder(RewardNorm(0.5, clip=2)),
    "ValueNorm": lambda: Holder(ValueNorm(momentum=0.5)),
    "PopArt": lambda: Holder(PopArt(nn.Linear(2, 3), momentum=0.5)),
    "PercentileScale": lambda: Holder(PercentileScale((10, 80), momentum=0.5)),
    "PPOAgent": lambda: AgentHolder(agent()),
}


def built(name):
    torch.manual_seed(0)
    return SUBJECTS[name]()


def trained(name):
    module = built(name)
    module.learn(X)
    module(X)  # so that whatever is cached is there to go stale
    return module


def behaviour(module):
    """Its outputs now, and after it has learned more."""
    with torch.no_grad():
        before = module(X)
        module.learn(X * 2 + 1)
        return torch.stack([before, module(X)]).numpy()


def behaviours(modules):
    return {name: behaviour(module) for name, module in modules.items()}


def serve(as_argument, inbox, outbox):
    outbox.put([behaviours(as_argument), behaviours(inbox.get())])


class Modules(torch.utils.data.Dataset):
    def __init__(self, modules):
        self.modules = modules

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return behaviours(self.modules)


class Carrying(gym.Wrapper):
    """An environment that holds modules, as one with an opponent or a reward model does."""

    def __init__(self, modules):
        super().__init__(gym.make("Pendulum-v1"))
        self.modules = modules

    def behaviours(self):
        return behaviours(self.modules)
