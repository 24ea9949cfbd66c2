"""Turns the weights of SB3's policies into those of our agents."""

import dataclasses
import itertools
import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torchnorm.agents.encoders import Layout
from torchnorm.importers.weights import ByName, Layer, Recurrent, Weights, hidden_sizes, mlp_state

_CNN_LAYERS = {"cnn.0": 0, "cnn.2": 2, "cnn.4": 4, "linear.0": 7}  # SB3's names, and our places
_ACTOR_EXTRACTORS = ("actor.features_extractor", "pi_features_extractor", "features_extractor")
_ADAPTED = re.compile(r"((?:\w+\.)?\w*features_extractor)\.(obs_norm|reward_norm|extractor)\.(.*)")
_ACTOR_LAYERS = "mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"
_MAX_CRITICS = 100


@dataclasses.dataclass
class Converted:
    """`state` and `targets` have our names, and `options` are those that their shapes decide."""

    state: ByName
    options: dict[str, object]
    targets: ByName = dataclasses.field(default_factory=dict)


def split_off_normalizers(state: ByName) -> tuple[ByName, dict[str, ByName]]:
    """A `normalized` policy's state as the stock one's, and the states of its normalizers.

    Each extractor has the same normalizers.
    """
    stock: ByName = {}
    found: dict[str, ByName] = {"obs_norm": {}, "reward_norm": {}}
    for key, value in state.items():
        if (match := _ADAPTED.fullmatch(key)) is None:
            stock[key] = value
        elif match[2] == "extractor":
            stock[f"{match[1]}.{match[3]}"] = value
        elif match[1] in _ACTOR_EXTRACTORS or match[3] not in found[match[2]]:
            found[match[2]][match[3]] = value
    return stock, found


class PolicyWeights(Weights):
    """With the parts that only SB3's policies have."""

    def cnn_features(self, key: Hashable) -> int:
        """The width that the actor's CNN gives for this entry; 0 if it has none."""
        names = (f"{_extractor_of(owner, key)}.linear.0.bias" for owner in _ACTOR_EXTRACTORS)
        return next((len(self._left[name]) for name in names if name in self._left), 0)

    def take_encoder(self, extractor: str, layout: Layout) -> ByName:
        return {
            f"encoder.entries.{i}.layers.{place}.{part}": self.take(
                f"{_extractor_of(extractor, reading.key)}.{name}.{part}"
            )
            for i, reading in enumerate(layout)
            if reading.cnn_features
            for name, place in _CNN_LAYERS.items()
            for part in Layer._fields
        }

    def take_critics(self, owner: str) -> list[list[Layer]]:
        critics = (self.take_layers(f"{owner}.qf{i}") for i in range(_MAX_CRITICS))
        if not (found := list(itertools.takewhile(bool, critics))):
            raise ValueError(f"it lacks the weights {owner}.qf0.")
        return found


def _extractor_of(owner: str, key: Hashable) -> str:
    return owner if key is None else f"{owner}.extractors.{key}"


def _under(prefix: str, state: ByName) -> ByName:
    return {f"{prefix}.{name}": value for name, value in state.items()}


def _per_action(log_std: Tensor, actions: int) -> Tensor:
    """gSDE keeps a matrix with a row per feature. Without `full_std` all actions share a column."""
    return (log_std.mean(0) if log_std.ndim == 2 else log_std).expand(actions)


def convert_actor_critic(
    weights: PolicyWeights, layout: Layout, has_box_actions: bool
) -> Converted:
    """Our actor and critic share nothing, so each gets a copy of what SB3's share."""
    trunk = weights.take_layers("mlp_extractor.shared_net")
    shared = weights.take_encoder("features_extractor", layout)
    state: ByName = {}
    sizes, outputs = {}, {}
    for role, extractor, body, head in (
        ("actor", "pi_features_extractor", "mlp_extractor.policy_net", "action_net"),
        ("critic", "vf_features_extractor", "mlp_extractor.value_net", "value_net"),
    ):
        encoder = weights.take_encoder(extractor, layout) if weights.has(extractor) else shared
        layers = trunk + weights.take_layers(body) + weights.take_layers(head)
        state |= _under(role, encoder | mlp_state("layers", layers))
        sizes[role], outputs[role] = hidden_sizes(layers), len(layers[-1].bias)
    if has_box_actions:
        state["actions.log_std"] = _per_action(weights.take("log_std"), outputs["actor"])
    return Converted(state, {"hidden_sizes": sizes["actor"], "critic_sizes": sizes["critic"]})


def convert_recurrent(weights: PolicyWeights, layout: Layout, has_box_actions: bool) -> Converted:
    """The critic is left out."""
    encoder = weights.take_encoder(
        "pi_features_extractor" if weights.has("pi_features_extractor") else "features_extractor",
        layout,
    )
    layers = [layer for name in _ACTOR_LAYERS for layer in weights.take_layers(name)]
    if not (cells := weights.take_cells("lstm_actor")):
        raise ValueError("it lacks the weights lstm_actor.")
    network = Recurrent([], cells, None, layers)
    state, options = _under("actor", encoder) | network.state(), network.options()
    if has_box_actions:
        state["actions.log_std"] = _per_action(weights.take("log_std"), len(layers[-1].bias))
    weights.discard("features_extractor", "vf_features_extractor", "mlp_extractor.value_net")
    weights.discard("critic", "lstm_critic", "value_net")
    return Converted(state, options)


def convert_off_policy(
    weights: PolicyWeights, layout: Layout, kind: str, uses_sde: bool
) -> Converted:
    actor = weights.take_layers("actor.mu") if kind == "td3" else _gaussian_actor(weights, uses_sde)
    critics, target_critics = weights.take_critics("critic"), weights.take_critics("critic_target")
    options: dict[str, Any] = {
        "hidden_sizes": hidden_sizes(actor),
        "critic_sizes": hidden_sizes(critics[0]),
    }
    if kind == "tqc":
        options |= {"num_critics": len(critics), "num_quantiles": len(critics[0][-1].bias)}

    def actor_state(owner: str, layers: list[Layer]) -> ByName:
        encoder = weights.take_encoder(f"{owner}.features_extractor", layout)
        return _under("actor", encoder | mlp_state("layers", layers))

    def critic_state(owner: str, found: list[list[Layer]]) -> ByName:
        """Our SAC and TD3 have two critics. DDPG's one is copied, and both then learn alike."""
        state = weights.take_encoder(f"{owner}.features_extractor", layout)
        for i in range(options.get("num_critics", 2)):
            state |= mlp_state(f"heads.{i}", found[i % len(found)])
        return _under("critic", state)

    targets = critic_state("critic_target", target_critics)
    if kind == "td3":
        targets |= actor_state("actor_target", weights.take_layers("actor_target.mu"))
    state = actor_state("actor", actor) | critic_state("critic", critics)
    return Converted(state, options, targets)


def _gaussian_actor(weights: PolicyWeights, uses_sde: bool) -> list[Layer]:
    """Our last layer gives the means and the log standard deviations together."""
    body, (mean,) = weights.take_layers("actor.latent_pi"), weights.take_layers("actor.mu")
    if uses_sde:
        log_std = _per_action(weights.take("actor.log_std"), len(mean.bias))
        spread = Layer(torch.zeros_like(mean.weight), log_std)
    else:
        (spread,) = weights.take_layers("actor.log_std")
    last = Layer(torch.cat([mean.weight, spread.weight]), torch.cat([mean.bias, spread.bias]))
    return [*body, last]
