import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.support.fake_cuda import OneDeviceOnly, fake_device
from tests.support.truth import as_numpy, assert_close, assert_same, snapshot
from torchnorm import PercentileScale, PopArt, ValueNorm, frozen

BUILDERS = [ValueNorm, lambda: PopArt(nn.Linear(3, 1)), PercentileScale]


def batches(count, *shape):
    return [
        torch.randn(5 + i % 7, *shape, dtype=torch.float64) * (0.01 + i) + i for i in range(count)
    ]


def debiased_moments(stream, beta):
    mean = squares = weight = 0.0
    for x in map(as_numpy, stream):
        mean = beta * mean + (1 - beta) * x.mean(0)
        squares = beta * squares + (1 - beta) * np.square(x).mean(0)
        weight = beta * weight + (1 - beta)
        yield mean / weight, squares / weight - (mean / weight) ** 2


def test_value_norm_is_mappos_rule(device):
    norm, stream = ValueNorm().to(device), batches(40)
    for x, (mean, var) in zip(stream, debiased_moments(stream, 0.99999), strict=True):
        y = norm.observe(x)
        assert_close(y, (as_numpy(x) - mean) / np.sqrt(max(var, 1e-2)), 1e-9)
        assert_close(norm.inverse(y), x, 1e-9)


@pytest.mark.parametrize("verb", ["update", "observe"])
def test_popart_follows_its_published_rule(verb):
    layer, stream = nn.Linear(4, 2).double(), batches(30, 2)
    norm = PopArt(layer, momentum=0.1)
    weight, bias = as_numpy(layer.weight).copy(), as_numpy(layer.bias).copy()
    old_mean, old_std = np.zeros(2), np.ones(2)
    for x, (mean, var) in zip(stream, debiased_moments(stream, 0.9), strict=True):
        getattr(norm, verb)(x)
        weight = weight * (old_std / np.sqrt(var))[:, None]
        bias = (old_std * bias + old_mean - mean) / np.sqrt(var)
        old_mean, old_std = mean, np.sqrt(var)
        assert_close(layer.weight, weight, 1e-9)
        assert_close(layer.bias, bias, 1e-9)


def test_popart_keeps_its_raw_outputs_through_every_change():
    norm, other, features = PopArt(nn.Linear(8, 1), momentum=0.1), ValueNorm(), torch.randn(16, 8)
    before = norm.inverse(norm.layer(features))
    for i in range(100):
        norm.update(torch.randn(32, 1) * 3 + i / 20)
        assert_close(norm.inverse(norm.layer(features)), before)
    other.update(torch.randn(9) - 4)
    for change in (lambda: norm.merge(other), norm.reset):
        change()
        assert_close(norm.inverse(norm.layer(features)), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("verb", ["update", "observe"])
def test_popart_says_once_that_it_cannot_keep_a_half_precision_layers_outputs(dtype, verb):
    norm = PopArt(nn.Linear(8, 1)).to(dtype)
    with pytest.warns(RuntimeWarning, match=f"cannot keep the outputs of a {dtype}") as caught:
        for _ in range(3):
            getattr(norm, verb)(torch.randn(32))
        norm.state_dict()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_popart_keeps_its_outputs_for_2000_updates_with_the_layer_in_float32():
    norm, features = PopArt(nn.Linear(8, 1)).bfloat16(), torch.randn(16, 8)
    before = norm.inverse(norm.layer.float()(features))
    with torch.autocast("cpu", torch.bfloat16):
        for i in range(2000):
            norm.update(torch.randn(32) * 3 + i / 20)
    assert_close(norm.inverse(norm.layer(features)), before, 1e-3)


@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_popart_refuses_a_layer_whose_weights_are_derived(derive):
    with pytest.raises(TypeError, match="computed anew"):
        PopArt(derive(nn.Linear(3, 1)))
    norm = PopArt(nn.Linear(3, 1))
    derive(norm.layer)
    with pytest.raises(TypeError, match="computed anew"):
        norm.update(torch.randn(9))
    assert norm.running_count == 0


def test_percentile_scale_is_dreamers_rule():
    norm, bounds = PercentileScale(), np.zeros(2)
    for x in batches(60):
        mask = torch.arange(len(x)) != 2
        bounds = 0.99 * bounds + 0.01 * np.percentile(as_numpy(x[mask]), [5, 95])
        y = norm.observe(x, mask)
        assert_close(y, as_numpy(x) / max(1, bounds[1] - bounds[0]), 1e-9)
        assert_close(norm.inverse(y), x, 1e-9)
    assert bounds[1] - bounds[0] > 5


@pytest.mark.filterwarnings("ignore:PopArt cannot keep")
@pytest.mark.parametrize("build", BUILDERS)
def test_same_guarantees_as_the_other_normalizers(build):
    norm, clean, x = build().half(), build(), torch.randn(50) * 900
    with pytest.warns(RuntimeWarning, match="kept 2 NaN"):
        norm.update(torch.cat([x, torch.tensor([torch.nan, torch.inf])]))
    clean.update(x)
    assert_close(norm(x), clean(x))
    before = snapshot(norm)
    norm.update(torch.empty(0))
    with frozen(norm):
        norm.observe(x + 7)
    norm.eval().observe(x + 7)
    with pytest.raises(RuntimeError, match="negative"):
        norm.load_state_dict({**before, "running_count": -before["running_count"]})
    assert_same(snapshot(norm), before)
    loaded = build()
    loaded.load_state_dict(before)
    assert_same(loaded(x), norm(x))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its fake CUDA tensors need a driver")
@pytest.mark.parametrize("build", BUILDERS)
def test_nothing_leaves_the_device(build):
    with fake_device():
        norm, x = build(), torch.randn(9)
        with OneDeviceOnly():
            assert norm.inverse(norm.observe(x, x > 0)).is_cuda
