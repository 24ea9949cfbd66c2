"""The drop-ins on the path that CUDA tensors take, beside the classes that they replace."""

import torch

from tests.support.truth import assert_close
from torchnorm.adapters import _fused


def treat_the_cpu_as_a_gpu(monkeypatch):
    monkeypatch.setattr(_fused, "_is_on_a_gpu", lambda x: True)


def check_rsl_rl(rows, shape, until=None, device="cpu"):
    from rsl_rl import modules

    from torchnorm.adapters.rsl_rl import EmpiricalNormalization

    ours, stock = (
        kind(shape, 0.1, until).to(device)
        for kind in (EmpiricalNormalization, modules.EmpiricalNormalization)
    )
    for step in range(3):
        x = torch.randn(rows, *shape, device=device) * 3 + step
        ours.update(x), stock.update(x)
        assert_close(ours(x * 5), stock(x * 5), 1e-4)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-5, atol=1e-5)


def check_skrl(*shape, device="cpu"):
    from skrl.resources.preprocessors import torch as preprocessors

    from torchnorm.adapters.skrl import RunningStandardScaler

    ours, stock = (
        kind(shape[-1], epsilon=0.1, clip_threshold=1, device=device)
        for kind in (RunningStandardScaler, preprocessors.RunningStandardScaler)
    )
    for step in range(3):
        x = torch.randn(shape, device=device) * 3 + step
        assert_close(ours(x, train=True), stock(x, train=True))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-5, atol=1e-6)
