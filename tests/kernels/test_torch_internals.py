"""A private name that torch drops costs speed, and nothing else."""

from tests.support.processes import python

WITHOUT_PRIVATE_NAMES = """
import warnings, torch
from torch.autograd import forward_ad

names = "_is_tracing _len_torch_dispatch_stack _are_functorch_transforms_active _increment_version"
gone = [(torch._C, name) for name in names.split()] + [(forward_ad, "_current_level")]
gone += [(torch.nn.modules.module, "_global_forward_hooks")]
kept = [getattr(*place) for place in gone]
for place in gone:
    delattr(*place)
import torchnorm.agents
for place, value in zip(gone, kept):  # torch itself would use their new names
    setattr(*place, value)

agent, x = torchnorm.agents.SACAgent(3, 1, action_bounds=(-1, 1)), torch.arange(12.0).view(4, 3)
with warnings.catch_warnings(record=True) as caught:
    agent.obs_norm.update(x)
print(agent.obs_norm.running_mean.tolist(), agent.act(x).shape, caught[0].message)
"""


def test_torchnorm_imports_and_takes_plain_torch():
    printed = python("-c", WITHOUT_PRIVATE_NAMES).stdout
    assert printed.startswith("[4.5, 5.5, 6.5] (4, 1)")
    assert "this torch has no torch._C._len_torch_dispatch_stack" in printed
