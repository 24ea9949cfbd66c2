"""`torchnorm.save` and `torchnorm.load`."""

import contextlib
import itertools
import math
import os
import statistics
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import nn

from torchnorm import files, options
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent, agent_content
from torchnorm.checking.actors import (
    Act,
    Actor,
    NoisyPerformance,
    Performance,
    actor_in,
    own_randomness,
)
from torchnorm.checking.playing import fixed_seeds, play, steps_in
from torchnorm.checking.probe import (
    MAX_BYTES,
    Recorder,
    probe_sections,
)
from torchnorm.checking.saved import (
    environment_section,
    is_sb3_model,
    is_sb3_zip,
    live_policy,
    module_in,
    read_content,
    read_saved,
)
from torchnorm.checking.step_model import (
    StepModel,
    joined_vectors,
    new_step_model,
    step_model_of,
    step_model_section,
    vector_entries,
)
from torchnorm.envs.making import opened
from torchnorm.envs.names import Names, checked_names, names_in, other_order
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.simulators import simulator_of
from torchnorm.envs.source import CutEpisode
from torchnorm.envs.stack import normalized_by
from torchnorm.files import archive
from torchnorm.files.loop_state import pack_state, restoring_state
from torchnorm.normalizers.inputs import CPU, as_tensor, require_float64

if TYPE_CHECKING:
    from torchnorm.training.trainer import Trainer

Module = TypeVar("Module", bound=nn.Module)
Device = str | torch.device | None
MAX_STEPS_FOR_A_RETURN = 3000
LEAST_STEPS_TO_FIT, MOST_STEPS_TO_FIT, MOST_ENVS_TO_FIT = 200, 2000, 64
STEPS_PER_COLUMN = 80
NOISE_LEVELS = 0.1, 0.3, 1.0  # for a third of the steps each


def save(
    agent_or_trainer: "nn.Module | Trainer",
    path: files.FilePath,
    *,
    env: Any = None,
    policy: Act | None = None,
    state: dict[Any, Any] | None = None,
    names: Names | None = None,
    step_model: bool = True,
) -> None:
    """Save an agent, a trainer or any module in one file. A failed save leaves an old file intact.

    A trainer's file holds all that `resume` needs. It also holds a *probe*: the first steps of the
    environment, with the policy's actions for them, which `verify` replays later.

    Args:
        agent_or_trainer: An agent, a trainer, or any `nn.Module`.
        path: The file to write. An agent or a module is written as safetensors if the name ends in
            `.safetensors`, and otherwise in torch's format.
        env: Gives an agent's or a module's file a probe too: an id, an environment, or a function
            that makes one. The module plays in it for 64 steps, and on to the end of an episode to
            record its return.
        policy: With `env`, the method or submodule that acts, if that is not the module's
            `forward`.
        state: The rest of your own training loop, for `load(path, state=)`. An entry is an object
            with `state_dict` and `load_state_dict`, a tensor, an array, a random generator, plain
            data, or a dict or list of these. The global generators of Python, NumPy and torch are
            saved with it.
        names: The names of features and actions to store. By default an agent's own, or else those
            of `env`.
        step_model: With `env`, also play up to 2000 steps with noise on the actions, to fit a
            `StepModel`. One that is from training in this environment is kept instead.
    """
    source = uncompiled(agent_or_trainer)
    if policy is not None and env is None:
        raise TypeError("policy= is only used to record steps for verify. Give env= too.")
    if isinstance(source, nn.Module):
        sections: dict[str, Any] = {"agent": _content_of(source)}
        large = None
        if state is not None:
            sections["loop"], large = pack_state(state)
        names, model = _names_for(source, names), step_model_of(source)
        if env is not None:
            with opened(env) as made:
                actor = actor_in(made, source, policy)
                names = _names_in(made, actor, names)
                sections |= _played_sections(actor, made)
                trained_on = source.env_record if isinstance(source, Agent) else None
                is_known = (
                    model is not None
                    and model.count
                    and not difference(trained_on, record_of(made))
                )
                if options.flag("step_model", step_model) and not is_known:
                    model = _fitted_step_model(actor, made)
        sections |= step_model_section(model)
        if isinstance(source, Agent):
            sections["agent"]["description"]["names"] = names
        elif names is not None:
            sections["names"] = names
        archive.write(path, sections, large)
    elif not hasattr(source, "write_run"):
        raise TypeError(f"torchnorm.save takes a module or a trainer, got {type(source).__name__}.")
    elif env is not None:
        raise TypeError("A trainer records its own first steps for verify. Leave out env=.")
    elif state is not None or names is not None:
        raise TypeError("A trainer saves its own state and names. Leave out state= and names=.")
    else:
        source.write_run(path)


@overload
def load(
    path: Any, device: Device = None, *, into: None = None, state: dict[Any, Any] | None = None
) -> Agent: ...
@overload
def load(
    path: Any, device: Device = None, *, into: Module, state: dict[Any, Any] | None = None
) -> Module: ...
def load(
    path: Any,
    device: Device = None,
    *,
    into: nn.Module | None = None,
    state: dict[Any, Any] | None = None,
) -> nn.Module:
    """Load the agent in a file, or fill a module of yours from it, and return that.

    Args:
        path: A file from `torchnorm.save`, or from `torch.save` of an agent or a `state_dict`. Or a
            checkpoint of rsl_rl, skrl or rl_games in its run's folder. Or an SB3 model, live or as
            its zip; a live one that cannot become an agent gives a module that shares its policy.
        device: Where to move the result. By default a new agent is on the CPU, wherever it was
            saved, and `into` stays where it is.
        into: A module to fill, in place of building a new agent.
        state: A dict with the entries that `save` got. Objects, tensors, arrays and generators are
            filled in place, plain data is replaced in the dict, and the global generators are set.

    Raises:
        CheckpointError: The file cannot be read, or does not fit `into` or `state`. Neither has
            changed then.
    """
    if device is not None:
        require_float64(torch.device(device))
        torch.empty(0, device=device)  # a missing device fails before anything is filled
    if is_sb3_model(path) or is_sb3_zip(path):
        if into is not None or state is not None:
            raise TypeError("An SB3 model is loaded as a new agent. Leave out into= and state=.")
        module = _agent_of_live_model(path) if is_sb3_model(path) else read_saved(path, None).module
    else:
        content = read_content(path)
        with _restoring(state, content, path):
            module = module_in(content, path, into)
    return module if device is None else module.to(device)


@contextlib.contextmanager
def _restoring(state: dict[Any, Any] | None, content: Any, path: files.FilePath) -> Iterator[None]:
    if state is None:
        yield
        return
    with files.blaming(path):
        if not archive.is_ours(content) or "loop" not in content:
            raise ValueError("it was saved without state=.")
        with restoring_state(state, content["loop"], content["bulk"]):
            yield


def module_of(thing: Any) -> Any:
    """A file or a live SB3 model as a module. Anything else stays as it is."""
    if is_sb3_model(thing):
        return live_policy(thing)
    return load(thing) if isinstance(thing, str | os.PathLike) else thing


def _agent_of_live_model(model: Any) -> nn.Module:
    from torchnorm.importers import agent_from_sb3

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No statistics were given.*If this")  # it has none
        model.save(path := os.path.join(folder, "model.zip"))
        with contextlib.suppress(files.CheckpointError):
            if (wrapper := model.get_vec_normalize_env()) is not None:
                return agent_from_sb3(path, wrapper)
            return read_saved(path, None).module
    return live_policy(model)


def _content_of(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, Agent):
        return agent_content(module)
    state = OrderedDict((uncompiled_key(key), value) for key, value in module.state_dict().items())
    return {"description": None, "state": state}


def _names_for(module: nn.Module, given: Names | None) -> Names | None:
    if isinstance(module, Agent):
        return checked_names(given, module.obs_spec, module.action_spec) or module.names
    return checked_names(given, None, None)


def _names_in(env: Any, actor: Actor, known: Names | None) -> Names | None:
    agent = actor.module if isinstance(actor.module, Agent) else None
    specs = agent.obs_spec if agent else actor.obs_spec, actor.action_spec
    known, found = checked_names(known, *specs), names_in(env, *specs)
    if complaint := other_order(known, found, actor.obs_spec):
        raise ValueError(complaint)
    return known or found


def _played_sections(actor: Actor, env: Any) -> dict[str, Any]:
    if wrapper := normalized_by(env, "observations"):
        raise ValueError(
            f"The environment normalizes its observations ({wrapper}), so those statistics would "
            "not be in the file. Move them into the module with torchnorm.importers."
        )
    sections = environment_section(record_of(env), actor.obs_spec, actor.action_spec)
    recorder, returns = Recorder(actor.obs_spec, actor.action_spec), list[float]()
    with actor.without_learning(), own_randomness(actor.device):
        moments, was_finite = play(env, Performance(actor), fixed_seeds()), True
        for moment in itertools.islice(moments, MAX_STEPS_FOR_A_RETURN):
            if was_finite and not _is_finite(moment.action):
                raise ValueError("The policy gives NaN actions. Leave out env= to save it anyway.")
            was_finite = all(map(_is_finite, moment.entries(actor.obs_spec, rows=None)))
            recorder.record_moment(moment)
            # In a batch, the first episodes to end would be the shortest, so follow one.
            whole = (one for one in moment.episodes if not isinstance(one, CutEpisode))
            returns += [one.total_reward for one in whole if one.env == 0]
            if recorder.phase == "done" and returns:
                break
    if (trace := recorder.trace()) is None:
        warnings.warn(
            f"The file gets no probe: the steps gave NaN, or one takes over {MAX_BYTES:,} bytes.",
            stacklevel=3,
        )
        return sections
    return sections | probe_sections(trace, actor, statistics.fmean(returns or [math.nan]), False)


def _fitted_step_model(actor: Actor, env: Any) -> StepModel | None:
    if (model := new_step_model(actor.obs_spec, actor.action_spec)) is None:
        return None
    simulator, vectors = simulator_of(env), vector_entries(actor.obs_spec)
    envs = min(simulator.num_envs if simulator else 1, MOST_ENVS_TO_FIT)
    steps = min(
        max(STEPS_PER_COLUMN * len(model.mean) // envs, LEAST_STEPS_TO_FIT), MOST_STEPS_TO_FIT
    )
    levels = (NOISE_LEVELS[step * len(NOISE_LEVELS) // steps] for step in range(steps))
    with actor.without_learning(), own_randomness(actor.device):
        moments = play(env, NoisyPerformance(actor, levels), fixed_seeds())
        observations, actions, ended = steps_in(itertools.islice(moments, steps), vectors, envs)
    rows = joined_vectors(observations, vectors, CPU)
    model.cpu().update(rows[:-1], actions[:-1], rows[1:], ~ended[:-1])
    return model


def _is_finite(values: Any) -> bool:
    return values is None or bool(as_tensor(values, CPU).isfinite().all())
