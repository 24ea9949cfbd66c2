"""The numbers of the kernel for acting, and of its twin in plain torch, against float64."""

import concurrent.futures
import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.processes import python
from tests.support.truth import assert_close, assert_same
from torchnorm import ObsNorm, fuse
from torchnorm.agents.networks import ACTIVATIONS

LAYERS = [kind() for kind in ACTIVATIONS.values()]
LAYERS += [nn.ELU(0.3), nn.CELU(2.5), nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Softplus(3, 2)]
LAYERS += [nn.Hardtanh(-0.5, 2), nn.ReLU6(), nn.ReLU(inplace=True), nn.Softplus(-2)]


def policy(*sizes, activation=nn.Tanh, **settings):
    norm, layers = ObsNorm(sizes[0], **settings), []
    norm.update(torch.randn(99, sizes[0]) * 3 + 2)
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(norm, *layers[:-1])


def in_float64(module, x):
    with torch.no_grad():
        return copy.deepcopy(module).cpu().double()(torch.as_tensor(x).double())


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_an_activation_is_right_for_inputs_of_every_size(layer, device):
    sizes = torch.cat([torch.logspace(-30, 37, 2000), torch.linspace(0, 25, 4001)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])[:, None]
    found = fuse(nn.Sequential(layer), 1)(x).double()
    torch.testing.assert_close(found, in_float64(layer, x), rtol=5e-7, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_an_activation_of_infinity_is_its_limit_or_nan_as_in_torch(layer):
    x = torch.tensor([[torch.inf], [-torch.inf]])
    torch.testing.assert_close(fuse(layer, 1)(x), in_float64(layer, x).float(), equal_nan=True)


def check_every_batch_size():
    for sizes in (1, 1), (17, 64, 64, 6), (5, 7, 3), (33, 300, 129, 13):
        module = policy(*sizes)
        module.insert(2, nn.LayerNorm(sizes[1]))
        module[1].bias = None
        act = fuse(module)
        for rows in [*range(84), 127, 300]:
            x = np.random.default_rng(rows).normal(2, 9, (rows, sizes[0])).astype(np.float32)
            assert_close(act(x), in_float64(module, x))


def test_every_batch_size_is_right(device):
    check_every_batch_size()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs AVX2")
@pytest.mark.parametrize("features", ["+sse2,+avx,+avx2,+fma", "+sse2"])
def test_processors_with_narrower_vectors_are_right_too(features):
    code = "from tests.fusing.test_kernel import *; check_every_batch_size()"
    code += "; from torchnorm.kernels.numba_linear import LANES; print(LANES)"
    env = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "TORCHNORM_BACKEND": "numba"}
    assert python("-c", code, env=env).stdout.split() == ["8" if "avx" in features else "4"]


@pytest.mark.parametrize("rows", [1, 3, 9, 16, 70])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_a_bad_value_stays_in_its_row(rows, bad, device):
    module = policy(17, 200, 200, 5, activation=nn.ReLU, clip=None).append(nn.Hardtanh())
    act, x = fuse(module), torch.randn(rows, 17)
    clean, x[rows // 2, 16] = act(x), bad
    found, others = act(x), torch.arange(rows) != rows // 2
    assert_same(found[others], clean[others])
    assert_same(found.isnan().all(1), module(x).isnan().all(1))


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.5},
        {"clip": None},
        {"zero_nan": True},
        {"std_floor": 4},
        {"std_offset": 1, "eps": 2},
    ],
    ids=str,
)
def test_every_setting_of_the_normalizer_counts(settings, device):
    module, x = policy(3, 2, **settings), torch.randn(20, 3) * 40
    x[0, 0] = torch.nan
    assert_close(fuse(module)(x), in_float64(module, x))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_float64_observations_are_normalized_before_they_are_rounded(convert, device):
    module = nn.Sequential(ObsNorm(3), nn.Linear(3, 2))
    x = np.random.default_rng(0).normal(5_400_000, 0.1, (50, 3))
    module[0].update(x)
    assert_close(fuse(module)(convert(x)), in_float64(module, x))


def test_argmax_takes_the_first_largest_and_nan_as_torch_does(device):
    x = torch.tensor([[1, 3, 3], [torch.nan, 9, 0], [0, torch.nan, torch.nan], [-torch.inf] * 3])
    act = fuse(nn.Identity(), 3, policy=lambda x: x.argmax(-1))
    for batch in x, x[2], x.repeat(9, 1):
        assert_same(act(batch), batch.argmax(-1))


def test_any_number_of_threads_gives_the_same_bits():
    act, x = fuse(policy(48, 512, 256, 12)), torch.randn(777, 48)
    alone = act(x)
    for threads in 2, 3, 5:
        torch.set_num_threads(threads)
        assert_same(act(x), alone)


@pytest.mark.parametrize("rows,calls", [(1, 2000), (300, 40)])
def test_threads_may_share_a_policy_whose_weights_are_replaced_meanwhile(rows, calls):
    module = policy(48, 512, 256, 12)
    act, batches = fuse(module), [torch.randn(rows, 48).numpy() for _ in range(calls)]
    expected = [act(x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [pool.submit(act, x) for x in batches]
        while not results[-1].done():
            module[3].weight.data = module[3].weight.data.clone()
            concurrent.futures.wait(results[-1:], 0.002)
    assert_same([result.result() for result in results], expected)
