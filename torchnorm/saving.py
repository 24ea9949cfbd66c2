"""`torchnorm.save` and `torchnorm.load`."""

import copy
import dataclasses
import itertools
import math
import statistics
import warnings
from collections import OrderedDict
from collections.abc import Mapping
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
from torchnorm.envs.stack import normalized_by
from torchnorm.files import archive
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
    """
    source = uncompiled(agent_or_trainer)
    if policy is not None and env is None:
        raise TypeError("policy= is only used to record steps for verify. Give env= too.")
    if isinstance(source, nn.Module):
        sections = {"agent": _content_of(source)}
        if env is not None:
            with opened(env) as made:
                sections |= _played_sections(source, made, policy)
        archive.write(path, sections)
    elif not hasattr(source, "write_run"):
        raise TypeError(f"torchnorm.save takes a module or a trainer, got {type(source).__name__}.")
    elif env is not None:
        raise TypeError("A trainer records its own first steps for verify. Leave out env=.")
    else:
        source.write_run(path)


@overload
def load(path: files.FilePath, device: Device = None, *, into: None = None) -> Agent: ...
@overload
def load(path: files.FilePath, device: Device = None, *, into: Module) -> Module: ...
def load(
    path: files.FilePath, device: Device = None, *, into: nn.Module | None = None
) -> nn.Module:
    """Load the agent in a file, or fill a module of yours from it, and return that.

    Args:
        path: A file from `torchnorm.save`, or from `torch.save` of an agent or a `state_dict`.
        device: Where to move the result. By default a new agent is on the CPU, wherever it was
            saved, and `into` stays where it is.
        into: A module to fill, in place of building a new agent. If loading fails, it is left
            unchanged.

    Raises:
        CheckpointError: The file cannot be read, or does not fit `into`.
    """
    if device is not None:
        torch.empty(0, device=device)  # a missing device fails before anything is filled
    module = _module_in(archive.read(path), path, into)
    return module if device is None else module.to(device)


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
    sections: dict[str, Any] = {
        "environment": {
            "record": record_of(env),
            "observation_space": actor.obs_spec.to_plain(),
            "action_space": actor.action_spec.to_plain(),
        }
    }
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


def read_saved(
    path: files.FilePath,
    into: nn.Module | None,
    needs_module: bool = True,
    needs_probe: bool = False,
) -> Saved:
    """Without `needs_module`, a module that the file cannot build is left empty.

    Without `needs_probe`, a probe that cannot be used is left out, with a warning.
    """
    content = archive.read(path)
    sections = content if archive.is_ours(content) else {}
    if into is None and not needs_module and "environment" in sections:
        is_buildable = sections["agent"]["description"] is not None
        module = _module_in(content, path, None) if is_buildable else nn.Module()
    else:
        module = uncompiled(_module_in(content, path, into))
    record, specs = None, None
    with files.blaming(path):
        if environment := sections.get("environment"):
            record = environment["record"]
            specs = (
                Spec.from_plain(environment["observation_space"]),
                Spec.from_plain(environment["action_space"]),
            )
        elif isinstance(module, Agent):
            record, specs = module.env_record, (module.actor_spec, module.action_spec)
        read = read_probe if needs_probe else probe_if_usable
        probe = read(sections["probe"], *specs) if specs and "probe" in sections else None
    return Saved(module, record, specs, probe)
