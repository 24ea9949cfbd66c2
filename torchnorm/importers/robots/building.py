"""Builds one agent from the networks that any of the three libraries has saved."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchnorm import options
from torchnorm.agents import PPOAgent, RecurrentAgent
from torchnorm.agents.base import Agent
from torchnorm.features import Names, feature_names
from torchnorm.importers.weights import ByName, Layer, Recurrent, hidden_sizes, mlp_state
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import centre_and_divisor
from torchnorm.spaces import to_spec

Sizes = Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Mlp:
    """It takes `groups` side by side, normalized by `norm`."""

    groups: tuple[str, ...]
    layers: list[Layer]
    norm: ObsNorm | None

    def __post_init__(self) -> None:
        if not self.layers:
            raise ValueError("it lacks the weights of its actor or its critic.")
        if not self.groups or len(set(self.groups)) < len(self.groups):
            raise ValueError(f"its config must name each group once, but has {self.groups}.")
        if not all(w.ndim == 2 and b.shape == w.shape[:1] for w, b in self.layers) or any(
            after.weight.shape[1] != len(before.bias)
            for before, after in itertools.pairwise(self.layers)
        ):
            raise ValueError("its weights are not those of linear layers that follow each other.")
        if self.norm is not None and self.norm.running_mean.shape != (self.inputs,):
            raise ValueError(f"its statistics, {self.norm}, do not fit {self.inputs} inputs.")

    @property
    def inputs(self) -> int:
        return self.layers[0].weight.shape[1]

    def places(self, sizes: Sizes) -> dict[str, slice]:
        ends = itertools.accumulate(sizes[group] for group in self.groups)
        return {g: slice(end - sizes[g], end) for g, end in zip(self.groups, ends, strict=True)}

    def columns(self, sizes: Sizes) -> Tensor:
        """Its inputs in an agent's order, where groups are sorted."""
        places, every = self.places(sizes), torch.arange(self.inputs)
        ordered = to_spec({group: sizes[group] for group in self.groups}).entries
        return torch.cat([every[places[str(group)]] for group, _ in ordered])


def _scaled_output(mlp: Mlp, factor: Tensor | float, offset: Tensor | float = 0.0) -> Mlp:
    weight, bias = mlp.layers[-1]
    last = Layer(weight * factor, bias * factor + offset)
    return dataclasses.replace(mlp, layers=[*mlp.layers[:-1], last])


def in_raw_values(critic: Mlp, value_norm: ObsNorm | None, reward_scale: float | None) -> Mlp:
    """For a critic that predicts normalized values of scaled rewards."""
    if value_norm is not None:
        centre, divisor = centre_and_divisor(value_norm)
        critic = _scaled_output(critic, divisor, centre)
    return _scaled_output(critic, 1 / (reward_scale or 1))


def group_sizes(actor: Mlp, critic: Mlp, given: Sizes | None, names: Names | None) -> Sizes:
    """A checkpoint has only the sum for each network, which is enough where one is unknown."""
    groups = dict.fromkeys(actor.groups + critic.groups)
    sizes = {group: len(found) for group in groups if (found := feature_names(names, (group,)))}
    if surplus := (given or {}).keys() - groups.keys():
        raise ValueError(f"it has no group {min(surplus)!r}. It has {list(groups)}.")
    sizes |= {group: options.count("group_sizes", n) for group, n in (given or {}).items()}
    for mlp in (actor, critic, actor):
        if len(unknown := [group for group in mlp.groups if group not in sizes]) == 1:
            sizes[unknown[0]] = mlp.inputs - sum(sizes.get(group, 0) for group in mlp.groups)
    if unknown := [group for group in groups if group not in sizes]:
        raise ValueError(
            f"it does not record the sizes of the groups {unknown}. Give them as "
            f"group_sizes={{{unknown[0]!r}: ...}} or --group-sizes, or give names=."
        )
    for mlp in (actor, critic):
        own = {group: sizes[group] for group in mlp.groups}
        if sum(own.values()) != mlp.inputs or min(own.values()) < 1:
            raise ValueError(f"one of its networks has {mlp.inputs} inputs, not the groups {own}.")
    return sizes


def build_agent(
    actor: Mlp,
    critic: Mlp | None,
    log_std: Tensor,
    sizes: Sizes,
    names: Names | None,
    **chosen: Any,
) -> PPOAgent:
    """`chosen` are further arguments of the agent. Without a critic, it gets an untrained one."""
    actions, has_critic, critic = len(actor.layers[-1].bias), critic is not None, critic or actor
    if log_std.shape != (actions,) or (has_critic and len(critic.layers[-1].bias) != 1):
        raise ValueError("its outputs are not one mean for each action, and one value.")
    # An agent normalizes each group in one way. Where the networks differ, that is the actor's.
    owners = {group: mlp for mlp in (critic, actor) for group in mlp.groups}
    normalized = [group for group, mlp in owners.items() if mlp.norm is not None]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for a new critic
        agent = PPOAgent(
            sizes,
            actions,
            hidden_sizes=hidden_sizes(actor.layers),
            critic_sizes=hidden_sizes(critic.layers),
            action_mapping="clip",
            normalize_obs=bool(normalized),
            normalize_reward=False,
            actor_keys=actor.groups,
            critic_keys=critic.groups,
            normalized_keys=normalized if 0 < len(normalized) < len(owners) else None,
            **chosen,
        )
    for group in normalized:
        _copy_statistics(owners[group], group, sizes, agent)
    weights = {"actions.log_std": log_std}
    networks = {"critic": _critic_for_actors_statistics(actor, critic, sizes)} if has_critic else {}
    for role, mlp in {"actor": actor, **networks}.items():
        first = mlp.layers[0]._replace(weight=mlp.layers[0].weight[:, mlp.columns(sizes)])
        weights |= mlp_state(f"{role}.layers", [first, *mlp.layers[1:]])
    _copy_weights(weights, agent)
    agent.names = names
    return agent


def build_recurrent_agent(
    network: Recurrent,
    inputs: Mlp,
    log_std: Tensor,
    sizes: Sizes,
    names: Names | None,
    **chosen: Any,
) -> RecurrentAgent:
    """`inputs` is the network's first layer, with the groups that it takes and their statistics."""
    chosen |= network.options() | {"actor_keys": inputs.groups, "action_mapping": "clip"}
    build = functools.partial(
        RecurrentAgent, sizes, len(log_std), normalize_obs=inputs.norm is not None, **chosen
    )
    weights = network.state() | {"actions.log_std": log_std}
    with torch.device("meta"):  # so that damaged shapes allocate nothing
        wanted = {name: weight.shape for name, weight in build().named_parameters()}
    if wanted != {name: weight.shape for name, weight in weights.items()}:
        raise ValueError("its weights are not those of layers that follow each other.")
    with torch.random.fork_rng(devices=[]):
        agent = build()
    for group in inputs.groups if inputs.norm is not None else ():
        _copy_statistics(inputs, group, sizes, agent)
    _copy_weights(weights, agent)
    for layer, start in agent.actor.input_layers():
        weight = layer.weight.detach()[:, start : start + inputs.inputs]
        weight.copy_(weight[:, inputs.columns(sizes)])
    agent.names = names
    return agent


def _copy_statistics(source: Mlp, group: str, sizes: Sizes, agent: Agent) -> None:
    assert agent.obs_norm is not None and source.norm is not None
    place = source.places(sizes)[group]
    state = {k: v if k == "settings" else v[place] for k, v in source.norm.state_dict().items()}
    agent.obs_norm[group].load_state_dict(state)


def _copy_weights(weights: ByName, agent: Agent) -> None:
    for name, weight in weights.items():
        if not agent.get_parameter(name).detach().copy_(weight).isfinite().all():
            raise ValueError(f"its weights for {name} hold NaN or infinity.")


def _formula(mlp: Mlp) -> tuple[Tensor, Tensor]:
    blank = torch.zeros(mlp.inputs, dtype=torch.float64)
    return (blank, blank + 1) if mlp.norm is None else centre_and_divisor(mlp.norm)


def _critic_for_actors_statistics(actor: Mlp, critic: Mlp, sizes: Sizes) -> Mlp:
    """The critic, for input whose shared groups are normalized as the actor's are."""
    weight, bias = (values.double().clone() for values in critic.layers[0])
    (centre, divisor), (own_centre, own_divisor) = _formula(actor), _formula(critic)
    places = actor.places(sizes)
    for group, own in critic.places(sizes).items():
        if (theirs := places.get(group)) is not None:
            bias += weight[:, own] @ ((centre[theirs] - own_centre[own]) / own_divisor[own])
            weight[:, own] *= divisor[theirs] / own_divisor[own]
    return dataclasses.replace(critic, layers=[Layer(weight, bias), *critic.layers[1:]])
