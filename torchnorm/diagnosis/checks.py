"""Says in plain words why a log of observations does not suit a policy."""

import dataclasses
import os

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.diagnosis.distributions import check_distributions
from torchnorm.diagnosis.logs import MAX_STEPS, Log, check_log
from torchnorm.envs.stack import is_a
from torchnorm.features import Features, Names, checked_names, feature_names
from torchnorm.importers import from_state_dict
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import StepModel, vector_entries
from torchnorm.normalizers.calls import leading_shape
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.policy.base import Norms, lone_normalizer, norms_that_fit
from torchnorm.policy.conversion import info_of, is_sb3_model
from torchnorm.report import Diagnosis, Status, Subject, unchecked
from torchnorm.saving.readers import open_file
from torchnorm.saving.saved_file import SavedFile
from torchnorm.spaces import Path, Spec, entry_text, pick, to_spec

GUESSES = ("permuted", "changed_units", "already_normalized")  # from means and variances alone
_NO_NORM = unchecked(
    Subject.DISTRIBUTIONS,
    "the statistics, since they are not stored as one ObsNorm for these features.",
)
_DROP_INS = ("EmpiricalNormalization", "RunningStandardScaler")


def diagnose(
    agent_or_norm: object,
    observations: Observation,
    *,
    actions: object = None,
    ended: object = None,
    names: Names | None = None,
    model: StepModel | None = None,
) -> Diagnosis:
    """Look for reasons why a log does not suit a policy, such as two joints that are swapped.

    With `actions` and a step model, it checks how each feature answers the others and the actions.
    Otherwise it can only compare means and variances. It returns a report with `ok`, `findings` and
    `unchecked`, and changes nothing.

    Args:
        agent_or_norm: An agent, a normalizer, a module that holds one, or any file that `load` or
            `export` deals in.
        observations: Raw observations as the policy got them, in a batch or a list. Only the
            actor's entries are needed. With `actions`, one row for each step, in time order.
        actions: The actions that the policy gave for them.
        ended: True for each step after which a new episode began.
        names: The names of features and actions. By default the agent's or the file's.
        model: A `StepModel`. By default that of the agent, the module or the file.
    """
    info, norms = reference_of(agent_or_norm, names, model)
    if actions is None and ended is not None:
        raise TypeError("ended= is only used with actions=.")
    return diagnose_log(info, norms, observations, actions, ended)


def reference_of(
    source: object, names: Names | None = None, model: StepModel | None = None
) -> tuple[PolicyInfo, Norms]:
    """Gives what a log is compared with: a module's or a file's info and normalizers."""
    if model is not None and not isinstance(model, StepModel):
        raise TypeError(f"model= takes a torchnorm.StepModel, got {type(model).__name__}.")
    module: nn.Module | None
    if isinstance(source, nn.Module):
        module, info = source, info_of(source)
    elif isinstance(source, SavedFile):
        module, info = source.for_diagnosis()
    elif isinstance(source, str | os.PathLike) or is_sb3_model(source):
        module, info = open_file(source).for_diagnosis()
    else:
        raise ValueError(
            f"diagnose takes an ObsNorm, a module or a file, got {type(source).__name__}."
        )
    model, norms = model or info.step_model, {} if module is None else _normalizers_in(module)
    if info.has_spaces and (norms or model):
        own = info_of(module)  # an agent's one group may have been recorded without its dict
        spec = own.obs_spec if own.has_spaces else info.obs_spec
    elif norms:
        spec = _spec_of({path: norm._sample().shape for path, norm in norms.items()})
    elif model is not None:
        spec = to_spec(model.observation_size)
    else:
        raise ValueError(
            "diagnose takes an ObsNorm, a module that holds exactly one, or a step model as model=."
        )
    if model is not None and model.observation_size != vector_entries(spec).total_size:
        raise ValueError(
            f"The step model has {model.observation_size} features, not those of {spec}."
        )
    names = checked_names(names or info.names, spec, to_spec(model.action_size) if model else None)
    info = dataclasses.replace(info, obs_spec=spec, names=names, step_model=model)
    return info, norms_that_fit(norms, spec)


def _normalizers_in(module: nn.Module) -> Norms:
    """Gives the module's one `ObsNorm` by entry, or one like its only drop-in."""
    has_norm = any(isinstance(part, ObsNorm) for part in module.modules())
    drop_ins = [part for part in module.modules() if is_a(part, *_DROP_INS)]
    if has_norm or len(drop_ins) != 1:
        return lone_normalizer(module)
    eps = getattr(drop_ins[0], "eps", getattr(drop_ins[0], "epsilon", None))
    clip = getattr(drop_ins[0], "clip_threshold", None)
    return {(): from_state_dict(drop_ins[0].state_dict(), eps=eps, clip=clip)}


def _spec_of(shapes: dict[Path, tuple[int, ...]]) -> Spec:
    if () in shapes:
        return Spec("Box", shapes[()])
    keys = dict.fromkeys(path[0] for path in shapes)
    return to_spec(
        {key: _spec_of({p[1:]: s for p, s in shapes.items() if p[0] == key}) for key in keys}
    )


def diagnose_log(
    info: PolicyInfo, norms: Norms, observations: object, actions: object, ended: object
) -> Diagnosis:
    """Compares a log with the statistics, and with the step model if it has actions."""
    spec, model, names = info.obs_spec, info.step_model, info.names
    by_statistics = Diagnosis()
    for path, norm in norms.items():
        values = _gather(observations, path, spec)
        leading_shape(values, norm._sample(), f"{entry_text(path)}: ObsNorm" if path else "ObsNorm")
        by_statistics += check_distributions(norm, values, path, feature_names(names, path))
    if actions is None or model is None:
        missing = (
            "a log with the actions"
            if model
            else "a step model, which trainers and save(env=) make"
        )
        is_needed = actions is not None or model is not None
        reason = f"how the features answer the actions, since that takes {missing}."
        notes = [unchecked(Subject.DYNAMICS, reason)] * is_needed + [_NO_NORM] * (not norms)
        return by_statistics + Diagnosis._of(*notes)
    vectors = vector_entries(spec)
    log = _read_log(
        [_gather(observations, p, spec) for p, _ in vectors.leaves()], actions, ended, model
    )
    by_steps = check_log(model, log, Features(vectors, names))
    is_unexplained = [found.cause for found in by_steps.findings] == ["different_dynamics"]
    if is_unexplained and any(f.cause == "already_normalized" for f in by_statistics.findings):
        by_steps = dataclasses.replace(by_steps, findings=())
    elif by_steps.fits:
        outdated = {*GUESSES, "heavy_clipping"} if by_steps.findings else set(GUESSES)
        judged = {path for path, _ in vectors.leaves()}
        kept = (f for f in by_statistics.findings if f.key not in judged or f.cause not in outdated)
        skipped = (check for check in by_statistics.checks if check.status is Status.UNCHECKED)
        by_statistics = Diagnosis((*kept,), (*skipped,), by_statistics.samples)
    return dataclasses.replace(by_steps, samples=len(log.ended)) + by_statistics


def _gather(observations: object, path: Path, spec: Spec) -> Tensor:
    """Gives one entry of all observations. A lone entry may come without its dict."""

    def entry(obs: object) -> Tensor:
        is_bare = len(spec.leaves()) == 1 and isinstance(obs, Tensor | np.ndarray)
        return as_tensor(obs if is_bare else pick(obs, path), CPU).detach().double()

    if isinstance(observations, list) and observations:
        return torch.stack(list(map(entry, observations)))
    return entry(observations)


def _read_log(entries: list[Tensor], actions: object, ended: object, model: StepModel) -> Log:
    steps = len(entries[0]) if entries[0].ndim else 0
    if steps > MAX_STEPS:
        raise ValueError(f"A log may have {MAX_STEPS:,} steps. Give a part of this one.")
    shapes = [tuple(entry.shape) for entry in entries]
    is_table = all(len(shape) == 2 and shape[0] == steps for shape in shapes)
    if not is_table or sum(shape[1] for shape in shapes) != model.observation_size:
        raise ValueError(
            f"With actions=, observations need the shape (steps, {model.observation_size}), got "
            f"{' and '.join(map(str, shapes))}. For a batch, give one environment after the other."
        )
    taken = _gather(actions, (), Spec("Box"))
    flags = torch.zeros(steps) if ended is None else _gather(ended, (), Spec("Box"))
    for name, values, size in ("actions", taken, model.action_size), ("ended", flags, 1):
        if values.shape[:1] != (steps,) or values.numel() != steps * size:
            raise ValueError(
                f"{name} needs the shape ({steps}, {size}), got {tuple(values.shape)}."
            )
    return Log(
        torch.cat(entries, 1).numpy(),
        taken.reshape(steps, -1).numpy(),
        flags.flatten().numpy() != 0,
    )
