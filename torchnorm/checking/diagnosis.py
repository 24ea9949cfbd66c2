"""Says in plain words why a log of observations does not suit a policy."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.agents.base import Agent
from torchnorm.checking.actors import Actor, lone_normalizer
from torchnorm.checking.columns import Columns
from torchnorm.checking.distributions import check_distributions
from torchnorm.checking.findings import Diagnosis
from torchnorm.checking.logs import MAX_STEPS, Log, check_log
from torchnorm.checking.repair_texts import Labels
from torchnorm.checking.saved import Saved, read_for_diagnosis
from torchnorm.checking.step_model import StepModel, step_model_of, vector_entries
from torchnorm.envs.names import Names, checked_names, feature_names
from torchnorm.envs.stack import is_a
from torchnorm.normalizers.calls import leading_shape
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Path, Spec, entry_text, pick, to_spec

GUESSES = ("permuted", "changed_units", "already_normalized")  # from means and variances alone
_NO_NORM = (
    "Not checked: the statistics, since they are not stored as one ObsNorm for these features."
)
_DROP_INS = ("EmpiricalNormalization", "RunningStandardScaler")


class Expected(NamedTuple):
    """What is known of a policy's observations."""

    spec: Spec
    norms: dict[Path, ObsNorm]
    model: StepModel | None
    names: Names | None


def diagnose(
    agent_or_norm: Any,
    observations: Any,
    *,
    actions: Any = None,
    ended: Any = None,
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
    expected = expected_by(agent_or_norm, names, model)
    if actions is None and ended is not None:
        raise TypeError("ended= is only used with actions=.")
    return diagnose_log(expected, observations, actions, ended)


def expected_by(source: Any, names: Names | None, model: StepModel | None) -> Expected:
    if model is not None and not isinstance(model, StepModel):
        raise TypeError(f"model= takes a torchnorm.StepModel, got {type(model).__name__}.")
    saved = (
        Saved(source, None, None, None)
        if isinstance(source, nn.Module)
        else read_for_diagnosis(source)
    )
    module = saved.module
    model = model or saved.step_model or step_model_of(module)
    norms = _normalizers_in(module, is_needed=model is None)
    if isinstance(module, Agent):
        spec, names = module.actor_spec, names or module.names
    elif saved.specs is not None:
        spec = saved.specs[0]
    elif norms:
        spec = _spec_of({path: norm.sample().shape for path, norm in norms.items()})
    else:
        assert model is not None
        spec = to_spec(model.observation_size)
    size = vector_entries(spec).total_size
    if model is not None and model.observation_size != size:
        raise ValueError(
            f"The step model has {model.observation_size} features, not those of {spec}."
        )
    names = checked_names(names or saved.names, spec, to_spec(model.action_size) if model else None)
    return Expected(spec, _fitting(norms, spec), model, names)


def expected_by_actor(actor: Actor, saved: Saved) -> Expected:
    norms = actor.entry_norms()
    model = saved.step_model or step_model_of(actor.module)
    size = vector_entries(actor.obs_spec).total_size
    fits = model is not None and (model.observation_size, model.action_size) == (
        size,
        actor.action_spec.size,
    )
    return Expected(
        actor.obs_spec, _fitting(norms, actor.obs_spec), model if fits else None, actor.names
    )


def _normalizers_in(module: nn.Module, is_needed: bool) -> dict[Path, ObsNorm]:
    norms = [part for part in module.modules() if isinstance(part, ObsNorm)]
    drop_ins = [part for part in module.modules() if is_a(part, *_DROP_INS)]
    if len(drop_ins) == 1 and not norms:
        from torchnorm.importers import from_state_dict

        eps = getattr(drop_ins[0], "eps", getattr(drop_ins[0], "epsilon", None))
        clip = getattr(drop_ins[0], "clip_threshold", None)
        return {(): from_state_dict(drop_ins[0].state_dict(), eps=eps, clip=clip)}
    if not (found := lone_normalizer(module)) and is_needed:
        raise ValueError(
            "diagnose takes an ObsNorm, a module that holds exactly one, or a step model as model=."
        )
    return found


def _spec_of(shapes: dict[Path, tuple[int, ...]]) -> Spec:
    if () in shapes:
        return Spec("Box", shapes[()])
    keys = dict.fromkeys(path[0] for path in shapes)
    return to_spec(
        {key: _spec_of({p[1:]: s for p, s in shapes.items() if p[0] == key}) for key in keys}
    )


def _fitting(norms: dict[Path, ObsNorm], spec: Spec) -> dict[Path, ObsNorm]:
    shapes = {path: leaf.shape for path, leaf in spec.leaves()}
    return {path: norm for path, norm in norms.items() if norm.sample().shape == shapes.get(path)}


def diagnose_log(expected: Expected, observations: Any, actions: Any, ended: Any) -> Diagnosis:
    spec, norms, model, names = expected
    by_statistics = Diagnosis()
    for path, norm in norms.items():
        values = _gather(observations, path, spec)
        leading_shape(values, norm.sample(), f"{entry_text(path)}: ObsNorm" if path else "ObsNorm")
        by_statistics += check_distributions(norm, values, path, feature_names(names, path))
    if actions is None or model is None:
        missing = (
            "a log with the actions"
            if model
            else "a step model, which trainers and save(env=) make"
        )
        is_needed = actions is not None or model is not None
        note = f"Not checked: how the features answer the actions, since that takes {missing}."
        return by_statistics + Diagnosis(unchecked=(note,) * is_needed + (_NO_NORM,) * (not norms))
    vectors = vector_entries(spec)
    log = _read_log(
        [_gather(observations, p, spec) for p, _ in vectors.leaves()], actions, ended, model
    )
    by_steps = check_log(
        model, log, Labels(Columns(vectors, names), (names or {}).get("actions", []))
    )
    is_unexplained = [found.cause for found in by_steps.findings] == ["different_dynamics"]
    if is_unexplained and any(f.cause == "already_normalized" for f in by_statistics.findings):
        by_steps = dataclasses.replace(by_steps, findings=())
    elif by_steps.fits:
        outdated = {*GUESSES, "heavy_clipping"} if by_steps.findings else set(GUESSES)
        judged = {path for path, _ in vectors.leaves()}
        kept = (f for f in by_statistics.findings if f.key not in judged or f.cause not in outdated)
        by_statistics = dataclasses.replace(by_statistics, findings=tuple(kept), passed=())
    return dataclasses.replace(by_steps, samples=len(log.ended)) + by_statistics


def _gather(observations: Any, path: Path, spec: Spec) -> Tensor:
    """A lone entry may be given without its dict."""

    def entry(obs: Any) -> Tensor:
        is_bare = len(spec.leaves()) == 1 and isinstance(obs, Tensor | np.ndarray)
        return as_tensor(obs if is_bare else pick(obs, path), CPU).detach().double()

    is_listed = isinstance(observations, list) and observations
    return torch.stack(list(map(entry, observations))) if is_listed else entry(observations)


def _read_log(entries: list[Tensor], actions: Any, ended: Any, model: StepModel) -> Log:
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
