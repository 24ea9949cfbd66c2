"""Runs the policy on a log's observations, and compares its actions with the log's."""

import contextlib
from typing import Any

import numpy as np
import torch

from torchnorm.diagnosis.reference import Results
from torchnorm.held import copy_without_graphs
from torchnorm.normalizers.stats import assign_statistics
from torchnorm.policy.base import Policy, lone_normalizer
from torchnorm.report import Finding, Subject, passed, unchecked
from torchnorm.spaces import assemble, pick

TOLERANCE = 0.02  # as a share of the largest action. A log is rounded, and a robot may use 16 bits
UNRELATED, LEAST_NOISY_ROWS = 0.25, 50  # the first is a correlation
MOST_DIFFERING = 0.25  # the share of rows in which something else may have steered
FORGETTING_STEPS = 50  # after which a memory no longer shows what came before the log


def check_policy(
    policy: Policy, observations: Any, actions: np.ndarray, ended: np.ndarray
) -> Results:
    """`observations` is a batch of tensors, with a row for each of `actions`."""
    starts = torch.from_numpy(np.append(True, ended[:-1]))

    def played(policy: Policy, starts: torch.Tensor) -> torch.Tensor:
        with policy.without_learning():
            return policy.outputs_in_time_order(_as_wrapped(policy, observations), starts).actions

    def clipped(own: torch.Tensor) -> np.ndarray:
        return own.double().cpu().numpy().reshape(actions.shape).clip(-limit, limit)

    def replayed(policy: Policy, starts: torch.Tensor) -> np.ndarray:
        return clipped(played(policy, starts))

    first = played(policy, starts)
    is_continuous = policy.info.action_spec.kind == "Box" and first.is_floating_point()
    limit = _clipping_limit(actions) if is_continuous else np.inf
    found = _errors(own := clipped(first), actions)
    if not (is_judged := ~np.isnan(found)).any():
        yield unchecked(Subject.POLICY, "the policy's actions, since every row has or gives NaN.")
        return
    if policy.has_memory and not found[0] <= 1:  # so the log may begin within an episode
        is_judged &= (starts.numpy().cumsum() > 1) | (np.arange(len(found)) >= FORGETTING_STEPS)
    if not is_judged.any():
        reason = "the policy's actions, since its memory at the log's first row is not known."
        yield unchecked(Subject.POLICY, reason)
        return

    def is_alike(own: np.ndarray) -> bool:
        return bool((_errors(own, actions)[is_judged] > 1).mean() < MOST_DIFFERING)

    def is_alike_without_statistics() -> bool:
        with contextlib.suppress(Exception):  # a failed guess at the cause leaves the finding
            return bool(policy.obs_norms()) and is_alike(replayed(_unnormalized(policy), starts))
        return False

    if is_alike(own):
        yield from _agreement(found, is_judged, (np.abs(actions) == limit).all(1), limit)
        return
    if not np.array_equal(replayed(policy, starts), own, equal_nan=True):
        reason = "the policy's actions, since it never forgets. Give its memory a reset()."
        yield unchecked(Subject.POLICY, reason)
        return
    if policy.has_memory and is_alike(replayed(policy, torch.ones_like(starts))):
        cause = "The robot drops the policy's memory at every step."
    elif is_alike_without_statistics():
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


def _clipping_limit(actions: np.ndarray) -> float:
    """Gives the log's largest action, if that is reached so often that a controller clips there."""
    largest = np.nanmax(np.abs(actions), initial=0)
    return float(largest) if largest and (abs(actions) == largest).sum() > 2 else np.inf


def _as_wrapped(policy: Policy, observations: Any) -> Any:
    """Gives the observations as the policy takes them, normalized if a wrapper did that for it."""
    if not policy.info.is_behind_wrapper:
        return observations
    if not (norms := lone_normalizer(policy.module)):
        raise ValueError("it is not known which of its normalizers the wrapper applied")
    entries = ((pick(observations, p), norms.get(p)) for p, _ in policy.info.obs_spec.leaves())
    normalized = (x if norm is None else norm._normalize(x, None, False) for x, norm in entries)
    return assemble(policy.info.obs_spec, normalized)


def _agreement(
    errors: np.ndarray, is_judged: np.ndarray, is_at_limit: np.ndarray, limit: float
) -> Results:
    """Says how much a replay proves in which most rows agree."""
    differs = is_judged & (errors > 1)
    if (agrees := is_judged & ~differs & ~is_at_limit).sum() < is_judged.sum() / 2:
        reason = f"the policy's actions, since most of those in the log are clipped at ±{limit:g}."
        yield unchecked(Subject.POLICY, reason)
    else:
        clipped = f", if they are clipped at ±{limit:g}" * bool(np.isfinite(limit))
        reason = f"The policy gives the log's actions on {agrees.sum()} rows{clipped}."
        yield passed(Subject.POLICY, reason)
    if differs.any():
        reason = (
            f"the actions of {differs.sum()} rows, the first being row {differs.argmax()}, which "
            "are not the policy's. Did something else steer there?"
        )
        yield unchecked(Subject.POLICY, reason)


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


def _unnormalized(policy: Policy) -> Policy:
    """Gives a copy whose normalizers leave their input as it is."""
    twin = copy_without_graphs(policy)
    for norm in twin.obs_norms():
        assign_statistics(norm, mean=0.0, var=1.0, count=1.0)
        norm.clip = None
    return twin
