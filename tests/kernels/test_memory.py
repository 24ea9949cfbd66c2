"""No input and no state crashes the interpreter. Each case would, so each runs in a fork."""

import multiprocessing

import pytest
import torch
from torch import nn

from torchnorm import ObsNorm, PercentileScale, PopArt, RewardNorm
from torchnorm.adapters.rsl_rl import EmpiricalNormalization
from torchnorm.adapters.skrl import RunningStandardScaler

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 1 << 14  # enough for the drop-ins' kernels


def assert_refused(call, match):
    def attempt():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=match):
            call()

    child = multiprocessing.get_context("fork").Process(target=attempt)
    child.start()
    child.join()
    assert child.exitcode == 0


def emptied(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def arguments():
    """All are views that do not start where their storage does."""
    x, out = (torch.randn(ROWS + 1, 2)[1:] for _ in "ab")
    mask, done = (torch.ones(ROWS + 1, dtype=torch.bool)[1:] for _ in "ab")
    reward, ids = torch.randn(ROWS + 1)[1:], torch.arange(-1, ROWS)[1:]
    return {"x": x, "out": out, "mask": mask, "done": done, "reward": reward, "ids": ids}


CALLS = {
    "norm(x)": (lambda: ObsNorm(2), lambda n, x: n(x)),
    "inverse": (lambda: ObsNorm(2), lambda n, x: n.inverse(x)),
    "observe": (lambda: ObsNorm(2), lambda n, x, mask, out: n.observe(x, mask, out=out)),
    "in eval mode": (lambda: ObsNorm(2).eval(), lambda n, x: n.observe(x)),
    "reward": (RewardNorm, lambda n, reward, done, mask: n.observe(reward, done, done, mask)),
    "env_ids": (
        lambda: RewardNorm(num_envs=ROWS),
        lambda n, reward, ids: n.update(reward, False, env_ids=ids),
    ),
    "popart": (lambda: PopArt(nn.Linear(1, 2)), lambda n, x: n.update(x)),
    "percentiles": (PercentileScale, lambda n, reward: n.observe(reward)),
    "merge": (lambda: ObsNorm(2), lambda n: n.merge(n)),
    "state_dict": (RewardNorm, lambda n: n.state_dict()),
    "rsl_rl": (lambda: EmpiricalNormalization(2), lambda n, x: (n.update(x), n(x))),
    "skrl": (lambda: RunningStandardScaler(2, device="cpu"), lambda n, x: n(x, train=True)),
}


def warmed_up(case):
    build, function = CALLS[case]
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    norm, given = build(), {name: arguments()[name] for name in names}
    function(norm, **given)
    return norm, given, lambda **changes: function(norm, **{**given, **changes})


@pytest.mark.parametrize("case", CALLS)
def test_freed_or_shrunk_arguments_and_freed_buffers_are_refused(case):
    norm, given, call = warmed_up(case)
    for tensor in given.values():
        for keep in (0, 64):
            assert_refused(lambda t=tensor, keep=keep: (emptied(t, keep), call()), "no memory")
    # NumPy's views, which the drop-ins take, pin a storage so that it cannot be freed.
    for buffer in norm.buffers():
        if buffer.numel() and buffer.untyped_storage().resizable():
            assert_refused(lambda buffer=buffer: (emptied(buffer), call()), "no memory")


@pytest.mark.parametrize("case", ["norm(x)", "observe", "reward"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda t: torch.nested.nested_tensor([t, t[:2]]),
        lambda t: torch.nested.nested_tensor([t, t[:2]], layout=torch.jagged),
        torch.Tensor.to_sparse,
        lambda t: t.reshape(-1, 2).to_sparse_csr(),
        lambda t: t.float().to_mkldnn(),
    ],
    ids=["nested", "jagged", "coo", "csr", "mkldnn"],
)
def test_tensors_that_are_not_dense_are_refused(case, convert):
    _, given, call = warmed_up(case)
    for name, tensor in given.items():
        assert_refused(lambda name=name, t=tensor: call(**{name: convert(t)}), "only dense")


@pytest.mark.parametrize("case", ["observe", "reward"])
def test_compiled_learning_refuses_freed_memory(case):
    """Compiled `norm(x)` is Inductor's own code, which checks no module's memory."""
    norm, x, mask = CALLS[case][0](), torch.randn(9, 2), torch.ones(9, dtype=torch.bool)
    given = x if case == "observe" else x[:, 0].clone(), mask
    norm.observe(*given)
    compiled = torch.compile(norm.observe, fullgraph=True)
    compiled(*given)
    for tensor in (*given, *norm.buffers()):
        assert_refused(lambda t=tensor: (emptied(t), compiled(*given)), "no memory|not allocated")
