"""Says in plain words why a log of observations does not suit a policy."""

import dataclasses
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.diagnosis.distributions import check_distributions
from torchnorm.diagnosis.reference import Log, Reference
from torchnorm.diagnosis.replay import check_policy
from torchnorm.diagnosis.sensors import check_ranges
from torchnorm.diagnosis.steps import check_steps
from torchnorm.envs.stack import is_a
from torchnorm.features import Features, Names, checked_names, feature_names
from torchnorm.importers import from_state_dict
from torchnorm.info.policy_info import UNKNOWN_SPACE, PolicyInfo
from torchnorm.info.step_model import StepModel, vector_entries
from torchnorm.normalizers.base import Normalizer
from torchnorm.normalizers.calls import leading_shape
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.policy.base import Norms, Policy, lone_normalizer, norms_that_fit
from torchnorm.policy.conversion import as_policy, info_of, is_sb3_model
from torchnorm.policy.kept_memory import KeptMemory
from torchnorm.policy.onnx_policy import OnnxPolicy
from torchnorm.policy.users_code import Act
from torchnorm.report import Diagnosis, Finding, Subject, unchecked
from torchnorm.saving.readers import open_file
from torchnorm.saving.saved_file import SavedFile
from torchnorm.spaces import Path, Spec, assemble, entry_text, pick, to_spec

MAX_STEPS, MOST_JUDGED, MOST_REPLAYED = 1_000_000, 20_000, 1000
_NO_NORM = unchecked(
    Subject.DISTRIBUTIONS,
    "the statistics, since they are not stored as one ObsNorm for these features.",
)
_STEP_MODEL = "a step model, which trainers and save(env=) make"
_DROP_INS = ("EmpiricalNormalization", "RunningStandardScaler")


def diagnose(
    agent_or_norm: object,
    observations: Observation,
    *,
    actions: object = None,
    ended: object = None,
    names: Names | None = None,
    model: StepModel | None = None,
    times: object = None,
    policy: Act | None = None,
) -> Diagnosis:
    """Look for reasons why a log does not suit a policy, such as two joints that are swapped.

    With `actions`, it runs the policy on the log. With a step model too, it checks the laws that
    the features obey, and how they answer the actions. Without them it checks only ranges. It
    returns a report with `ok`, `findings`, `leads` and `unchecked`, and changes nothing.

    Args:
        agent_or_norm: An agent, a normalizer, a module that holds one, or any file that `load` or
            `export` deals in.
        observations: Raw observations as the policy got them, in a batch or a list. Only the
            actor's entries are needed. With `actions`, one row for each step, in time order.
        actions: The actions that the policy gave for them.
        ended: True for each step after which a new episode began.
        names: The names of features and actions. By default the agent's or the file's.
        model: A `StepModel`. By default that of the agent, the module or the file.
        times: Each row's time. It shows missing rows, and another rate than the step model's.
        policy: The method or submodule that acts, if that is not the module's `forward`.
    """
    if actions is None and not (ended is None and times is None):
        raise TypeError("ended= and times= are only used with actions=.")
    module, info, norms = reference_of(agent_or_norm, names, model)
    return diagnose_log(info, norms, observations, actions, ended, times, Acting(module, policy))


class Acting(NamedTuple):
    """What may be able to give the log's actions."""

    module: nn.Module | None
    part: Act | None = None


def reference_of(
    source: object, names: Names | None = None, model: StepModel | None = None
) -> tuple[nn.Module | None, PolicyInfo, Norms]:
    """Gives what a log is compared with: the module if there is one, its info and normalizers."""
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
    if info.has_spaces and (norms or model or module is not None):
        own = info_of(module)  # an agent's one group may have been recorded without its dict
        spec = own.obs_spec if own.has_spaces else info.obs_spec
    elif isinstance(module, OnnxPolicy):
        spec = module._obs_spec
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
    return module, info, norms_that_fit(norms, spec)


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
    info: PolicyInfo,
    norms: Norms,
    observations: object,
    actions: object,
    ended: object,
    times: object = None,
    acting: Acting | None = None,
) -> Diagnosis:
    """Makes all checks that the log and the reference allow. Without `acting`, no policy is run."""
    spec, model, vectors = info.obs_spec, info.step_model, vector_entries(info.obs_spec)
    reference = None if model is None else _reference(model, Features(vectors, info.names))
    report, is_down, judged, bad_rows = Diagnosis(), np.zeros(0, bool), set(), 0
    if actions is not None:
        entries = [_gather(observations, path, spec) for path, _ in vectors.leaves()]
        log, seconds = _read_log(entries, actions, ended, times, model)
        report, bad_rows = (
            Diagnosis(samples=len(entries[0]) if entries else 0),
            log.bad_rows().sum(),
        )
        if acting is not None:
            report += _check_policy(acting, info, observations, log)
        if reference is not None:
            by_steps, is_down = check_steps(reference, log, seconds, trusts_actions=report.ok)
            report += by_steps
            judged = {path for path, _ in vectors.leaves()}
            if len(entries[0]) > MOST_JUDGED:
                reason = f"the steps after the first {MOST_JUDGED:,}."
                report += Diagnosis._of(unchecked(Subject.DYNAMICS, reason))
    elif reference is not None and not norms:
        rows = torch.cat([_gather(observations, path, spec) for path, _ in vectors.leaves()], -1)
        report += check_ranges(reference, rows.reshape(-1, rows.shape[-1]).numpy())
    for path, norm in norms.items():
        values = _gather(observations, path, spec)
        leading_shape(values, norm._sample(), f"{entry_text(path)}: ObsNorm" if path else "ObsNorm")
        if is_down.any():  # which takes every feature out of its range
            values = values[: len(is_down)][~is_down] if not is_down.all() else values[:1]
        found = check_distributions(norm, values, path, feature_names(info.names, path))
        # A good step model has judged the ranges. After a finding, clipping is only a symptom.
        known = set() if report.ok else {"out_of_range", "heavy_clipping"}
        known |= {"out_of_range"} if reference and reference.knows_the_range else set()
        kept = (one for one in found.findings if path not in judged or one.cause not in known)
        report += dataclasses.replace(found, findings=(*kept,))
    if bad_rows and all(one.cause != "skipped_values" for one in report.findings):
        message = f"NaN, infinite or huge values in {bad_rows} rows of the log. Find their source."
        report += Diagnosis._of(Finding("skipped_values", message))
    if (actions is None) != (reference is None):
        missing = "a log with the actions" if reference else _STEP_MODEL
        reason = f"how the features answer the actions, since that takes {missing}."
        report += Diagnosis._of(unchecked(Subject.DYNAMICS, reason))
    return report if norms or judged else report + Diagnosis._of(_NO_NORM)


def _reference(model: StepModel, features: Features) -> Reference | None:
    return Reference(model, features) if model.count and model.covariance.isfinite().all() else None


def _check_policy(acting: Acting, info: PolicyInfo, observations: object, log: Log) -> Diagnosis:
    module, part = acting
    if module is None:
        reason = "the policy's actions, since running it takes --run-code, --policy or the module."
        return Diagnosis._of(unchecked(Subject.POLICY, reason))
    is_export = isinstance(module, OnnxPolicy | torch.jit.ScriptModule)
    has_network = is_export or (not isinstance(module, Normalizer) and [*module.parameters()])
    if part is None and not has_network:
        return Diagnosis()  # it holds only statistics
    if info.action_spec is UNKNOWN_SPACE:
        info = info.with_spaces(info.obs_spec, to_spec(log.actions.shape[1]))
    try:
        policy: Policy = as_policy(module, part, info=info)
        spec = policy.info.obs_spec
        rows = (_gather(observations, path, spec)[:MOST_REPLAYED] for path, _ in spec.leaves())
        steps = assemble(spec, rows), log.actions[:MOST_REPLAYED], log.ended[:MOST_REPLAYED]
        with KeptMemory(part or module, module).restoring():  # also one that has no reset()
            return Diagnosis._of(*check_policy(policy, *steps))
    except Exception as error:  # the module need not be a policy, and the other checks stand
        reason = f"the policy's actions, since it does not run on this log ({error})."
        return Diagnosis._of(unchecked(Subject.POLICY, reason))


def _gather(observations: object, path: Path, spec: Spec) -> Tensor:
    """Gives one entry of all observations. A lone entry may come without its dict."""

    def entry(obs: object) -> Tensor:
        is_bare = len(spec.leaves()) == 1 and isinstance(obs, Tensor | np.ndarray)
        return as_tensor(obs if is_bare else pick(obs, path), CPU).detach().double()

    if isinstance(observations, list) and observations:
        return torch.stack(list(map(entry, observations)))
    return entry(observations)


def _read_log(
    entries: list[Tensor], actions: object, ended: object, times: object, model: StepModel | None
) -> tuple[Log, np.ndarray | None]:
    """Gives a copy of the first steps, and their times."""
    taken = torch.atleast_1d(_gather(actions, (), Spec("Box")))
    steps = len(torch.atleast_1d(entries[0])) if entries else len(taken)
    if steps > MAX_STEPS:
        raise ValueError(f"A log may have {MAX_STEPS:,} steps. Give a part of this one.")
    shapes = [tuple(entry.shape) for entry in entries]
    is_table = all(len(shape) == 2 and shape[0] == steps for shape in shapes)
    if not is_table or (model and sum(shape[1] for shape in shapes) != model.observation_size):
        width = model.observation_size if model else "features"
        raise ValueError(
            f"With actions=, observations need the shape (steps, {width}), got "
            f"{' and '.join(map(str, shapes))}. For a batch, give one environment after the other."
        )
    columns = {"actions": (taken, model.action_size if model else taken[:1].numel())}
    for name, given in ("ended", ended), ("times", times):
        columns[name] = torch.zeros(steps) if given is None else _gather(given, (), Spec("Box")), 1
    for name, (values, size) in columns.items():
        if values.shape[:1] != (steps,) or values.numel() != steps * size:
            raise ValueError(
                f"{name} needs the shape ({steps}, {size}), got {tuple(values.shape)}."
            )
    taken, flags, seconds = (x.reshape(steps, -1)[:MOST_JUDGED] for x, _ in columns.values())
    rows = torch.cat([taken[:, :0], *(entry[:MOST_JUDGED] for entry in entries)], 1)
    log = Log(rows.numpy(), taken.numpy().copy(), flags.numpy()[:, 0] != 0, set())
    return log, None if times is None else seconds.numpy()[:, 0]
