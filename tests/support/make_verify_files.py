"""Writes tests/data/other_versions/ with the torch and gymnasium that run this module."""

import gymnasium as gym
import torch

import torchnorm
from tests.support.processes import ROOT
from tests.support.runs import short_run

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]

if __name__ == "__main__":
    (folder := ROOT / "tests/data/other_versions").mkdir(exist_ok=True)
    versions = f"torch{torch.__version__.split('+')[0]}-gymnasium{gym.__version__}"
    for seed, env_id in enumerate(CLASSIC):
        trainer = short_run("ppo", env_id, seed=seed, hidden_sizes=(8,), update_epochs=1).learn(96)
        torchnorm.save(trainer, folder / f"{env_id}-{versions}.pt")
