"""How every agent is described, saved and loaded whole."""

import contextlib
import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from torchnorm import files
from torchnorm._compat import rebuild_agent
from torchnorm._compat.torch_internals import (
    COMPILED_INNER,
    after_state_dict,
    before_load_state_dict,
    has_forward_hooks,
    uncompiled,
    uncompiled_key,
)
from torchnorm.agents.networks import OwnNetworks
from torchnorm.agents.policy import ActorCritic
from torchnorm.envs.record import Record, without_texts
from torchnorm.features import Names, checked_names
from torchnorm.files import archive
from torchnorm.info.step_model import StepModel, step_model_in
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.base import Normalizer
from torchnorm.normalizers.state import check_state
from torchnorm.spaces import Spec

Self = TypeVar("Self", bound="Agent")
Description = dict[str, Any]

STOCK: dict[str, type["Agent"]] = {}  # the built-in agents, by their `_KIND`
DESCRIPTION_VERSION = 1
_METADATA_KEY = "torchnorm_agent"
_PARALLEL = "module."  # what DistributedDataParallel and DataParallel put before each key


class Agent(ActorCritic):
    """What all agents share. `agent(obs)` gives the deterministic action for raw observations.

    Every agent takes these arguments, with defaults of its own:

    - `observation_space`: The space of one observation: a Box, Discrete, MultiDiscrete or
      MultiBinary, or a Dict or Tuple of these. Images get a CNN.
    - `hidden_sizes`: The widths of the actor's hidden layers.
    - `critic_sizes`: The widths of a critic's hidden layers. By default as for the actor.
    - `activation`: Such as tanh, relu, elu or silu, by name or as torch's class.
    - `normalize_obs`: Whether to normalize observations.
    - `normalize_reward`: Whether to scale rewards in training.
    - `gamma`: The discount of the return by which rewards are scaled.
    - `actor_keys`: The entries of a Dict observation that the actor sees. By default all.
    - `critic_keys`: The entries that a critic sees. By default all.
    - `layout`: Set by the importers, so that the agent orders and prepares the entries of an
      observation as the other library did. Leave it out.
    - `encoder`: Your own module from normalized observations to shape (batch, features). The
      built-in actor and critic each get a copy as their first part.

    Attributes:
        obs_norm (ObsNorm | None): The observation normalizer. None if it is switched off, or if the
            observation has no Box.
        reward_norm (RewardNorm | None): The reward normalizer, or None if it is switched off.
    """

    _KIND: ClassVar[str]
    _ROLES: ClassVar[tuple[str, ...]] = "actor", "critic"  # its networks
    # What an importer found for the next trainer to start from: `hyperparameters`, SAC's
    # `log_alpha`, `adam`'s state by parameter, the `simulator`'s lasting state, and the `targets`.
    _inheritance: dict[str, Any] | None = None
    _names: Names | None = None
    _first_weights: dict[str, list[float]] | None = None
    _step_models: tuple[StepModel, ...] = ()  # in a tuple, or it would be in `state_dict`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_KIND" in vars(cls) and cls.__module__.startswith("torchnorm."):
            STOCK[cls._KIND] = cls

    def __init__(self, arguments: Mapping[str, object]) -> None:
        """A subclass passes its `locals()`. `OPTIONS` has the rules for those `arguments`."""
        super().__init__(arguments)
        self._env_record: Record | None = None  # where it was last trained
        after_state_dict(self, _attach_description)
        self._stock_structure: list[str] = []
        self._stock_attachments: list[str] = []
        _watch_for_wrappers()

    def _finish(self, own: OwnNetworks) -> None:
        """The last step of a constructor. Records the layers, so that later changes are noticed."""
        if None not in own:
            raise ValueError(
                "encoder= is for the built-in actor and critic, but both are replaced. "
                "Leave it out."
            )
        self._has_own_networks = any(network is not None for network in own)
        self._stock_structure = [] if self._has_own_networks else _structure(self)
        self._stock_attachments = _attachments(self)
        self._first_weights = {role: _fingerprint(getattr(self, role)) for role in self._ROLES}

    def _has_learned(self, role: str) -> bool:
        """Whether the actor's or the critic's weights have changed since it was built."""
        return (self._first_weights or {}).get(role) != _fingerprint(getattr(self, role))

    @contextlib.contextmanager
    def _rearranging(self) -> Iterator[None]:
        """Around changes that neither modify its design nor count as learning."""
        was_unmodified = _structure(self) == self._stock_structure
        unlearned = [role for role in self._ROLES if not self._has_learned(role)]
        yield
        if was_unmodified:
            self._stock_structure = _structure(self)
        now = {role: _fingerprint(getattr(self, role)) for role in unlearned}
        self._first_weights = {**(self._first_weights or {}), **now}

    @property
    def names(self) -> Names | None:
        """The names of its features and actions, as `names_of` gives them. It can be set."""
        return copy.deepcopy(self._names)

    @names.setter
    def names(self, names: Names | None) -> None:
        self._names = checked_names(names, self._obs_spec, self._action_spec)

    @property
    def step_model(self) -> StepModel | None:
        """Its `StepModel`, from training or from `save(env=)`, which `torchnorm.save` keeps."""
        return next(iter(self._step_models), None)

    def _set_step_model(self, model: StepModel | None) -> None:
        self._step_models = () if model is None else (model,)

    def load(self: Self, path: files.FilePath) -> Self:
        """Load the file at `path` into this agent, and return it. A failure changes nothing."""
        content = archive.read(path)
        with files.blaming(path):
            restore_agent(self, content)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, metadata: dict[str, object], *rest: object
    ) -> None:
        compiled = f"{prefix}{COMPILED_INNER}."
        for key in [key for key in state_dict if key.startswith(compiled)]:
            state_dict[prefix + key.removeprefix(compiled)] = state_dict.pop(key)
        _prepare_load(self, state_dict, prefix, metadata)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def _is_stock(self) -> bool:
        """Whether it is unmodified, so that its options alone would build it again."""
        return type(self) is STOCK[self._KIND] and _structure(self) == self._stock_structure

    def _describe_design(self) -> Description:
        attached = _attachments(self)
        return {
            "version": DESCRIPTION_VERSION,
            "kind": self._KIND,
            "custom": None if self._is_stock() else type(self).__name__,
            "attachments": [item for item in attached if item not in self._stock_attachments],
            "fixed": [uncompiled_key(k) for k, p in self.named_parameters() if not p.requires_grad],
            "observation_space": self._obs_spec.to_plain(),
            "action_space": self._action_spec.to_plain(),
            "options": self._options,
            "environment": self._env_record and without_texts(self._env_record),
            "inheritance": self._inheritance,
            "names": self._names,
            "first_weights": self._first_weights,
            "training": self.training,
        }

    def _restore_records(self, description: Description) -> None:
        """What a description says of the agent's past."""
        self._env_record = description.get("environment")
        self._inheritance = description.get("inheritance")
        self._first_weights = description.get("first_weights")
        self.names = description.get("names") or self.names

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Plain data, which a default `torch.load` accepts.

        A custom agent is pickled as usual, and so is one that is on its way to a child process.
        """
        if not self._is_stock() or get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        return rebuild_agent, (self._describe_design(), uncompiled_state(self, keep_vars=True))

    def __getstate__(self) -> dict[str, object]:
        record = self._env_record and without_texts(self._env_record)
        return {**super().__getstate__(), "_env_record": record}

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone


def uncompiled_state(agent: Agent, keep_vars: bool = False) -> dict[str, Tensor]:
    """`state_dict` without the prefixes of compiled parts."""
    return {uncompiled_key(k): v for k, v in agent.state_dict(keep_vars=keep_vars).items()}


def fix_weights(agent: Agent, names: list[str]) -> None:
    """These parameters do not learn, and all others do."""
    for name, parameter in agent.named_parameters():
        parameter.requires_grad_(uncompiled_key(name) not in names)


def restore_agent(agent: Agent, content: object) -> None:
    """Loads a file's content. A failure changes nothing."""
    (description, state), step_model = unpack(content), _step_model_of(content)
    if description is not None:
        _require_same_design(agent, description)
    names = {uncompiled_key(key): key for key in agent.state_dict()}
    state = {names.get(key, key): value for key, value in _without_parallel_prefix(state).items()}
    copy.deepcopy(agent).load_state_dict(state)  # a trial: torch could fail half way
    agent.load_state_dict(state)
    agent._restore_records(description or {})
    agent._set_step_model(step_model)


def _step_model_of(content: Any) -> StepModel | None:
    if isinstance(content, Agent):
        return content.step_model
    return step_model_in(content) if archive.is_ours(content) else None


def _fingerprint(network: nn.Module) -> list[float]:
    """Exact on every device, and changed by any training."""
    weights = [weight.detach() for weight in network.parameters()]
    return [
        float(weight.abs().max()) for weight in weights if weight.numel() and is_readable(weight)
    ]


def _prepare_load(
    agent: Agent, state: Mapping[str, object], prefix: str, metadata: dict[str, Any]
) -> None:
    """Checks the state before torch copies any of it."""
    if description := metadata.get(_METADATA_KEY):
        _require_same_design(agent, description)
    for name, child in agent.named_children():
        if isinstance(child, Normalizer):
            check_state(child, state, f"{prefix}{name}.")
    if description:
        agent._restore_records(description)


def _require_same_design(agent: Agent, description: Description) -> None:
    """Options such as the activation change the policy without changing any shape."""
    if description["kind"] != agent._KIND:
        raise ValueError(f"The state is for {description['kind']}, not for {agent._KIND}.")
    agent._require_fit(*_spaces(description))
    saved, own = description["options"], agent._options
    for name in {**saved, **own}:
        if saved.get(name) != own.get(name):
            raise ValueError(
                f"The state is for {name}={saved.get(name)!r}, but this agent has "
                f"{own.get(name)!r}. torchnorm.load builds the matching agent."
            )
    if description["custom"] and agent._is_stock():
        raise ValueError(_custom_complaint(description))
    _warn_about_missing(description["attachments"], agent)


def _attach_description(
    agent: Agent, state: object, prefix: str, metadata: dict[str, object]
) -> None:
    """In `state_dict`'s metadata, which `torch.save` keeps and which adds no entry."""
    if not torch.compiler.is_compiling():
        metadata[_METADATA_KEY] = agent._describe_design()


def _spaces(description: Description) -> tuple[Spec, Spec]:
    observation, action = description["observation_space"], description["action_space"]
    return Spec.from_plain(observation), Spec.from_plain(action)


def _custom_complaint(description: Description) -> str:
    return (
        f"It holds a subclassed or modified agent ({description['custom']}), which its options "
        "alone cannot rebuild. Build that agent and call agent.load(path), or pass it as agent=."
    )


def build_agent(description: Description, state: Mapping[str, Tensor]) -> Agent:
    """Builds the described agent, with this state."""
    if description["version"] != DESCRIPTION_VERSION:
        raise ValueError(f"The agent has format version {description['version']!r}. Upgrade.")
    if description["custom"]:
        raise ValueError(_custom_complaint(description))
    build: Any = STOCK[description["kind"]]
    with torch.inference_mode(False):
        with torch.device("meta"):  # draws no random numbers, and allocates nothing
            agent: Agent = build(*_spaces(description), **description["options"])
        agent.load_state_dict(OrderedDict(state), assign=True)
    fix_weights(agent, description["fixed"])
    _warn_about_missing(description["attachments"], agent)
    agent._restore_records(description)
    return agent.train(description["training"])


def unpack(content: Any) -> tuple[Description | None, Mapping[str, Tensor]]:
    """The description, if there is one, and the state in any of the three kinds of file."""
    if isinstance(content, Agent):
        return content._describe_design(), uncompiled_state(content)
    if archive.is_ours(content):
        return content["agent"]["description"], content["agent"]["state"]
    if not (content and isinstance(content, dict) and all(map(torch.is_tensor, content.values()))):
        raise ValueError(
            "it is neither a torchnorm agent nor a bare state_dict. If one is inside, take it out."
        )
    state = {uncompiled_key(key): value for key, value in content.items()}
    root, description = _parallel_prefix(state), None
    for path, notes in getattr(content, "_metadata", {}).items():
        if uncompiled_key(f"{path}.").lstrip(".") == root:
            description = notes.get(_METADATA_KEY, description)
    return description, state if description is None else _without_parallel_prefix(state)


def _parallel_prefix(state: Mapping[str, Tensor]) -> str:
    return _PARALLEL if all(key.startswith(_PARALLEL) for key in state) else ""


def _without_parallel_prefix(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    root = _parallel_prefix(state)
    return {key.removeprefix(root): value for key, value in state.items()}


def agent_content(agent: Agent) -> dict[str, object]:
    return {"description": agent._describe_design(), "state": uncompiled_state(agent)}


def agent_in(content: object) -> Agent:
    if isinstance(content, Agent):
        return content
    description, state = unpack(content)
    if description is None:
        raise ValueError(
            "it holds weights, and does not describe its network. Build the module and pass it "
            "as into=, or with --policy; `torchnorm inspect` shows what is inside."
        )
    agent = build_agent(description, state)
    agent._set_step_model(_step_model_of(content))
    return agent


def _structure(agent: nn.Module) -> list[str]:
    """Its layers. An agent whose structure has changed cannot be rebuilt from its options."""
    return [
        f"{uncompiled_key(name + '.')} {type(module)} {module.extra_repr()} "
        f"{[*module._parameters, *module._buffers]} {'forward' in vars(module)}"
        for name, module in agent.named_modules()
        if COMPILED_INNER not in module._modules
    ]


def _attachments(agent: nn.Module) -> list[str]:
    """Attributes and hooks. Most only label or watch an agent, so a file opens without them."""
    hooks = [
        f"a hook on {uncompiled_key(name + '.')[:-1] or 'the agent'}"
        for name, module in agent.named_modules()
        if has_forward_hooks(module)
    ]
    return [f"the attribute {name}" for name in vars(agent) if not name.startswith("_")] + hooks


def _warn_about_missing(saved: list[str], agent: nn.Module) -> None:
    present = _attachments(agent)
    if missing := [item for item in saved if item not in present]:
        warnings.warn(
            f"The saved agent had {', '.join(map(repr, missing[:5]))}, which no file holds. "
            "If that changed its actions, add it again.",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.cache
def _watch_for_wrappers() -> None:
    """Installs a process-wide hook, which lets `torch.compile(agent)` save and load as the agent.

    The wrapper handles `load_state_dict` and pickling itself, and nothing else can reach it.
    """

    def adapt(wrapper: nn.Module, name: str, child: object) -> None:
        if name == COMPILED_INNER and isinstance(child, Agent):
            before_load_state_dict(wrapper, functools.partial(_add_prefix, child))
            vars(wrapper)["__reduce_ex__"] = functools.partial(_reduce_wrapper, child)

    nn.modules.module.register_module_module_registration_hook(adapt)


def _add_prefix(
    agent: Agent, state: dict[str, object], prefix: str, metadata: dict[str, object], *_: object
) -> None:
    inside = f"{prefix}{COMPILED_INNER}."
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(inside)]:
        state[inside + key.removeprefix(prefix)] = state.pop(key)
    _prepare_load(agent, state, inside, metadata)


def _reduce_wrapper(agent: Agent, protocol: int) -> object:
    return agent.__reduce_ex__(protocol) if agent._is_stock() else (uncompiled, (agent,))
