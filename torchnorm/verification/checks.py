"""Checks a loaded policy and an environment against the probe in a file."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchnorm.diagnosis.checks import diagnose_log
from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv, is_env_maker, opened
from torchnorm.envs.names import names_in
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.simulators import is_batched, spaces_of
from torchnorm.envs.stack import normalized_by
from torchnorm.features import moved_names, name_pairs
from torchnorm.files import FilePath
from torchnorm.normalizers.base import normalizers_in
from torchnorm.policy.base import Policy
from torchnorm.policy.conversion import SB3Model, as_policy
from torchnorm.policy.playing import play, require_statistics_once, source_for, steps_in
from torchnorm.policy.users_code import Act
from torchnorm.report import Finding, Report, Subject, listing, passed, unchecked
from torchnorm.saving.readers import open_file
from torchnorm.saving.saved_file import SavedFile
from torchnorm.spaces import entry_text
from torchnorm.verification.actions import check_actions
from torchnorm.verification.column_changes import already_normalized
from torchnorm.verification.comparison import check_environment

_NO_PROBE = unchecked(
    Subject.POLICY,
    "The policy: the file has no probe. torchnorm.save(agent, path, env=env) makes one.",
)
# Where it cannot replay, it plays within these limits, with this noise on the actions.
SINGLE_STEPS, BATCH_STEPS, MOST_ENVS, MAX_VALUES, NOISE = 1000, 200, 32, 1 << 23, 0.3


def verify(
    path: FilePath | SB3Model,
    env: object = None,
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
        into: The module to run with the file's state, which then gets its own back. It is needed
            for a module of your own, and for a subclassed or modified agent.
        policy: What acts, if that is not the module's `forward`. It gets a batch of tensors.
    """
    saved = open_file(path, into, needs_probe=True)
    with contextlib.nullcontext() if into is None else _getting_its_state_back(into):
        return verify_saved(saved, env, policy)


@contextlib.contextmanager
def _getting_its_state_back(module: nn.Module) -> Iterator[None]:
    """Works in place, since `policy=` and a wrapper with `norm=` would miss a copy."""
    state, attributes = copy.deepcopy(module.state_dict()), []
    for part in module.modules():
        attributes.append((vars(part), dict(vars(part))))  # such as an agent's names
    shared = [(norm, norm._sync_history.statistics()) for norm in normalizers_in(module)]
    try:
        yield
    finally:
        module.load_state_dict(state)
        for own, before in attributes:
            own.clear()
            own.update(before)
        for norm, history in shared:
            norm._sync_history.restore(history)


def verify_saved(saved: SavedFile, env: object, part: Act | None) -> Report:
    if part is None and not saved.why_not_comparable:
        _ = saved.module  # raises, with advice, if the file gives no module
    with contextlib.ExitStack() as cleanup:
        try:
            made = cleanup.enter_context(opened(env, saved.info.record))
        except ValueError as error:
            if env is not None:
                raise
            no_env = Report._of(unchecked(Subject.ENVIRONMENT, f"The environment. {error}"))
            if not saved.info.has_spaces:
                return Report._of(_NO_PROBE) + no_env
            return verify_policy(saved, policy_of(saved, None, part)) + no_env
        report = verify_policy(saved, policy := policy_of(saved, made, part))
        recipe: Any = making.factory_for(saved.info.record) if env is None else env
        answer = verify_environment(saved, policy, made, recipe if is_env_maker(recipe) else None)
        report += answer
        # The effect of a changed argument or wrapper may come after the recorded steps.
        if answer.ok and (complaint := difference(saved.info.record, record_of(made))):
            caveat = f"What the probe does not reach. {complaint}"
            report += Report._of(unchecked(Subject.PART_OF_REPLAY, caveat))
        if answer.ok and answer._has_skipped(Subject.REPLAY):
            report += _check_by_playing(policy, made)
        return report


def policy_of(saved: SavedFile, env: object, part: Act | None) -> Policy:
    """Gives the file's policy, with all that the file knows about it."""
    return as_policy(saved.module_if_any, part, env=env, info=saved.info)


def verify_policy(saved: SavedFile, policy: Policy) -> Report:
    if saved.info.probe is None:
        return Report._of(_NO_PROBE)
    if saved.why_not_comparable:
        return Report._of(unchecked(Subject.POLICY, f"The policy: {saved.why_not_comparable}"))
    return check_actions(saved.info.probe, policy)


def verify_environment(
    saved: SavedFile, policy: Policy, env: object, recipe: MakeEnv | str | None
) -> Report:
    """Replays the probe in `env`. `recipe`, if any, makes a new one for a second replay."""
    try:
        policy.require_fit(*spaces_of(env))
    except ValueError as error:
        return Report._of(Finding("different_spaces", str(error)))
    wrapper = normalized_by(env, "observations")
    if policy.info.is_behind_wrapper or policy.missing_statistics:
        require_statistics_once(policy, env)
    elif wrapper and (saved.info.has_spaces or policy.takes_raw_values):
        return Report._of(already_normalized(f"it has {wrapper}"))
    by_name = _check_names(policy, env)
    return by_name + _check_steps(policy, env, recipe) if by_name.ok else by_name


def _check_names(policy: Policy, env: object) -> Report:
    info = policy.info
    found = names_in(env, info.obs_spec, info.action_spec)
    pairs, findings = name_pairs(info.names, found, info.obs_spec), []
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
    if pairs and not findings:
        return Report._of(passed(Subject.NAMES, "The environment's names are the file's."))
    return Report._of(*findings)


def _check_steps(policy: Policy, env: object, recipe: MakeEnv | str | None) -> Report:
    if (probe := policy.info.probe) is None:
        reason = "the file has no probe"
    elif is_batched(env) or not probe.trace.can_be_replayed:
        reason = "a batch cannot be replayed, nor can steps without a seed"
    else:
        if (report := check_environment(probe.trace, policy, env, recipe)) is not None:
            return report
        reason = "it does not repeat itself from a seed"
    return Report._of(unchecked(Subject.REPLAY, f"The environment, step by step: {reason}."))


def _check_by_playing(policy: Policy, env: object) -> Report:
    """Plays with noise, as training did, and diagnoses those steps."""
    info, norms = policy.info.without_unfit_step_model(), policy.entry_norms()
    if not policy.can_act:
        reason = "The environment's observations: the policy cannot play in it."
        return Report._of(unchecked(Subject.DISTRIBUTIONS, reason))
    if not norms and info.step_model is None:
        reason = "Statistics: the policy has no single ObsNorm for its observations."
        return Report._of(unchecked(Subject.DISTRIBUTIONS, reason))
    most_rows = max(MAX_VALUES // info.obs_spec.total_size, 64)
    steps = min(BATCH_STEPS if is_batched(env) else SINGLE_STEPS, most_rows)
    with policy.without_learning():
        source = source_for(env, policy)
        envs = min(source.num_envs, most_rows // steps, MOST_ENVS)
        played = itertools.islice(play(source, policy, itertools.repeat(NOISE)), steps)
        found = diagnose_log(info, norms, *steps_in(played, info.obs_spec, envs))
    return Report._of(*found.findings, *found.checks)
