"""Gradients, against the formula written in float64 torch ops."""

import pytest
import torch

from tests.support.truth import assert_close, assert_same, assert_statistics
from torchnorm import ObsNorm, RewardNorm


def trained(device, shape=(4,), **settings):
    norm = ObsNorm(shape, clip=1.5, **settings).to(device)
    norm.update(torch.randn(30, *shape) * 3 + 1)
    return norm


def formula(norm, x, view=(-1,)):
    mean, var = norm.running_mean.view(view), norm.running_var.view(view)
    return ((x.double() - mean) / (var + 1e-8).sqrt()).clamp(-1.5, 1.5)


def gradient(y, x, weights):
    return torch.autograd.grad((y * weights).sum(), x)[0]


@pytest.mark.parametrize("dtype,atol", [(torch.float32, 1e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("rows", [7, 3000])
def test_gradient_is_the_scale_where_nothing_clips(device, dtype, atol, rows):
    norm, source = trained(device), torch.randn(rows, 6, dtype=dtype, device=device) * 4
    weights, x = torch.randn(rows, 4, device=device), source.requires_grad_()[:, 1:5]
    expected = gradient(formula(norm, x), source, weights)
    assert_close(gradient(norm(x), source, weights), expected, atol)


def test_gradient_of_half_precision_images(device):
    norm, x = trained(device, (3, 4, 5), channel_dim=0), torch.randn(2, 3, 4, 5, device=device)
    x = x.half().requires_grad_()
    assert norm(x).dtype == torch.float16
    assert_close(gradient(norm(x), x, 1), gradient(formula(norm, x, (3, 1, 1)), x, 1), 1e-3)


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("kind", [lambda **k: ObsNorm((), **k), RewardNorm])
def test_gradient_at_the_clip_past_it_and_of_nan(device, zero_nan, kind):
    norm = kind(eps=3, clip=1, zero_nan=zero_nan).to(device)
    x = torch.tensor([2, -2, 2.1, torch.inf, torch.nan], device=device, requires_grad=True)
    norm(x).backward(torch.tensor([1, 1, torch.inf, 1, 1], device=device))
    assert x.grad.tolist() == [0.5, 0.5, 0, 0, 0 if zero_nan else 0.5]


def test_input_output_and_statistics_may_change_before_the_backward_pass(device):
    norm, leaf = trained(device), torch.randn(9, 4, device=device, requires_grad=True)
    y = norm.observe(x := leaf * 4)
    expected = gradient(formula(norm, leaf * 4), leaf, 2)
    norm.update(x.add_(50))
    assert_close(gradient(y.mul_(2), leaf, 1), expected)


def test_observe_with_a_gradient_obeys_the_mask(device):
    norm, x = ObsNorm(2).to(device), torch.randn(6, 2, device=device, requires_grad=True)
    assert norm.observe(x, torch.arange(6) < 4).requires_grad
    assert_statistics(norm, x[:4])
    with torch.no_grad():
        assert not norm(x).requires_grad


def test_second_derivatives(device):
    norm, x = trained(device), torch.randn(3, 4, dtype=torch.float64, device=device) * 4
    assert torch.autograd.gradgradcheck(lambda x: norm(x) ** 3, x.requires_grad_())


def test_torch_func_and_batched_gradients_agree_with_the_fused_path(device):
    norm, x = trained(device), torch.randn(3, 4, device=device) * 4
    expected = torch.autograd.functional.jacobian(norm, x)
    assert_same(torch.autograd.functional.jacobian(norm, x, vectorize=True), expected)
    assert_close(torch.func.jacrev(norm)(x), expected)
    assert_close(torch.func.jacfwd(norm)(x), expected)


def test_a_reward_step_passes_gradients_on(device):
    norm, reward = RewardNorm().to(device), torch.tensor([1.0, 5.0], requires_grad=True)
    norm.observe(reward, False).sum().backward()
    assert_close(reward.grad, [0.5, 0.5])
    assert not norm.returns.requires_grad
