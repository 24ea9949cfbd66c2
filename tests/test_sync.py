import concurrent.futures

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.support.processes import LOOPBACK, python, torchrun
from tests.support.truth import assert_same, assert_statistics, snapshot
from torchnorm import ObsNorm, RewardNorm, sync
from torchnorm.training import resume


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("size", [2, 4])
def test_scenarios_on_real_ranks_and_their_checkpoint_in_one_process(size, tmp_path):
    def run(rank):
        return python("-m", "tests.support.ranks", rank, size, tmp_path, env=LOOPBACK, check=False)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    assert not any(r.returncode for r in results), "\n".join(r.stderr[-1500:] for r in results)
    module = nn.ModuleDict({"obs": ObsNorm({"x": 3}), "reward": RewardNorm(num_envs=2)})
    state = module.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    module.load_state_dict(state)
    assert_statistics(module["obs"]["x"], torch.load(tmp_path / "seen0.pt"), rtol=1e-10)


def test_without_a_process_group_nothing_happens():
    norm = ObsNorm(2)
    norm.update(torch.randn(3, 2))
    before = snapshot(norm)
    sync(norm)
    assert_same(snapshot(norm), before)


def test_two_ranks_resume_exactly_and_one_process_can_go_on(tmp_path):
    train = ["train", "ppo", "--env-id", "CartPole-v1", "--total-timesteps", 400, "--num-steps", 32]
    train += ["--num-minibatches", 2, "--normalize-value", "--device", "cpu", "--out"]
    torchrun(*train, tmp_path / "whole")
    torchrun(*train, tmp_path / "halved", "--stop-at", 170)
    with pytest.warns(UserWarning, match="had 2 process"):
        assert resume(tmp_path / "halved", progress=False).learn(40).steps == 210
    torchrun("resume", tmp_path / "halved", "--device", "cpu")
    whole, halved = torch.load(tmp_path / "whole"), torch.load(tmp_path / "halved")
    assert_same([halved["agent"], halved["trainer"]], [whole["agent"], whole["trainer"]])
    assert whole["agent"]["state"]["obs_norm.running_count"][0] == 384
