"""Real rollouts, and the faults that `diagnose` should find in them."""

import copy

import numpy as np
import torch

from torchnorm import ObsNorm, diagnose
from torchnorm.evaluate import play
from torchnorm.training import PPO


def rollouts(env_id, seed, stops):
    """(normalizer, observations of the deterministic policy) at each stop of one PPO run."""
    fast = {"num_envs": 8, "num_steps": 256, "num_minibatches": 8, "learning_rate": 1e-3}
    trainer = PPO(env_id, seed=seed, total_timesteps=stops[-1], progress=False, **fast)
    for stop in stops:
        agent, seen = trainer.learn(stop - trainer.steps).agent, []
        play(agent, env_id, 5, seed, lambda obs, seen=seen: seen.append(obs.copy()))
        yield copy.deepcopy(agent.obs_norm).cpu(), np.array(seen, np.float64)


def faults(norm, x, rng):
    """(cause, normalizer, observations), with the affected columns chosen blindly."""
    features = x.shape[1]
    column = rng.choice(np.flatnonzero(x.std(0) > 0))
    only = np.arange(features) == column
    yield "never_updated", ObsNorm(features), x
    yield "already_normalized", norm, norm(x).numpy()
    yield "permuted", norm, x[:, ::-1] if rng.random() < 0.5 else np.roll(x, 1, 1)
    yield "changed_units", norm, x * np.where(only, rng.choice([57.3, 100, 1000]), 1)
    stuck = copy.deepcopy(norm)
    stuck.running_var[column] = 0
    yield "constant_now_moves", stuck, x
    tight = copy.deepcopy(norm)
    tight.clip = 0.99 * float(norm(x).abs().quantile(0.4, 0).max())
    yield "heavy_clipping", tight, x
    yield "skipped_values", norm, np.where(only & (np.arange(len(x)) == 3)[:, None], np.nan, x)


def score(cases, seed=0):
    """(false alarms, missed causes, number of faults) over (name, normalizer, observations)."""
    rng, alarms, missed, planted = np.random.default_rng(seed), [], [], 0
    for name, healthy_norm, healthy in cases:
        if not (report := diagnose(healthy_norm, torch.from_numpy(healthy))).ok:
            alarms.append((name, str(report)))
        for cause, norm, x in faults(healthy_norm, healthy, rng):
            planted += 1
            if cause not in (found := [finding.cause for finding in diagnose(norm, x).findings]):
                missed.append((name, cause, found))
    return alarms, missed, planted
