"""How every agent is described, saved and loaded whole."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, SupportsIndex, TypeVar

import torch
from torch import Tensor

from torchnorm import files
from torchnorm.agents import _changes
from torchnorm.agents._compiled import INNER, uncompiled_key, watch_for_wrappers
from torchnorm.agents._networks import OwnNetworks
from torchnorm.agents._policy import Policy
from torchnorm.files import archive
from torchnorm.load_checks import check_state
from torchnorm.normalizer import Normalizer
from torchnorm.spaces import Spec

Self = TypeVar("Self", bound="Agent")
Description = dict[str, Any]

STOCK: dict[str, type["Agent"]] = {}  # the built-in agents, by their `_KIND`
DESCRIPTION_VERSION = 1
_METADATA_KEY = "torchnorm_agent"
_PARALLEL = "module."  # what DistributedDataParallel and DataParallel put before each key


class Agent(Policy):
    """`agent(obs)` takes raw observations and gives the deterministic action, ready to use."""

    _KIND: ClassVar[str]
    _inheritance: dict[str, Any] | None = None  # for agents that release 1 pickled

    def __init__(
        self, observation_space: Any, action_space: Any, gamma: float, options: dict[str, Any]
    ) -> None:
        super().__init__(observation_space, action_space, gamma, options)
        self._env_record: dict[str, Any] | None = None
        self._register_state_dict_hook(_attach_description)
        self._stock_structure: list[str] = []
        self._stock_attachments: list[str] = []
        watch_for_wrappers(Agent)

    def _finish(self, own: OwnNetworks) -> None:
        """The last step of a constructor. Records the layers, so that later changes are noticed."""
        if None not in own:
            raise ValueError(
                "encoder= is for the built-in actor and critic, but both are replaced. "
                "Leave it out."
            )
        self._has_own_networks = any(network is not None for network in own)
        self._stock_structure = [] if self._has_own_networks else _changes.structure(self)
        self._stock_attachments = _changes.attachments(self)

    @property
    def env_record(self) -> dict[str, Any] | None:
        """Internal. The environment that it was last trained on."""
        return self._env_record

    @env_record.setter
    def env_record(self, record: dict[str, Any] | None) -> None:
        self._env_record = record

    @property
    def inheritance(self) -> dict[str, Any] | None:
        """Internal. What an importer found for the next trainer to start from, as plain data.

        It may hold `hyperparameters`, SAC's `log_alpha`, and `targets`: the weights of the target
        networks, under keys that start with `actor.` and `critic.`.
        """
        return self._inheritance

    @inheritance.setter
    def inheritance(self, found: dict[str, Any] | None) -> None:
        self._inheritance = found

    def load(self: Self, path: files.FilePath) -> Self:
        """Load the file at `path` into this agent, and return it. A failure changes nothing."""
        content = archive.read(path)
        with files.blaming(path):
            self.restore_from(*unpack(content))
        return self

    def restore_from(self, description: Description | None, state: Mapping[str, Tensor]) -> None:
        """Internal."""
        if description is not None:
            self._require_same_design(description)
        names = {uncompiled_key(key): key for key in self.state_dict()}
        state = {names.get(key, key): value for key, value in _without_root(state).items()}
        copy.deepcopy(self).load_state_dict(state)  # a trial: torch could fail half way
        self.load_state_dict(state)
        self.restore_records(description or {})

    def restore_records(self, description: Description) -> None:
        """Internal. Takes over the recorded environment, and what an importer found."""
        self._env_record = description.get("environment")
        self._inheritance = description.get("inheritance")

    def _require_same_design(self, description: Description) -> None:
        """Options such as the activation change the policy without changing any shape."""
        if description["kind"] != self._KIND:
            raise ValueError(f"The state is for {description['kind']}, not for {self._KIND}.")
        self.require_fit(*_spaces(description))
        for name in {**description["options"], **self._options}:
            if (value := description["options"].get(name)) != self._options.get(name):
                raise ValueError(
                    f"The state is for {name}={value!r}, but this agent has "
                    f"{self._options.get(name)!r}. torchnorm.load builds the matching agent."
                )
        if description["custom"] and self.is_stock():
            raise ValueError(_custom_complaint(description))
        _changes.warn_about_missing(description["attachments"], self)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        compiled = f"{prefix}{INNER}."
        for key in [key for key in state_dict if key.startswith(compiled)]:
            state_dict[prefix + key.removeprefix(compiled)] = state_dict.pop(key)
        self.prepare_load(state_dict, prefix, metadata)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def prepare_load(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Internal. Checks the state before torch copies any of it."""
        if description := metadata.get(_METADATA_KEY):
            self._require_same_design(description)
        for name, child in self.named_children():
            if isinstance(child, Normalizer):
                check_state(child, state_dict, f"{prefix}{name}.")
        if description:
            self.restore_records(description)

    def is_stock(self) -> bool:
        """Internal. Whether it is unmodified, so that its options alone would build it again."""
        return type(self) is STOCK[self._KIND] and _changes.structure(self) == self._stock_structure

    def describe_design(self) -> Description:
        """Internal."""
        attached = _changes.attachments(self)
        return {
            "version": DESCRIPTION_VERSION,
            "kind": self._KIND,
            "custom": None if self.is_stock() else type(self).__name__,
            "attachments": [item for item in attached if item not in self._stock_attachments],
            "fixed": [uncompiled_key(k) for k, p in self.named_parameters() if not p.requires_grad],
            "observation_space": self._obs_spec.to_plain(),
            "action_space": self._action_spec.to_plain(),
            "options": self._options,
            "environment": self._env_record,
            "inheritance": self._inheritance,
            "training": self.training,
        }

    def uncompiled_state(self, keep_vars: bool = False) -> dict[str, Tensor]:
        """Internal. `state_dict` without the prefixes of compiled parts."""
        return {uncompiled_key(k): v for k, v in self.state_dict(keep_vars=keep_vars).items()}

    def fix_weights(self, names: list[str]) -> None:
        """Internal. These parameters do not learn, and all others do."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(uncompiled_key(name) not in names)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Plain data, which a default `torch.load` accepts.

        A custom agent is pickled as usual, and so is one that is on its way to a child process.
        """
        if not self.is_stock() or get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        return rebuild_agent, (self.describe_design(), self.uncompiled_state(keep_vars=True))

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone


def _attach_description(agent: Agent, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """In `state_dict`'s metadata, which `torch.save` keeps and which adds no entry."""
    if not torch.compiler.is_compiling():
        metadata[_METADATA_KEY] = agent.describe_design()


def _spaces(description: Description) -> tuple[Spec, Spec]:
    observation, action = description["observation_space"], description["action_space"]
    return Spec.from_plain(observation), Spec.from_plain(action)


def _custom_complaint(description: Description) -> str:
    return (
        f"It holds a subclassed or modified agent ({description['custom']}), which its options "
        "alone cannot rebuild. Build that agent and call agent.load(path), or pass it as agent=."
    )


def rebuild_agent(description: Description, state: Mapping[str, Tensor]) -> Agent:
    """Files name this function, as `torchnorm.agents._base.rebuild_agent`: it may never move."""
    if description["version"] != DESCRIPTION_VERSION:
        raise ValueError(f"The agent has format version {description['version']!r}. Upgrade.")
    if description["custom"]:
        raise ValueError(_custom_complaint(description))
    build: Any = STOCK[description["kind"]]
    with torch.inference_mode(False):
        with torch.device("meta"):  # draws no random numbers, and allocates nothing
            agent: Agent = build(*_spaces(description), **description["options"])
        agent.load_state_dict(OrderedDict(state), assign=True)
    agent.fix_weights(description["fixed"])
    _changes.warn_about_missing(description["attachments"], agent)
    agent.restore_records(description)
    return agent.train(description["training"])


def unpack(content: Any) -> tuple[Description | None, Mapping[str, Tensor]]:
    """The description, if there is one, and the state in any of the three kinds of file."""
    if isinstance(content, Agent):
        return content.describe_design(), content.uncompiled_state()
    if archive.is_ours(content):
        return content["agent"]["description"], content["agent"]["state"]
    if not (content and isinstance(content, dict) and all(map(torch.is_tensor, content.values()))):
        raise ValueError(
            "it is neither a torchnorm agent nor a bare state_dict. If one is inside, take it out."
        )
    state = {uncompiled_key(key): value for key, value in content.items()}
    root, description = _root_of(state), None
    for path, notes in getattr(content, "_metadata", {}).items():
        if uncompiled_key(f"{path}.").lstrip(".") == root:
            description = notes.get(_METADATA_KEY, description)
    return description, state if description is None else _without_root(state)


def _root_of(state: Mapping[str, Tensor]) -> str:
    return _PARALLEL if all(key.startswith(_PARALLEL) for key in state) else ""


def _without_root(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    root = _root_of(state)
    return {key.removeprefix(root): value for key, value in state.items()}


torch.serialization.add_safe_globals([rebuild_agent])
