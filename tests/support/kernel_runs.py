"""Shows which kernels ran."""

import torch

from torchnorm.kernels import custom_ops, dispatch


class Recorded:
    """A real back end that notes what kind of step each run of a kernel takes."""

    def __init__(self, backend):
        self.backend, self.runs = backend, []
        self.TAKES_ARRAYS, self.adopt = backend.TAKES_ARRAYS, backend.adopt

    def plan_observe(self, state, *rest):
        return self._noting("observe", self.backend.plan_observe(state, *rest))

    def plan_reward_step(self, state, *rest):
        return self._noting("reward", self.backend.plan_reward_step(state, *rest))

    def _noting(self, kind, plan):
        def run(*arguments):
            self.runs.append(kind)
            return plan(*arguments)

        return run


def record_kernel_runs(monkeypatch, device):
    backend = dispatch.backend_for(torch.empty(0, device=device).device)
    assert backend is not dispatch.PLAIN_TORCH
    recorded = Recorded(backend)
    monkeypatch.setattr(dispatch, "backend_for", lambda device: recorded)
    monkeypatch.setattr(custom_ops, "_plans", {})  # an earlier test may have had these addresses
    return recorded.runs
