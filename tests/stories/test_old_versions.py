"""What must also work on CleanRL's own pins. `scripts/version_sets.sh` runs this file there."""

import os
import re
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.processes import ROOT
from tests.support.truth import assert_close, assert_same, normalized
from torchnorm import ObsNorm, RewardNorm, wrappers

CLEANRL = Path(os.environ.get("CLEANRL_PPO", ROOT.parent / "shared" / "ppo_continuous_action.py"))
on_old_gymnasium = pytest.mark.skipif(gym.__version__ >= "1", reason="needs gymnasium 0.29")


def test_single_wrappers_normalize_and_save():
    raw, norm = gym.make("Pendulum-v1"), ObsNorm(3)
    env = wrappers.NormalizeReward(
        wrappers.NormalizeObservation(gym.make("Pendulum-v1"), norm=norm)
    )
    seen, action = [raw.reset(seed=0)[0]], np.ones(1, np.float32)
    env.reset(seed=0)
    for _ in range(20):
        seen.append(raw.step(action)[0])
        assert_close(env.step(action)[0], normalized(seen[-1], seen))
    loaded = torch.nn.ModuleDict({"obs_norm": ObsNorm(3), "reward_norm": RewardNorm()})
    loaded.load_state_dict(wrappers.find_normalizers(env).state_dict())
    assert loaded["reward_norm"].running_var.item() == env.return_rms.var > 1
    assert gym.make(env.spec).get_wrapper_attr("obs_norm") is norm


@on_old_gymnasium
def test_what_needs_more_says_so():
    with pytest.raises(ImportError, match=r"need gymnasium 1\.1"):
        wrappers.vector.NormalizeObservation(gym.make("Pendulum-v1"))


def with_the_readmes_change(source):
    added = re.findall(r"^\+(.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    imports, obs_norm, reward_norm, layer, _, reward, update = added
    for pattern, replacement, times in [
        (r".*wrappers\.(Normalize|Transform).*\n", "", 4),
        (r"super\(\).__init__\(\)", rf"\g<0>\n{obs_norm}\n{reward_norm}", 1),
        (r"nn\.Sequential\(", rf"\g<0>\n{layer}", 2),
        (r".*rewards\[step\] =.*", reward, 1),
        (r".*y_pred, y_true =", rf"{update}\n\g<0>", 1),
    ]:
        source, made = re.subn(pattern, replacement, source)
        assert made == times
    return f"{imports}\n{source}"


@on_old_gymnasium
@pytest.mark.skipif(not CLEANRL.exists(), reason="CleanRL's script is not at hand")
def test_cleanrls_own_script_trains_saves_and_reloads(tmp_path, monkeypatch):
    (tmp_path / "ppo.py").write_text(with_the_readmes_change(CLEANRL.read_text()))
    monkeypatch.chdir(tmp_path)
    arguments = (
        "ppo.py --env-id InvertedPendulum-v4 --total-timesteps 12288 --num-envs 4 --num-steps 512"
    )
    monkeypatch.setattr(sys, "argv", arguments.split())
    script = runpy.run_path("ppo.py", run_name="__main__")
    torch.save(script["agent"].state_dict(), "agent.pt")
    loaded, obs = script["Agent"](script["envs"]), script["b_obs"].cpu()
    loaded.load_state_dict(torch.load("agent.pt", map_location="cpu", weights_only=True))
    assert_same(loaded.actor_mean(obs), script["agent"].cpu().actor_mean(obs))
    assert loaded.obs_norm.running_count[0] == 12288
    assert script["dones"].mean() < 1 / 20  # a random policy falls within about 8 steps
