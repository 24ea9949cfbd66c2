"""How every agent acts: from raw observations, through its normalizer, to its networks."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm.agents.encoders import (
    Encoder,
    Layout,
    LayoutEncoder,
    Padding,
    channel_dims,
    checked_layout,
    layout_advice,
    layout_as_dicts,
)
from torchnorm.agents.networks import (
    Network,
    OwnNetworks,
    activation_name,
    as_batch,
    call,
    mlp,
    require_output,
)
from torchnorm.envs.source import action_array
from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.fusing.layers import through, through_child
from torchnorm.fusing.runners import LiveKernel
from torchnorm.normalizers.base import in_eval_mode
from torchnorm.normalizers.inputs import Observation, as_tensor, is_compiling, to_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.spaces import Spec, map_entries, pick, to_spec

Entries = dict[Hashable, bool]  # keys of an observation, and whether each is normalized
# Options that a file stores only if they were given.
_OPTIONAL = {"actor_keys", "critic_keys", "normalized_keys", "layout"}
_OPTIONAL |= {"action_bounds", "clip_actions", "clip_observations"}
_MAX_SPACE_SIZE = 1 << 24
_CACHES = "_output_kernels", "_action_kernel", "_finished_dtype"  # which no copy or file holds
_ARRAYS = Tensor, np.ndarray


# The rule for each argument of an agent that a file stores.
OPTIONS: dict[str, options.Rule] = {
    "hidden_sizes": options.layer_sizes,
    "critic_sizes": options.layer_sizes,
    "activation": activation_name,
    "normalize_obs": options.flag,
    "normalize_reward": options.flag,
    "actor_keys": options.keys,
    "critic_keys": options.keys,
    "layout": options.or_none(layout_as_dicts),
    "action_mapping": options.one_of("scale", "clip", "tanh"),
    "normalize_value": options.flag,
    "normalized_keys": options.keys,
    "clip_actions": options.or_none(options.positive),
    "clip_observations": options.or_none(options.positive),
    "clip_mean": options.or_none(options.number),
    "action_bounds": options.bounds,
    "num_critics": functools.partial(options.count, high=100),
    "num_quantiles": options.count,
    "rnn_type": options.one_of("lstm", "gru"),
    "rnn_size": options.count,
    "rnn_layers": functools.partial(options.count, high=100),
    "sizes_before": options.layer_sizes,
    **dict.fromkeys(("layer_norm", "concat_input", "concat_output"), options.flag),
    "state_dependent_std": options.flag,
}


def _checked_options(arguments: Mapping[str, object]) -> dict[str, Any]:
    given = {name: arguments[name] for name in OPTIONS if name in arguments}
    if given.get("critic_sizes", ()) is None:
        given["critic_sizes"] = given["hidden_sizes"] = options.layer_sizes(
            "hidden_sizes", given["hidden_sizes"]
        )
    checked = {name: OPTIONS[name](name, value) for name, value in given.items()}
    return {k: v for k, v in checked.items() if v is not None or k not in _OPTIONAL}


class ActorCritic(nn.Module):
    """The part of an agent that acts. `Agent` adds saving and loading."""

    actor: nn.Module
    critic: nn.Module
    # A scripted agent only acts. TorchScript follows `forward.__wrapped__` to `_scripted_forward`,
    # so the usual `forward` needs no branch for it.
    __jit_ignored_attributes__: ClassVar[list[str]] = [
        *("critic", "reward_norm", "value_norm"),
        *("_step_models", "_names", "_first_weights", *_CACHES),
    ]
    __jit_unused_properties__: ClassVar[list[str]] = [
        *("_actor_spec", "_critic_spec", "_stacked_frames", "names", "step_model"),
    ]
    # Defaults for agents that release 1 pickled.
    _actor_entries: Entries | None = None
    _critic_entries: Entries | None = None
    _has_own_networks = False
    _layout: Layout | None = None
    _padding: Padding | None = None
    _largest_raw: float | None = None

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        # The arguments except spaces, gamma and the user's networks.
        self._options = chosen = _checked_options(arguments)
        self._obs_spec = self._used(arguments["observation_space"])
        self._action_spec = to_spec(arguments["action_space"])
        for _, leaf in self._obs_spec.leaves() + self._action_spec.leaves():
            if leaf.size > _MAX_SPACE_SIZE:
                raise ValueError(f"A space may have {_MAX_SPACE_SIZE} elements, got {leaf.shape}.")
        self._layout = checked_layout(chosen, self._obs_spec)
        self._largest_raw = chosen.get("clip_observations")
        self.obs_norm = self._new_obs_norm() if chosen["normalize_obs"] else None
        self.reward_norm = (
            RewardNorm(arguments["gamma"]) if chosen.get("normalize_reward") else None
        )
        self._route_entries()

    def _route_entries(self) -> None:
        self._padding = None
        if self._layout and self._stacked_frames > 1 and self.obs_norm is not None:
            self._padding = Padding(self._obs_spec, self._layout)
        self._actor_entries = self._entries(self._options.get("actor_keys"))
        self._critic_entries = self._entries(self._options.get("critic_keys"))

    def _take_inputs(self, obs_spec: Spec, chosen: dict[str, object]) -> None:
        """Another observation and options. `remap` sees to statistics and weights."""
        self._obs_spec, self._options = obs_spec, chosen
        self._layout = checked_layout(chosen, obs_spec)
        self._route_entries()
        for role in "actor", "critic":
            encoder = getattr(getattr(self, role, None), "encoder", None)
            if isinstance(encoder, Encoder):
                encoder.take_vectors(self._spec_of(role))
            elif isinstance(encoder, LayoutEncoder) and self._layout:
                encoder.take_layout(obs_spec, self._layout)

    def _new_obs_norm(self) -> ObsNorm | None:
        spec = self._obs_spec
        if self._layout is None:
            has_box = any(leaf.kind == "Box" for _, leaf in spec.leaves())
            chosen = self._options.get("normalized_keys")
            dims = channel_dims(_chosen_entries(spec, chosen, "normalized_keys"))
            return ObsNorm(spec, keys=chosen, channel_dim=dims) if has_box else None
        keys = [reading.key for reading in self._layout if reading.normalized]
        return ObsNorm(spec, keys=keys if spec.is_nested else None) if keys else None

    def _used(self, observation_space: object) -> Spec:
        keys = self._options.get("actor_keys"), self._options.get("critic_keys")
        return _used_entries(to_spec(observation_space), *keys)

    def _entries(self, keys: Collection[Hashable] | None) -> Entries | None:
        if keys is None:
            return None
        normalized = [] if self.obs_norm is None else self.obs_norm._entry_keys()
        return {key: key in normalized for key, _ in _chosen_entries(self._obs_spec, keys).entries}

    def _network(
        self, own: OwnNetworks, role: str, hidden: Sequence[int], outputs: int
    ) -> nn.Module:
        spec, given = self._spec_of(role), getattr(own, role)
        if given is not None:
            require_output(role, given, spec, outputs)
            return given
        encoder, width = self._new_encoder(own, spec)
        return Network(encoder, mlp(width, hidden, outputs, self._options["activation"]))

    def _new_encoder(self, own: OwnNetworks, spec: Spec) -> tuple[nn.Module, int]:
        """A new encoder, and the width of its output."""
        if own.encoder is not None:
            encoder = copy.deepcopy(own.encoder)
            return encoder, require_output("encoder", encoder, spec, None)
        stock: Encoder | LayoutEncoder
        if self._layout is None:
            stock = Encoder(spec, self.obs_norm is not None)
        else:
            stock = LayoutEncoder(spec, self._layout)
        return stock, stock.out_features

    def _spec_of(self, role: str, whole: Spec | None = None) -> Spec:
        name = f"{role}_keys"
        return _chosen_entries(whole or self._obs_spec, self._options.get(name), name)

    @property
    def _actor_spec(self) -> Spec:
        return self._spec_of("actor")

    @property
    def _critic_spec(self) -> Spec:
        return self._spec_of("critic")

    @property
    def _stacked_frames(self) -> int:
        """How many observations an imported agent takes side by side."""
        return self._layout[0].frames if self._layout else 1

    def _normalized(self, obs: Observation, entries: Entries | None = None) -> Any:
        """`obs` normalized: all of it, or only these entries."""
        norm: Any = self._modules.get("obs_norm")
        if entries is not None and len(entries) == 1 and isinstance(obs, _ARRAYS):
            obs = dict.fromkeys(entries, obs)  # a robot has only the actor's one entry
        if self._largest_raw is not None:
            obs = self._clipped(obs, entries)
        if self._padding is not None:
            return self._padding.restore(obs, call(norm, obs))
        if entries is None:
            return obs if norm is None else call(norm, obs)
        return {
            key: call(norm[key], pick(obs, (key,))) if is_normalized else pick(obs, (key,))
            for key, is_normalized in entries.items()
        }

    def _clipped(self, obs: Observation, entries: Entries | None = None) -> Any:
        """Raw `obs`, or these entries of it, within `clip_observations`."""
        if (limit := self._largest_raw) is None:
            return obs
        spec, device = _chosen_entries(self._obs_spec, entries), self._device()
        return map_entries(lambda entry: as_tensor(entry, device).clamp(-limit, limit), obs, spec)

    def _network_inputs(self, obs: Observation) -> tuple[Any, Any]:
        """What the actor and the critic take, from a raw batch of tensors."""
        both = self._normalized(obs)
        if self._has_own_networks:
            both = as_batch(both, self._obs_spec, self._device())[0]
        actor, critic = (
            both if entries is None else {key: both[key] for key in entries}
            for entries in (self._actor_entries, self._critic_entries)
        )
        return actor, critic

    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _run(self, role: str, normalized: Any) -> Tensor:
        network: Any = self._modules[role]
        if not self._has_own_networks:
            return call(network, normalized)
        batch, leading = as_batch(normalized, self._spec_of(role), self._device())
        output: Tensor = network(batch)
        return output.reshape(*leading, output.shape[-1])

    def _actor_output(self, obs: Observation) -> Tensor:
        """From raw observations, of which it needs only the actor's keys."""
        return self._run("actor", self._normalized(obs, self._actor_entries))

    def _quick_actor_output(self, obs: Observation) -> Tensor:
        """`_actor_output` in eval mode and without gradients: by the kernel, if it can."""
        output = self._output_by_kernel("actor", obs)
        return self._actor_output(obs) if output is None else output

    def _output_by_kernel(self, role: str, obs: Observation) -> Tensor | None:
        """The actor's or the critic's output for raw `obs`; None without a kernel."""
        output = None if is_compiling() else self._output_kernels[role].run(obs)
        return None if output is None else to_tensor(output)

    def _acts_by_kernel(self) -> bool:
        """Whether `_quick_actor_output` would take the kernel now."""
        return self._output_kernels["actor"].read_module() is not None

    def _quick_action(self, obs: Observation) -> Tensor:
        """`forward` in eval mode and without gradients: by the kernel, if it can."""
        action = None if is_compiling() else self._action_kernel.run(obs)
        return call(self, obs) if action is None else to_tensor(action)

    @functools.cached_property
    def _output_kernels(self) -> dict[str, LiveKernel]:
        return {
            role: LiveKernel(self, functools.partial(self._chain_to, role), only_kernel=True)
            for role in ("actor", "critic")
        }

    @functools.cached_property
    def _action_kernel(self) -> LiveKernel:
        return LiveKernel(self, functools.partial(through, self), only_kernel=True)

    @functools.cached_property
    def _finished_dtype(self) -> np.dtype | None:
        """An action of this dtype is as the environment takes it."""
        return np.dtype("float32") if self._action_spec.dtype == "float32" else None

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in super().__getstate__().items() if name not in _CACHES
        }

    def _extend_chain(self, chain: Chain) -> Chain:
        return through_child(self, "actions", self._chain_to("actor", chain))

    def _chain_to(self, role: str, chain: Chain) -> Chain:
        """Adds all from the raw observation to the actor's or the critic's output."""
        reader = chain.reader
        reader.attribute(self, "_obs_spec")  # which is replaced with all that follows from it
        if not type(self).__module__.startswith("torchnorm.") or self._padding is not None:
            raise CannotFuse("it is a subclass, or takes a stack of frames")
        if chain.is_whole_observation:
            reader.takes_bare_entry = len(self._options.get(f"{role}_keys", ())) == 1
        if chain.shape is None:
            chain = dataclasses.replace(chain, space=self._spec_of(role))
        if self._largest_raw is not None:
            chain = chain.limited(self._largest_raw)
        return through_child(self, role, through_child(self, "obs_norm", chain))

    def __prepare_scriptable__(self) -> "ActorCritic":
        spec = self._obs_spec
        is_prepared = self._layout is not None or self._largest_raw is not None
        if spec.kind != "Box" or len(spec.shape) != 1 or is_prepared:
            raise TypeError(
                f"torch.jit.script takes an agent whose observation is one vector, not {spec}, a "
                "stack of frames or a clipped one. For TorchScript, use "
                'torchnorm.export(agent, "policy.pt").'
            )
        return self

    def _scripted_output(self, obs: Tensor) -> Tensor:
        if self.obs_norm is not None:
            obs = self.obs_norm(obs)
        output = self.actor(obs.float().reshape(-1, obs.size(-1)))
        return output.reshape(list(obs.shape[:-1]) + [output.size(-1)])  # noqa: RUF005

    def _sample_action(self, obs: Observation) -> Tensor:
        raise NotImplementedError

    def act(self, obs: Observation, deterministic: bool = True) -> Any:
        """The action to pass to `env.step`, as NumPy in the action space's dtype. Nothing learns.

        Your own networks run in eval mode for this call.

        Args:
            obs: One raw observation, or a batch.
            deterministic: If false, the action is sampled. TD3 adds Gaussian noise instead.
        """
        if deterministic is not True:
            deterministic = options.flag("deterministic", deterministic)
        action = self._action_kernel.run(obs) if deterministic and not is_compiling() else None
        if action is None:
            action = self._act_in_torch(obs, deterministic)
        elif action.dtype is self._finished_dtype:
            return action
        return self._for_the_env(action)

    def _for_the_env(self, action: Tensor | np.ndarray) -> Any:
        array = action_array(action, spec := self._action_spec)
        return array if spec.shape or spec.kind == "Box" else array[()]

    def _act_in_torch(self, obs: Observation, deterministic: bool) -> Tensor:
        if self._has_own_networks and self.training:
            with in_eval_mode(self):
                return self._act_in_torch(obs, deterministic)
        with torch.inference_mode():
            return call(self, obs) if deterministic else self._sample_action(obs)

    def _require_fit(self, obs_spec: Spec, action_spec: Spec, actor_only: bool = False) -> None:
        """Raises unless the spaces fit. Entries that it does not see may differ."""
        if actor_only:
            mine = self._actor_spec
            obs_spec = _chosen_entries(obs_spec, self._options.get("actor_keys"), "actor_keys")
        else:
            mine, obs_spec = self._obs_spec, self._used(obs_spec)
        # Imported actions have no bounds, and a library's wrapper may give a simulator some.
        is_unbounded = np.isinf(self._action_spec.bounds()).all()
        needs_bounds = not (is_unbounded and self._options.get("action_mapping") == "clip")
        for name, own, given in (
            ("observation", mine, obs_spec),
            ("action", self._action_spec, action_spec),
        ):
            if not own.fits(given, bounds=name == "action" and needs_bounds):
                raise ValueError(
                    f"The agent's {name} space is {own}, which does not fit {given}."
                    + (layout_advice(self._layout, own) if name == "observation" else "")
                )


def _chosen_entries(spec: Spec, keys: Collection[Hashable] | None, name: str = "keys") -> Spec:
    """`spec` with only these keys. None stands for all."""
    if keys is None:
        return spec
    present = [key for key, _ in spec.entries]
    if spec.kind != "Dict" or not set(keys) <= set(present):
        found = f"has the keys {present}" if spec.kind == "Dict" else f"is {spec}"
        raise ValueError(f"{name}={list(keys)} does not fit the observation space, which {found}.")
    return Spec("Dict", entries=tuple(entry for entry in spec.entries if entry[0] in keys))


def _used_entries(
    spec: Spec, actor_keys: Collection[Hashable] | None, critic_keys: Collection[Hashable] | None
) -> Spec:
    _chosen_entries(spec, actor_keys, "actor_keys")
    _chosen_entries(spec, critic_keys, "critic_keys")
    if actor_keys is None or critic_keys is None:
        return spec
    return _chosen_entries(spec, [*actor_keys, *critic_keys])
