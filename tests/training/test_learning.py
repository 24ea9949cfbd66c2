import json

import pytest

import torchnorm
from tests.support.processes import python, torchrun
from torchnorm.training import PPO, SAC, TD3, TQC, resume

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("env_id,target", [("CartPole-v1", 475), ("InvertedPendulum-v5", 900)])
def test_ppo_solves(env_id, target):
    trainer = PPO(
        env_id, total_timesteps=100_000, num_envs=8, num_steps=256, progress=False
    ).learn()
    print(result := torchnorm.evaluate(trainer.agent, env_id).mean_return)
    assert result >= target


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("kind", [TD3, TQC, SAC])
def test_off_policy_algorithms_solve_pendulum(kind, seed):
    options = {"learning_rate": 1e-3, "hidden_sizes": (64, 64), "batch_size": 64, "seed": seed}
    trainer = kind("Pendulum-v1", total_timesteps=20_000, progress=False, **options).learn()
    print(
        kind.__name__,
        seed,
        result := torchnorm.evaluate(trainer.agent, "Pendulum-v1", 50).mean_return,
    )
    assert result >= -200


def test_sac_learns_pendulum_and_does_not_drop_after_a_resume(tmp_path):
    options = {
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "train_every": "episode",
        "hidden_sizes": (64, 64),
    }
    trainer = SAC(
        "Pendulum-v1", total_timesteps=15_000, out=tmp_path / "run", progress=False, **options
    )
    returns = [torchnorm.evaluate(trainer.learn(12_100).agent, "Pendulum-v1", 20).mean_return]
    trainer = resume(tmp_path / "run", progress=False)
    for steps in (300, None):
        returns.append(
            torchnorm.evaluate(trainer.learn(steps).agent, "Pendulum-v1", 20).mean_return
        )
    print(returns)
    assert returns[0] > -250
    assert min(returns[1:]) > returns[0] - 25


def test_ppo_on_two_ranks_solves_cartpole_and_evaluates_in_one_process(tmp_path):
    run = "--env-id CartPole-v1 --total-timesteps 100000 --num-envs 4 --num-steps 256"
    run += " --num-minibatches 16 --device cpu"
    torchrun("train", "ppo", *run.split(), "--out", tmp_path / "run")
    result = json.loads(python("-m", "torchnorm", "eval", tmp_path / "run", "--json").stdout)
    print(result)
    assert result["mean_return"] >= 475
