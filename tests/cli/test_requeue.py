"""`train --resume`, and the learning curve that a run's file keeps."""

import json

from tests.support.runs import state_in
from tests.support.truth import assert_same
from torchnorm.training import resume

TRAIN = "train ppo --env-id CartPole-v1 --num-steps 64 --total-timesteps 256 --resume --out"


def test_the_same_command_starts_a_run_or_goes_on_with_it_in_its_log_folder(cli, tmp_path):
    cli(f"{TRAIN} whole.pt --log-dir logs")
    cli(f"{TRAIN} run.pt --log-dir logs --stop-at 100")
    cli(f"{TRAIN} run.pt")
    assert_same(state_in("run.pt"), state_in("whole.pt"))
    assert len(list((tmp_path / "logs").iterdir())) == 3
    assert "num_steps=64, which cannot change" in cli(f"{TRAIN} run.pt --num-steps 96", 1).err
    assert "no run of SAC" in cli("train sac --out run.pt --resume", 1).err
    cli(f"{TRAIN} run.pt --total-timesteps 320")
    summary = json.loads(cli("inspect run.pt --json --plot run.png").out)
    assert [steps for steps, _ in summary["curve"]] == [64, 128, 192, 256, 320]


def test_a_flag_at_its_default_counts_and_one_that_is_left_out_does_not(cli):
    cli(f"{TRAIN} run.pt --gamma 0.9 --learning-rate 0.01 --stop-at 64")
    assert "gamma=0.9, which cannot change" in cli(f"{TRAIN} run.pt --gamma 0.99", 1).err
    cli(f"{TRAIN} run.pt --learning-rate=3e-4")
    config = resume("run.pt").config
    assert (config.gamma, config.learning_rate) == (0.9, 3e-4)
