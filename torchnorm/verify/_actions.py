"""The first question: does the loaded policy give the recorded actions?"""

import numpy as np
from torch import Tensor

from torchnorm.acting import Actor, own_randomness
from torchnorm.envs.source import action_array
from torchnorm.probe import Probe, has_low_precision
from torchnorm.verify._report import Finding, Report

TOLERANCE, COARSE_TOLERANCE = 1e-4, 3e-2  # as shares of the largest output
TIES = 1 / 16  # the share of discrete actions that rounding may flip, while their scores match


def check_actions(probe: Probe, actor: Actor) -> Report:
    if probe.policy_actions is None:
        return Report(unchecked=("The policy, which did not repeat itself when it was saved.",))
    with actor.without_learning(), own_randomness(actor.device):
        decision = actor.decide(probe.trace.batch(actor.obs_spec))
    tolerance = COARSE_TOLERANCE if probe.is_coarse or has_low_precision(actor) else TOLERANCE
    recorded = _rows(probe.policy_actions)
    actions = action_array(decision.actions, actor.action_spec).reshape(recorded.shape)
    scores_differ, allowed = False, 0.0
    then, now = probe.policy_scores, decision.scores
    if then is not None and now is not None and then.shape == now.shape:
        scores_differ, allowed = any(_differing(_rows(then), _rows(now), tolerance)), TIES
    if actor.action_spec.kind == "Box":
        differs, allowed = _differing(recorded, actions, tolerance), 0.0
    else:
        differs = (recorded != actions).any(1)
    if differs.mean() > allowed:
        found = (
            f"The policy gives other actions on {differs.sum()} of {len(differs)} recorded "
            f"observations, by up to {np.abs(recorded - actions).max():.3g}."
        )
    elif scores_differ:
        found = "The policy's outputs differ from the recorded ones, though its best actions agree."
    else:
        return Report(passed=(f"The policy gives the {len(differs)} recorded actions.",))
    advice = "Its weights are the file's, so look for changed code, such as another activation."
    return Report((Finding("different_actions", f"{found} {advice}"),))


def _rows(values: Tensor) -> np.ndarray:
    return values.double().cpu().reshape(len(values), -1).numpy()


def _differing(recorded: np.ndarray, found: np.ndarray, tolerance: float) -> np.ndarray:
    largest = np.abs(recorded[np.isfinite(recorded)]).max(initial=0)  # a masked logit is -inf
    return np.asarray(~np.isclose(found, recorded, 0, tolerance * largest + 1e-7).all(1))
