"""Runs the policy on a log's observations, and compares its actions with the log's."""

from typing import Any

import numpy as np
import torch

from torchnorm._compat.held import copy_without_graphs
from torchnorm.diagnosis.reference import Results
from torchnorm.normalizers.stats import assign_statistics
from torchnorm.policy.base import Policy
from torchnorm.policy.conversion import as_policy
from torchnorm.report import Finding, Subject, passed, unchecked
from torchnorm.spaces import map_entries

MOST_ROWS = 1000
TOLERANCE = 0.02  # as a share of the largest action. A log is rounded, and a robot may use 16 bits
UNRELATED, LEAST_NOISY_ROWS = 0.25, 50  # the first is a correlation
FORGETTING_STEPS = 50  # after which a memory no longer shows what came before the log


def check_policy(
    policy: Policy, observations: Any, actions: np.ndarray, ended: np.ndarray
) -> Results:
    """`observations` is a batch of tensors, with a row for each of `actions`."""
    observations = map_entries(lambda x: x[:MOST_ROWS], observations, policy.info.obs_spec)
    actions, starts = actions[:MOST_ROWS], torch.from_numpy(np.append(True, ended[:-1])[:MOST_ROWS])

    def replayed(policy: Policy, starts: torch.Tensor) -> np.ndarray:
        with policy.without_learning():
            decision = policy.outputs_in_time_order(observations, starts)
        own = decision.actions.double().cpu().numpy().reshape(actions.shape)
        largest = np.nanmax(np.abs(actions), initial=0)
        is_clipped = policy.info.action_spec.kind == "Box" and (abs(actions) == largest).sum() > 2
        return own.clip(-largest, largest) if largest and is_clipped else own

    found = _errors(own := replayed(policy, starts), actions)
    is_judged = ~np.isnan(found)
    if policy.has_memory and not found[0] <= 1:  # so the log may begin within an episode
        is_judged &= (starts.numpy().cumsum() > 1) | (np.arange(len(found)) >= FORGETTING_STEPS)
    if not is_judged.any():
        reason = "the policy's actions, since its memory at the log's first row is not known."
        yield unchecked(Subject.POLICY, reason)
        return

    def is_alike(own: np.ndarray) -> bool:
        return bool((_errors(own, actions)[is_judged] > 1).mean() < 0.25)

    if is_alike(own):
        reason = f"The policy gives the log's actions on {is_judged.sum()} rows."
        yield passed(Subject.POLICY, reason)
        return
    if policy.has_memory and is_alike(replayed(policy, torch.ones_like(starts))):
        cause = "The robot drops the policy's memory at every step."
    elif policy.obs_norms() and is_alike(replayed(_without_statistics(policy), starts)):
        cause = "The robot runs the network without its normalizer."
    elif _differ_by_noise(own[is_judged], actions[is_judged]):
        yield unchecked(Subject.POLICY, "the policy's actions, since those in the log are noisy.")
        return
    else:
        cause = "The robot runs other weights, or the log has its actions scaled or a row late."
    differing = f"{(found[is_judged] > 1).sum()} of {is_judged.sum()} rows"
    yield Finding(
        "different_actions", f"The policy gives other actions than the log on {differing}. {cause}"
    )


def _errors(own: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Gives each row's, in tolerances."""
    sizes = np.abs(own).max(1)
    sizes = np.maximum(sizes, np.nan_to_num(np.median(sizes)))
    return np.asarray(np.abs(own - actions).max(1) / (TOLERANCE * sizes + 1e-6))


def _differ_by_noise(own: np.ndarray, actions: np.ndarray) -> bool:
    """What sampling adds has a mean of 0, and follows neither from the action nor from the past."""
    noise, own = actions - own, own - own.mean(0)
    shared = (
        (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b).clip(1e-30)
        for a, b in ((noise, own), (noise, np.roll(noise, 1, 0)))
    )
    return len(own) >= LEAST_NOISY_ROWS and all(abs(share) < UNRELATED for share in shared)


def _without_statistics(policy: Policy) -> Policy:
    twin = as_policy(copy_without_graphs(policy.module), info=policy.info)
    for norm in twin.obs_norms():
        assign_statistics(norm, mean=0.0, var=1.0, count=1.0)
        norm.clip = None
    return twin
