"""`torchnorm.save`."""

import contextlib
import dataclasses
import itertools
import math
import os
import statistics
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from torchnorm import files, options
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent, agent_content
from torchnorm.envs.making import opened
from torchnorm.envs.names import names_in
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.source import CutEpisode
from torchnorm.envs.stack import attribute, is_a, is_from, normalized_by
from torchnorm.features import Names, checked_names, other_order
from torchnorm.files import archive
from torchnorm.files.foreign import ForeignFile
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.files.loop_state import pack_state
from torchnorm.importers.robots.runs import library_of
from torchnorm.info.probe import MAX_BYTES
from torchnorm.info.step_model import (
    StepModel,
    joined_vectors,
    new_step_model,
    step_model_of,
    step_model_section,
    vector_entries,
)
from torchnorm.normalizers.base import normalizers_in
from torchnorm.normalizers.inputs import CPU
from torchnorm.normalizers.state import check_state
from torchnorm.policy.base import Policy
from torchnorm.policy.conversion import SB3Model, as_policy, info_of, is_sb3_model
from torchnorm.policy.playing import play, require_playable, source_for, steps_in
from torchnorm.policy.recording import Recorder, probe_sections
from torchnorm.policy.users_code import Act
from torchnorm.saving.exported_files import export_section
from torchnorm.saving.sb3_reader import agent_of_live_model
from torchnorm.spaces import Spec, is_finite

if TYPE_CHECKING:
    from torchnorm.training.trainer import Trainer

MAX_STEPS_FOR_A_RETURN = 3000
LEAST_STEPS_TO_FIT, MOST_STEPS_TO_FIT, MOST_ENVS_TO_FIT = 200, 2000, 64
STEPS_PER_COLUMN = 80
NOISE_LEVELS = 0.1, 0.3, 1.0  # for a third of the steps each


def save(
    agent_or_trainer: "nn.Module | Trainer | SB3Model",
    path: files.FilePath,
    *,
    env: object = None,
    policy: Act | None = None,
    state: dict[Any, Any] | None = None,
    names: Names | None = None,
    step_model: bool | int = True,
    overwrite: bool = False,
) -> None:
    """Save an agent, a trainer or any module in one file. A failed save leaves an old file intact.

    A trainer's file holds all that `resume` needs. It also holds a *probe*: the first steps of the
    environment, with the policy's actions for them, which `verify` replays later.

    Args:
        agent_or_trainer: An agent, a trainer, a live SB3 model, or any `nn.Module`. Of ONNX and
            TorchScript, the file holds the whole export.
        path: The file to write. An agent or a module is written as safetensors if the name ends in
            `.safetensors`, and otherwise in torch's format.
        env: Gives an agent's or a module's file a probe too: an id, an environment, or a function
            that makes one. The module plays in it for 64 steps, and on to the end of an episode to
            record its return. Reset it before you step it again.
        policy: With `env`, the method or submodule that acts, if that is not the module's
            `forward`.
        state: The rest of your own training loop, for `load(path, state=)`. An entry is an object
            with `state_dict` and `load_state_dict`, a tensor, an array, a random generator, plain
            data, or a container of these. The global generators of Python, NumPy and torch are
            saved with it.
        names: The names of features and actions to store. By default an agent's own, or else those
            of `env`.
        step_model: With `env`, also play up to 2000 steps with noise on the actions, to fit a
            `StepModel`. One that is from training in this environment is kept instead. An int is
            the number of steps to play in any case.
        overwrite: Replace a file that holds more than the new one will: a trainer's run, a `state`
            with an optimizer, or another library's checkpoint.
    """
    source = uncompiled(agent_or_trainer)
    if is_sb3_model(source):
        source = agent_of_live_model(source)
    if policy is not None and env is None:
        raise TypeError("policy= is only used to record steps for verify. Give env= too.")
    is_module = isinstance(source, nn.Module)
    loop, large = pack_state(state) if is_module and state is not None else (None, None)
    if not options.flag("overwrite", overwrite):
        _require_nothing_lost(path, not is_module, loop)
    if isinstance(source, nn.Module):
        _require_loadable_statistics(source)
        is_flag = isinstance(step_model, bool | np.bool_)
        fit = (options.flag if is_flag else options.count_or_zero)("step_model", step_model)
        sections = _module_sections(source, names, env, policy, fit)
        archive.write(path, sections if state is None else {**sections, "loop": loop}, large)
    elif not is_a(source, "Trainer") or not is_from(source, "torchnorm"):
        raise TypeError(f"torchnorm.save takes a module or a trainer, got {type(source).__name__}.")
    elif env is not None:
        raise TypeError("A trainer records its own first steps for verify. Leave out env=.")
    elif state is not None or names is not None:
        raise TypeError("A trainer saves its own state and names. Leave out state= and names=.")
    else:
        source._save(path)


def _require_nothing_lost(
    path: files.FilePath, is_trainer: bool, loop: Mapping[str, object] | None
) -> None:
    """Refuses to replace a run by a file that could not go on with it."""
    with contextlib.suppress(files.CheckpointError):  # what does not open holds no run
        if held := _training_that_would_be_lost(path, is_trainer, loop):
            raise FileExistsError(
                f"{os.fspath(path)} holds {held}, and this file could not go on with that "
                "training. Choose another file, or pass overwrite=True."
            )


def _training_that_would_be_lost(
    path: files.FilePath, is_trainer: bool, loop: Mapping[str, object] | None
) -> str | None:
    with files.blaming(path), files.open_for_reading(path) as file:
        if kind_of(file) is Kind.SB3_MODEL:
            return "an SB3 model"
        try:
            content = ForeignFile(file).content  # which reads no tensors
        except ValueError:  # as when it is past the limits for other libraries' files
            content = archive.read(path)
        if not archive.is_ours(content):
            return (library := library_of(content)) and f"a checkpoint of {library}"
        if "trainer" in content and not is_trainer:
            return "a trainer's run"
        # Older files do not say what their loop holds, so any `state=` may replace them.
        had_optimizer = "loop" in content and content["loop"].get("has_optimizer", loop is None)
        has_optimizer = loop is not None and loop["has_optimizer"]
        return "a loop with its optimizer" if had_optimizer and not has_optimizer else None


def _require_loadable_statistics(module: nn.Module) -> None:
    for norm in normalizers_in(module):
        try:
            check_state(norm, norm.state_dict(), "")
        except RuntimeError as error:
            raise ValueError(f"Nothing is saved, since the file would not open. {error}") from None


def _module_sections(
    module: nn.Module, names: Names | None, env: object, part: Act | None, fit: bool | int
) -> dict[str, object]:
    """Gives the module's state, and with `env` also what playing in that shows."""
    agent, info = module if isinstance(module, Agent) else None, info_of(module)
    sections: dict[str, Any] = {
        "agent": _content_of(module) if agent is None else agent_content(agent)
    }
    spaces = (None, None) if agent is None else (agent._obs_spec, agent._action_spec)
    names, model = checked_names(names, *spaces) or info.names, info.step_model
    if env is not None:
        with opened(env) as made:
            require_playable(policy := as_policy(module, part, env=made), made)
            names = _names_in(made, policy, spaces[0] or policy.info.obs_spec, names)
            sections |= _played_sections(policy, made)
            is_own = model is not None and model is step_model_of(module)  # not from a file
            is_known = (
                is_own and model and model.count and not difference(info.record, record_of(made))
            )
            if fit and not (is_known and fit is True):
                model = _fitted_step_model(policy, made, None if fit is True else fit)
    if agent is not None:
        sections["agent"]["description"]["names"] = names
    elif names is not None:
        sections["names"] = names
    return sections | step_model_section(model) | export_section(module)


def _content_of(module: nn.Module) -> dict[str, object]:
    state = OrderedDict((uncompiled_key(key), value) for key, value in module.state_dict().items())
    return {"description": None, "state": state}


def _names_in(env: object, policy: Policy, obs_spec: Spec, known: Names | None) -> Names | None:
    """Gives the known names or else the environment's, and refuses two orders of the same names."""
    spaces = obs_spec, policy.info.action_spec
    known, found = checked_names(known, *spaces), names_in(env, *spaces)
    if complaint := other_order(known, found, policy.info.obs_spec):
        raise ValueError(complaint)
    return known or found


def _played_sections(policy: Policy, env: object) -> dict[str, object]:
    """Plays the probe's steps, and on to the end of an episode for its return."""
    if not policy.info.is_behind_wrapper and (wrapper := normalized_by(env, "observations")):
        raise ValueError(
            f"The environment normalizes its observations ({wrapper}), so those statistics would "
            "not be in the file. Move them into the module with torchnorm.importers, or give "
            "torchnorm's wrapper the module's ObsNorm as norm=."
        )
    info = dataclasses.replace(policy.info, record=record_of(env))
    recorder, returns = Recorder(info.obs_spec, info.action_spec), list[float]()
    with policy.without_learning():
        source = source_for(env, policy)
        for step in itertools.islice(play(source, policy), MAX_STEPS_FOR_A_RETURN):
            if not step.action.isfinite().all() and is_finite(step.obs, info.obs_spec):
                raise ValueError("The policy gives NaN actions. Leave out env= to save it anyway.")
            recorder.record_if_finite(step, source)
            # In a batch, the first episodes to end would be the shortest, so follow one.
            whole = (one for one in source.finished_episodes() if not isinstance(one, CutEpisode))
            returns += [one.total_reward for one in whole if one.env == 0]
            if recorder.phase == "done" and returns:
                break
    if (trace := recorder.trace()) is None:
        warnings.warn(
            f"The file gets no probe: the steps gave NaN, or one takes over {MAX_BYTES:,} bytes.",
            stacklevel=4,
        )
        return info.environment_section()
    mean_return = statistics.fmean(returns or [math.nan])
    return info.environment_section() | probe_sections(trace, policy, mean_return, False)


def _fitted_step_model(policy: Policy, env: object, total_steps: int | None) -> StepModel | None:
    if (model := new_step_model(policy.info.obs_spec, policy.info.action_spec)) is None:
        return None
    vectors = vector_entries(policy.info.obs_spec)
    lengths = attribute(env, "step_dt"), attribute(env, "dt")  # of Isaac Lab, and of MuJoCo
    known = (float(length) for length in lengths if options.is_number(length) and length > 0)
    model.seconds_per_step = next(known, None)
    with policy.without_learning():
        source = source_for(env, policy)
        envs = min(source.num_envs, MOST_ENVS_TO_FIT)
        steps = max(STEPS_PER_COLUMN * len(model.mean) // envs, LEAST_STEPS_TO_FIT)
        steps = min(steps, MOST_STEPS_TO_FIT) if total_steps is None else total_steps // envs + 1
        noise = (NOISE_LEVELS[step * len(NOISE_LEVELS) // steps] for step in range(steps))
        played = itertools.islice(play(source, policy, noise), steps)
        observations, actions, ended = steps_in(played, vectors, envs)
    rows = joined_vectors(observations, vectors, CPU)
    model.cpu().update(rows[:-1], actions[:-1], rows[1:], ~ended[:-1])
    return model
