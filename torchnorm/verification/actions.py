"""Compares a policy's actions with those in a probe."""

import numpy as np
from torch import Tensor

from torchnorm.envs.source import action_array
from torchnorm.generators import own_randomness
from torchnorm.info.probe import Probe
from torchnorm.policy.base import Decision, Policy
from torchnorm.policy.recording import outputs_along
from torchnorm.report import Finding, Report, Subject, passed, unchecked

TOLERANCE, COARSE_TOLERANCE = 1e-4, 3e-2  # as shares of the largest output
TIES = 1 / 16  # the share of discrete actions that rounding may flip, while their scores match
_OTHER_CODE = "Its weights are the file's, so look for changed code, such as another activation."
_SURVIVES = "Its memory survives a reset. Let its reset() clear all of it."
_IS_DROPPED = "It had a memory when it was saved, and now drops that at every step."


def check_actions(probe: Probe, policy: Policy) -> Report:
    if probe.policy_actions is None:
        reason = "The policy, which did not repeat itself when it was saved."
        return Report._of(unchecked(Subject.POLICY, reason))

    def replay(in_time_order: bool) -> Decision:
        with own_randomness(0):
            return outputs_along(probe.trace, policy, in_time_order)

    tolerance = COARSE_TOLERANCE if probe.is_coarse or policy.has_low_precision else TOLERANCE
    recorded = Decision(probe.policy_actions, probe.policy_scores)
    with policy.without_learning():
        first = replay(probe.is_in_time_order)
        found, advice = _difference(recorded, first, policy, tolerance), _OTHER_CODE
        if probe.is_in_time_order:
            # A memory that is never cleared shows only in a second episode.
            if _difference(first, second := replay(True), policy, TOLERANCE):
                found = found or _difference(recorded, second, policy, tolerance)
                advice = _SURVIVES
            elif found and not _difference(first, replay(False), policy, TOLERANCE):
                starts = probe.trace.starts
                then, now = (Decision(one.actions.cpu()[starts]) for one in (recorded, first))
                advice = _OTHER_CODE if _difference(then, now, policy, tolerance) else _IS_DROPPED
    if found:
        return Report._of(Finding("different_actions", f"{found} {advice}"))
    reason = f"The policy gives the {len(probe.trace)} recorded actions."
    return Report._of(passed(Subject.POLICY, reason))


def _difference(then: Decision, now: Decision, policy: Policy, tolerance: float) -> str | None:
    """Says how the outputs differ, if that is by more than rounding."""
    spec = policy.info.action_spec
    recorded, actions = (
        action_array(one.actions, spec).reshape(len(one.actions), -1).astype(float)
        for one in (then, now)
    )
    scores_differ, allowed = False, 0.0
    if then.scores is not None and now.scores is not None and then.scores.shape == now.scores.shape:
        scores_differ = any(_differing(_rows(then.scores), _rows(now.scores), tolerance))
        allowed = TIES
    if spec.kind == "Box":
        differs, allowed = _differing(recorded, actions, tolerance), 0.0
    else:
        differs = (recorded != actions).any(1)
    if differs.mean() > allowed:
        return (
            f"The policy gives other actions on {differs.sum()} of {len(differs)} recorded "
            f"observations, by up to {np.abs(recorded - actions).max():.3g}."
        )
    if scores_differ:
        return "The policy's outputs differ from the recorded ones, though its best actions agree."
    return None


def _rows(values: Tensor) -> np.ndarray:
    return values.double().cpu().reshape(len(values), -1).numpy()


def _differing(recorded: np.ndarray, found: np.ndarray, tolerance: float) -> np.ndarray:
    largest = np.abs(recorded[np.isfinite(recorded)]).max(initial=0)  # a masked logit is -inf
    return np.asarray(~np.isclose(found, recorded, 0, tolerance * largest + 1e-7).all(1))
