"""`import torchnorm` loads little, and yet all that the manual shows is there."""

import torch

import torchnorm
from tests.support.processes import ROOT, python

COUNT_MODULES = """
import sys
from torchnorm import ObsNorm, RewardNorm
print(sum(n.startswith("torchnorm") and "__file__" in vars(m) for n, m in sys.modules.items()))
"""
AFTER_A_BARE_IMPORT = """
import sys, torch, torchnorm
print(type(torch.load(sys.argv[1])).__name__, torchnorm.importers.from_sb3.__name__)
"""


def test_the_normalizers_load_no_more_than_they_need():
    assert int(python("-c", COUNT_MODULES).stdout) <= 45


def test_a_saved_agent_and_the_subpackages_need_no_further_import(tmp_path):
    agent = torchnorm.load(ROOT / "tests/data/format_1/sac_trainer.pt")
    torch.save(agent, path := tmp_path / "agent.pt")
    assert python("-c", AFTER_A_BARE_IMPORT, str(path)).stdout.split() == ["SACAgent", "from_sb3"]


def test_every_name_is_listed_and_found():
    assert set(torchnorm.__all__) <= set(dir(torchnorm))
    assert [getattr(torchnorm, name).__name__ for name in torchnorm.__all__] == torchnorm.__all__
    assert not hasattr(torchnorm, "anything_else")
