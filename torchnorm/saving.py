"""`torchnorm.save` and `torchnorm.load`."""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import statistics
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import nn

from torchnorm import files
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent, agent_content, agent_in, restore_agent, unpack
from torchnorm.checking.actors import Act, Performance, actor_in, own_randomness
from torchnorm.checking.playing import fixed_seeds, play
from torchnorm.checking.probe import (
    MAX_BYTES,
    Probe,
    Recorder,
    probe_if_usable,
    probe_sections,
    read_probe,
)
from torchnorm.envs.making import opened
from torchnorm.envs.record import Record, record_of
from torchnorm.envs.source import CutEpisode
from torchnorm.envs.stack import is_a, normalized_by
from torchnorm.files import archive
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.files.loop_state import pack_state, restoring_state
from torchnorm.normalizers.inputs import as_tensor
from torchnorm.spaces import Spec

if TYPE_CHECKING:
    from torchnorm.training.trainer import Trainer

Module = TypeVar("Module", bound=nn.Module)
Device = str | torch.device | None
MAX_STEPS_FOR_A_RETURN = 3000
_CPU = torch.device("cpu")


def save(
    agent_or_trainer: "nn.Module | Trainer",
    path: files.FilePath,
    *,
    env: Any = None,
    policy: Act | None = None,
    state: dict[Any, Any] | None = None,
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
    """
    source = uncompiled(agent_or_trainer)
    if policy is not None and env is None:
        raise TypeError("policy= is only used to record steps for verify. Give env= too.")
    if isinstance(source, nn.Module):
        sections = {"agent": _content_of(source)}
        large = None
        if state is not None:
            sections["loop"], large = pack_state(state)
        if env is not None:
            with opened(env) as made:
                sections |= _played_sections(source, made, policy)
        archive.write(path, sections, large)
    elif not hasattr(source, "write_run"):
        raise TypeError(f"torchnorm.save takes a module or a trainer, got {type(source).__name__}.")
    elif env is not None:
        raise TypeError("A trainer records its own first steps for verify. Leave out env=.")
    elif state is not None:
        raise TypeError("A trainer saves its own state. Leave out state=.")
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
        path: A file from `torchnorm.save`, or from `torch.save` of an agent or a `state_dict`. Or
            an SB3 model, live or as its zip. A live one that cannot become an agent gives a module
            that shares its policy.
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
        torch.empty(0, device=device)  # a missing device fails before anything is filled
    if is_sb3_model(path) or _is_sb3_zip(path):
        if into is not None or state is not None:
            raise TypeError("An SB3 model is loaded as a new agent. Leave out into= and state=.")
        module = _agent_of_live_model(path) if is_sb3_model(path) else read_saved(path, None).module
    else:
        content = archive.read(path)
        with _restoring(state, content, path):
            module = _module_in(content, path, into)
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


def is_sb3_model(thing: object) -> bool:
    return is_a(thing, "BaseAlgorithm")


def _is_sb3_zip(path: files.FilePath) -> bool:
    with files.blaming(path), files.open_for_reading(path) as file:
        return kind_of(file) is Kind.SB3_MODEL


def module_of(thing: Any) -> Any:
    """A file or a live SB3 model as a module. Anything else stays as it is."""
    if is_sb3_model(thing):
        from torchnorm.importers.sb3.live import LivePolicy

        return LivePolicy(thing)
    return load(thing) if isinstance(thing, str | os.PathLike) else thing


def _agent_of_live_model(model: Any) -> nn.Module:
    from torchnorm.importers import agent_from_sb3

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No statistics were given.*If this")  # it has none
        model.save(path := os.path.join(folder, "model.zip"))
        with contextlib.suppress(files.CheckpointError):
            return agent_from_sb3(path, model.get_vec_normalize_env())
    live: nn.Module = module_of(model)
    return live


def _content_of(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, Agent):
        return agent_content(module)
    state = OrderedDict((uncompiled_key(key), value) for key, value in module.state_dict().items())
    return {"description": None, "state": state}


def _played_sections(module: nn.Module, env: Any, policy: Act | None) -> dict[str, Any]:
    actor = actor_in(env, module, policy)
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


def environment_section(record: Record | None, obs_spec: Spec, action_spec: Spec) -> dict[str, Any]:
    spaces = {"observation_space": obs_spec.to_plain(), "action_space": action_spec.to_plain()}
    return {"environment": {"record": record, **spaces}}


def _is_finite(values: Any) -> bool:
    return values is None or bool(as_tensor(values, _CPU).isfinite().all())


def _module_in(content: Any, path: files.FilePath, into: nn.Module | None) -> nn.Module:
    if into is not None and not isinstance(into, nn.Module):
        raise TypeError(f"into= takes an nn.Module, got {type(into).__name__}.")
    with files.blaming(path):
        if into is None:
            return agent_in(content)
        description, state = unpack(content)
        if isinstance(inner := uncompiled(into), Agent):
            restore_agent(inner, description, state)
        else:
            _fill(inner, state)
    return into


def _fill(module: nn.Module, state: Mapping[str, Any]) -> None:
    before = copy.deepcopy(module.state_dict())
    # A wrapper such as DDP puts "module." before every key.
    names = {uncompiled_key(key).removeprefix("module."): key for key in before}
    names |= {uncompiled_key(key): key for key in before}
    try:
        module.load_state_dict({names.get(key, key): value for key, value in state.items()})
    except BaseException:  # torch copies all that fits before it complains
        module.load_state_dict(before)
        raise


@dataclasses.dataclass(frozen=True)
class Saved:
    """A file's module, and what the file knows of its environment."""

    module: nn.Module
    record: Record | None
    specs: tuple[Spec, Spec] | None  # of the observations and the actions
    probe: Probe | None
    why_no_policy: str | None = None  # that could be compared with the probe


def read_saved(
    path: Any, into: nn.Module | None, needs_module: bool = True, to_verify: bool = False
) -> Saved:
    """From a file, or a live SB3 model.

    Without `needs_module`, a module that the file cannot build is left empty. Unless it is read
    `to_verify`, a probe that cannot be used is left out, with a warning.
    """
    if is_sb3_model(path) or _is_sb3_zip(path):
        if into is not None:
            raise TypeError("An SB3 model brings its own policy. Leave out into= or --policy.")
        return _saved_by_sb3(path, to_verify)
    content = archive.read(path)
    sections = content if archive.is_ours(content) else {}
    if into is None and not needs_module and "environment" in sections:
        is_buildable = sections["agent"]["description"] is not None
        module = _module_in(content, path, None) if is_buildable else nn.Module()
    else:
        module = uncompiled(_module_in(content, path, into))
    if isinstance(module, Agent) and "environment" not in sections:
        specs = module.actor_spec, module.action_spec
        sections = sections | environment_section(module.env_record, *specs)
    with files.blaming(path):
        return Saved(module, *recorded_in(sections, to_verify))


def recorded_in(
    sections: Mapping[str, Any], needs_probe: bool
) -> tuple[Record | None, tuple[Spec, Spec] | None, Probe | None]:
    if not (environment := sections.get("environment")):
        return None, None, None
    obs_spec, action_spec = (
        Spec.from_plain(environment[f"{n}_space"]) for n in ("observation", "action")
    )
    read = read_probe if needs_probe else probe_if_usable
    probe = read(sections["probe"], obs_spec, action_spec) if "probe" in sections else None
    return environment["record"], (obs_spec, action_spec), probe


def _saved_by_sb3(source: Any, to_verify: bool) -> Saved:
    from torchnorm.importers import agent_from_sb3
    from torchnorm.importers.sb3.saved_model import PROBE, SavedModel

    why_no_policy = None
    if is_sb3_model(source):
        name, module = "the model", module_of(source)
        text, steps = getattr(source, PROBE, None), source.num_timesteps
    else:
        with files.blaming(name := source), files.open_for_reading(source) as file:
            model = SavedModel(file)
            text, steps = model.json_value(PROBE), model.json_value("num_timesteps")
            if model.used_vec_normalize() and model.adapter_arguments() is None:
                raise ValueError(
                    "it was trained with VecNormalize, whose statistics it lacks. Join them with "
                    "`torchnorm import ZIP --stats PKL --out FILE`, or importers.agent_from_sb3."
                )
        try:
            module = agent_from_sb3(source)
        except files.CheckpointError as refusal:
            if not (to_verify and text):
                raise
            module, why_no_policy = nn.Module(), str(refusal.__cause__)
    sections: dict[str, Any] = {}
    with files.blaming(name):
        try:
            sections = {} if text is None else archive.from_text(text)
        except ValueError as error:
            if to_verify:
                raise
            warnings.warn(f"The model's recorded steps are left out, since {error}.", stacklevel=4)
        record, specs, probe = recorded_in(sections, to_verify)
    if isinstance(module, Agent):
        module.env_record, specs = record, specs or (module.actor_spec, module.action_spec)
    if probe is not None and sections["steps"] != steps:
        why_no_policy = why_no_policy or "it has trained on since its actions were recorded."
    return Saved(module, record, specs, probe, why_no_policy)
