"""Shows which kernels ran, and on whose memory."""

import torch

from torchnorm.kernels import custom_ops, dispatch


class Recorded:
    """A real back end that notes the address of the mean at each run of a kernel."""

    def __init__(self, backend):
        self.backend, self.means = backend, []
        self.TAKES_ARRAYS, self.adopt = backend.TAKES_ARRAYS, backend.adopt

    def plan_observe(self, state, *rest):
        return self._noting(state, self.backend.plan_observe(state, *rest))

    def plan_reward_step(self, state, *rest):
        return self._noting(state, self.backend.plan_reward_step(state, *rest))

    def _noting(self, state, plan):
        def run(*arguments):
            self.means.append(state.mean.data_ptr())
            return plan(*arguments)

        return run


def record_kernel_runs(monkeypatch, device):
    backend = dispatch.backend_for(torch.empty(0, device=device).device)
    assert backend is not dispatch.PLAIN_TORCH
    recorded = Recorded(backend)
    monkeypatch.setattr(dispatch, "backend_for", lambda device: recorded)
    monkeypatch.setattr(custom_ops, "_plans", {})  # an earlier test may have had these addresses
    return recorded.means
