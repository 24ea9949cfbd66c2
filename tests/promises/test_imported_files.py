"""A file that a release imported still imports. The expected numbers are its own library's."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.truth import assert_close
from torchnorm import importers

FOLDER = Path(__file__).parents[1] / "data" / "imported"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.filterwarnings("ignore:.*(gSDE|No statistics|side by side)")
@pytest.mark.parametrize("name", [name for name in EXPECTED if "actions" in EXPECTED[name]])
def test_an_sb3_model_acts_as_it_did_there(name):
    case, stats = EXPECTED[name], FOLDER / f"{name}.pkl"
    agent = importers.agent_from_sb3(FOLDER / f"{name}.zip", stats if stats.exists() else None)
    assert_close(agent.act(case["obs"]), np.array(case["actions"]))


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.pt"))])
def test_a_checkpoints_statistics_normalize_as_they_did_there(name):
    case = EXPECTED[name]
    norm = importers.from_state_dict(FOLDER / f"{name}.pt", **case["options"])
    assert_close(norm(np.float32(case["obs"])), case["normalized"])


def test_gymnasiums_statistics_normalize_as_they_did_there():
    case, norm = EXPECTED["gymnasium"], importers.from_gymnasium(FOLDER / "gymnasium.pkl").obs_norm
    assert_close(norm(case["obs"]), case["normalized"])
