"""Checks a loaded policy and an environment against the probe in a file."""

import contextlib
import itertools
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchnorm.checking.actors import (
    Act,
    Actor,
    NoisyPerformance,
    actor_for,
    own_randomness,
)
from torchnorm.checking.column_changes import already_normalized
from torchnorm.checking.comparison import check_environment
from torchnorm.checking.diagnosis import diagnose_log, expected_by_actor
from torchnorm.checking.explanations import YOUNG_SAMPLES
from torchnorm.checking.findings import Finding, Report, listing
from torchnorm.checking.playing import fixed_seeds, play, steps_in
from torchnorm.checking.probe import Probe, has_low_precision
from torchnorm.checking.saved import Saved, read_saved
from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv, is_env_maker, opened
from torchnorm.envs.names import moved_names, name_pairs, names_in
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.simulators import is_batched, require_known, simulator_of, spaces_of
from torchnorm.envs.source import action_array
from torchnorm.envs.stack import normalized_by
from torchnorm.spaces import entry_text

_NO_PROBE = "the file has no probe. torchnorm.save(agent, path, env=env) makes one"
TOLERANCE, COARSE_TOLERANCE = 1e-4, 3e-2  # as shares of the largest output
TIES = 1 / 16  # the share of discrete actions that rounding may flip, while their scores match
# Where it cannot replay, it plays within these limits, with this noise on the actions.
SINGLE_STEPS, BATCH_STEPS, MOST_ENVS, MAX_VALUES, NOISE = 1000, 200, 32, 1 << 23, 0.3
_NO_REPLAY = "The environment, step by step"


def verify(
    path: Any,
    env: Any = None,
    *,
    into: nn.Module | None = None,
    policy: Act | None = None,
) -> Report:
    """Check that a saved policy and its environment still behave as they did when it was saved.

    A trainer's file, or one from `save(..., env=)`, holds a few recorded steps. The loaded policy
    must give the recorded actions for them, and the environment the recorded observations. It
    returns a report with `ok`, `findings`, `passed` and `unchecked`.

    Args:
        path: A file from `torchnorm.save` or from a trainer, or whatever else `load` takes.
        env: An id, an environment, or a function that makes one. It is reset and stepped. By
            default the environment that the file names is made.
        into: A module to load the file into. It is needed for a module of your own, and for a
            subclassed or modified agent.
        policy: What acts, if that is not the module's `forward`. It gets a batch of tensors.
    """
    return verify_saved(
        read_saved(path, into, needs_module=policy is None, to_verify=True), env, policy
    )


def verify_saved(saved: Saved, env: Any, policy: Act | None) -> Report:
    with contextlib.ExitStack() as cleanup:
        made, why_not = None, ""
        try:
            made = cleanup.enter_context(opened(env, saved.record))
        except ValueError as error:
            if env is not None:
                raise
            why_not = str(error).replace("env_fn=", "env=")
        if made is None and saved.specs is None:
            return Report(unchecked=(f"The policy: {_NO_PROBE}.", f"The environment. {why_not}"))
        actor = actor_of(saved, made, policy)
        if made is None:
            return verify_policy(saved, actor) + Report(unchecked=(f"The environment. {why_not}",))
        report = verify_policy(saved, actor)
        recipe = making.factory_for(saved.record) if env is None else env
        answer = verify_environment(saved, actor, made, recipe if is_env_maker(recipe) else None)
        report += answer + _caveat(saved, made, answer)
        return (
            report + _check_by_playing(saved, actor, made)
            if answer.ok and not is_replayed(answer)
            else report
        )


def actor_of(saved: Saved, env: Any, policy: Act | None) -> Actor:
    if env is not None:
        require_known(env)
    if type(saved.module) is nn.Module and policy is None and saved.specs:  # it cannot act
        actor = Actor(saved.module, saved.module, *saved.specs)
    else:
        actor = actor_for(saved.module, policy, lambda: saved.specs or spaces_of(env))
    actor.names = saved.names
    return actor


def verify_policy(saved: Saved, actor: Actor) -> Report:
    if saved.probe is None:
        return Report(unchecked=(f"The policy: {_NO_PROBE}.",))
    if saved.why_no_policy:
        return Report(unchecked=(f"The policy: {saved.why_no_policy}",))
    return _check_actions(saved.probe, actor)


def verify_environment(
    saved: Saved, actor: Actor, env: Any, recipe: MakeEnv | str | None
) -> Report:
    """Replays the probe in `env`. `recipe`, if any, makes a new one for a second replay."""
    try:
        actor.require_fit(*spaces_of(env))
    except ValueError as error:
        return Report((Finding("different_spaces", str(error)),))
    if (saved.specs or actor.obs_norms()) and (wrapper := normalized_by(env, "observations")):
        return Report((already_normalized(f"it has {wrapper}"),))
    by_name = _check_names(actor, env)
    return by_name + _check_steps(saved, actor, env, recipe) if by_name.ok else by_name


def _check_names(actor: Actor, env: Any) -> Report:
    found = names_in(env, actor.obs_spec, actor.action_spec)
    pairs, findings = name_pairs(actor.names, found, actor.obs_spec), []
    for path, (then, now) in pairs.items():
        what = "actions" if path is None else entry_text(path)
        if moved := moved_names(then, now):
            moves = listing([f"{now[i]} is at {i} and was at {old}" for i, old in moved.items()])
            message = f"The order of the {what} has changed: {moves}. Restore the old order."
            cause = "permuted_actions" if path is None else "permuted"
            findings.append(Finding(cause, message, (*moved,), path or (), (*moved.values(),)))
        if new := [i for i, name in enumerate(now) if name not in then]:
            changes = listing([f"{now[i]} is at {i}, where {then[i]} was" for i in new])
            message = f"The names of the {what} have changed: {changes}."
            findings.append(Finding("different_spaces", message, (*new,), path or ()))
    is_passed = bool(pairs) and not findings
    return Report((*findings,), ("The environment's names are the file's.",) * is_passed)


def _check_steps(saved: Saved, actor: Actor, env: Any, recipe: MakeEnv | str | None) -> Report:
    if saved.probe is None:
        reason = "the file has no probe"
    elif is_batched(env) or not saved.probe.trace.can_be_replayed:
        reason = "a batch cannot be replayed, nor can steps without a seed"
    else:
        with own_randomness(actor.device):
            report = check_environment(saved.probe.trace, actor, env, recipe)
        if report is not None:
            return report
        reason = "it does not repeat itself from a seed"
    return Report(unchecked=(f"{_NO_REPLAY}: {reason}.",))


def is_replayed(answer: Report) -> bool:
    """For a report from `verify_environment`."""
    return not any(text.startswith(_NO_REPLAY) for text in answer.unchecked)


def _caveat(saved: Saved, env: Any, answer: Report) -> Report:
    """Notes a changed argument or wrapper, whose effect may come after the recorded steps."""
    if answer.ok and (complaint := difference(saved.record, record_of(env))):
        return Report(unchecked=(f"What the probe does not reach. {complaint}",))
    return Report()


def _check_actions(probe: Probe, actor: Actor) -> Report:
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


def _check_by_playing(saved: Saved, actor: Actor, env: Any) -> Report:
    if type(actor.function) is nn.Module:
        return Report(unchecked=("The environment's observations: the policy cannot play in it.",))
    expected = expected_by_actor(actor, saved)
    if not expected.norms and expected.model is None:
        return Report(
            unchecked=("Statistics: the policy has no single ObsNorm for its observations.",)
        )
    spec, simulator = actor.obs_spec, simulator_of(env)
    most_rows = max(MAX_VALUES // spec.total_size, 64)
    steps = min(BATCH_STEPS if simulator else SINGLE_STEPS, most_rows)
    envs = min(simulator.num_envs if simulator else 1, most_rows // steps, MOST_ENVS)
    player = NoisyPerformance(actor, itertools.repeat(NOISE))  # as training had it
    with actor.without_learning(), own_randomness(actor.device):
        moments = itertools.islice(play(env, player, fixed_seeds()), steps)
        found = diagnose_log(expected, *steps_in(moments, spec, envs))
    unchecked = tuple(text.replace("Not checked: ", "") for text in found.unchecked)
    # A few rollouts show too little of an environment to tell its range from another.
    is_young = any(norm.running_count.max() < YOUNG_SAMPLES for norm in expected.norms.values())
    doubtful = ("already_normalized", "permuted") if is_young and not found.fits else ()
    findings = tuple(finding for finding in found.findings if finding.cause not in doubtful)
    if len(findings) < len(found.findings):
        unchecked += ("The observations lie outside statistics that have seen too few to judge.",)
    return Report(findings, found.passed, unchecked)
