"""For whichever rsl_rl is installed. `scripts/version_sets.sh peers` runs it on the older ones."""

import pytest
import torch

import torchnorm
from tests.support import robot_runs as runs


@pytest.mark.parametrize("is_on", [True, False])
def test_a_run_imports(is_on, tmp_path):
    path, _ = runs.rsl_rl_run(tmp_path, runs.rsl_rl_config((is_on, is_on)))
    runs.assert_gives_the_librarys_results(torchnorm.load(path), tmp_path)


@pytest.mark.skipif(runs.MAJOR < 3, reason="its normalizers are in the runner")
def test_the_drop_in_trains_as_the_original_does(tmp_path):
    from torchnorm.adapters.rsl_rl import replace_normalizers

    states = []
    for change in (replace_normalizers, lambda model: model):
        torch.manual_seed(0)
        _, runner = runs.rsl_rl_run(tmp_path, runs.rsl_rl_config())
        model = change(runner.alg.actor if runs.MAJOR >= 4 else runner.alg.policy)
        runner.learn(2)
        states.append(model.state_dict())
        assert ("torchnorm" in str(model)) == (change is replace_normalizers)
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
