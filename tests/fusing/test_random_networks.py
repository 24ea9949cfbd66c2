"""The kernel for acting on random networks, sizes and inputs, against float64."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from torchnorm import ObsNorm, fuse
from torchnorm.agents import RecurrentAgent

SIZES = 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130
LAYERS = [nn.Tanh, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU]
LAYERS += [nn.Mish, nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Identity, nn.Dropout]
COUNTS = [30, pytest.param(1500, marks=pytest.mark.slow)]


def observations(rng, features):
    """Gives any batch shape, dtype and layout, with a few values that are clipped."""
    batch = rng.choice([(), (rng.choice(SIZES),), (rng.choice(SIZES), 3), (rng.randrange(300),)])
    x = torch.randn(*batch, 2 * features, dtype=rng.choice([torch.float32, torch.float64])) + 20
    x[torch.rand(x.shape) < 0.01] = rng.choice([1e30, -torch.inf, 0])
    return x[..., ::2] if rng.random() < 0.3 else x[..., :features].clone()


@pytest.mark.parametrize("networks", COUNTS)
def test_feed_forward_networks(networks):
    for seed in range(networks):
        rng = random.Random(seed)
        layers, size = [ObsNorm(features := rng.choice(SIZES))], features
        layers[0].update(torch.randn(50, features) + 20)
        for _ in range(rng.randrange(4)):
            layers.append(nn.Linear(size, size := rng.choice(SIZES), bias=rng.random() < 0.8))
            if size > 3 and rng.random() < 0.3:
                layers.append(nn.LayerNorm(size, eps=1e-2, elementwise_affine=rng.random() < 0.5))
            layers += [rng.choice(LAYERS)() for _ in range(rng.randrange(3))]
        act = fuse(policy := nn.Sequential(*layers).eval())
        for x in (observations(rng, features) for _ in range(3)):
            expected = copy.deepcopy(policy).double()(x.double()).detach()
            found = act(x.numpy() if rng.random() < 0.5 else x)
            np.testing.assert_allclose(found, expected, 1e-4, 2e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("networks", COUNTS)
def test_recurrent_networks(networks):
    for seed in range(networks):
        rng = random.Random(seed)
        features, actions, size, hidden = rng.choices(SIZES, k=4)
        options = {"rnn_type": rng.choice(["lstm", "gru"]), "rnn_layers": rng.choice([1, 2, 3])}
        agent = RecurrentAgent(features, actions, rnn_size=size, hidden_sizes=(hidden,), **options)
        agent.obs_norm.update(torch.randn(50, features) + 20)
        for weight in agent.parameters():
            nn.init.normal_(weight, 0, weight.shape[-1] ** -0.5)
        exact, x = copy.deepcopy(agent).double(), observations(rng, features)
        state = exact_state = None
        for _ in range(3 if x.numel() else 0):
            found, state = agent.step(x.numpy(), state)
            expected, exact_state = exact(x.double(), exact_state)
            np.testing.assert_allclose(found, expected.detach(), 1e-4, 2e-5, err_msg=f"seed {seed}")
