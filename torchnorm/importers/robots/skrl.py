"""The checkpoints of skrl, whose models its `Runner` has built from a config."""

from torchnorm import files
from torchnorm.agents import PPOAgent
from torchnorm.features import Names
from torchnorm.importers.robots import building
from torchnorm.importers.robots.building import Mlp
from torchnorm.importers.robots.runs import Config, GivenConfig, Run, one_activation, opened_run
from torchnorm.importers.state_dicts import Unsaved
from torchnorm.importers.weights import Weights, hidden_sizes
from torchnorm.normalizers.obs import ObsNorm

_ACTIVATIONS = "elu", "leaky_relu", "relu", "selu", "sigmoid", "softplus", "tanh"
_OBSERVATIONS, _STATES = "OBSERVATIONS", "STATES"


def agent_from_skrl(
    path: files.FilePath,
    config: GivenConfig = None,
    *,
    activation: str | None = None,
    names: Names | None = None,
) -> PPOAgent:
    """Import a feed-forward Gaussian policy of skrl as an agent that gives its mean actions.

    Its observation is a dict with the group `policy`, and `critic` if the value has states of its
    own. No code in the files is run.

    Args:
        path: A checkpoint, such as `checkpoints/best_agent.pt`.
        config: The config of skrl's `Runner`, as a file or a dict. By default the run's
            `params/agent.yaml`.
        activation: Must be the config's, if it is given.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    with opened_run("skrl", path, config) as run:
        settings = run.config
        if not any(".log_std_parameter" in key for key in run.tensors("policy")) or not _containers(
            run, "policy"
        ):
            raise ValueError(
                "its policy is not a Gaussian MLP that skrl's Runner has built. Build that class "
                "yourself; importers.from_state_dict reads its statistics."
            )
        run.require_config()
        is_separate = settings.choice("models.separate", [True, False], True)
        weights = run.weights("policy", "value") if is_separate else run.weights("policy")
        settings.choice("models.policy.class", ["GaussianMixin"])
        for key in ("clip_actions", "clip_mean_actions"):  # to bounds that no file records
            settings.choice(f"models.policy.{key}", [False], False)
        settings.choice("models.policy.output", ["ACTIONS"])
        settings.choice("models.value.output", ["ONE"])
        activation = one_activation(
            [_activation(settings, "policy", _ACTIVATIONS)], activation, _ACTIVATIONS
        )
        if is_separate:
            _activation(settings, "value", (activation,))
            actor, critic = (_network(run, weights, role) for role in ("policy", "value"))
        else:
            trunk = _network(run, weights, "policy", has_head=False)
            actor, critic = (
                Mlp(trunk.groups, trunk.layers + weights.take_layers(head), trunk.norm)
                for head in ("policy.policy_layer", "policy.value_layer")
            )
        log_std = weights.take("policy.log_std_parameter")
        weights.require_all_used()
        if settings.get("models.policy.clip_log_std", True):
            keys = (f"models.policy.{end}_log_std" for end in ("min", "max"))
            log_std = log_std.clamp(*map(float, map(settings.get, keys, (-20, 2))))
        scale = settings.limit("agent.rewards_shaper_scale")
        critic = building.in_raw_values(critic, run.normalizer("value_preprocessor"), scale)
        sizes = building.group_sizes(actor, critic, None, names)
        agent = building.build_agent(actor, critic, log_std, sizes, names, activation=activation)
        agent.actions.requires_grad_(not settings.get("models.policy.fixed_log_std"))
        return agent


def _activation(settings: Config, role: str, choices: tuple[str, ...]) -> str:
    """It may be given for all layers at once, or for each."""
    key = f"models.{role}.network.0.activations"
    stated = settings.get(key)
    keys = [f"{key}.{i}" for i in range(len(stated))] if isinstance(stated, list) else []
    if (first := settings.activation(keys[0] if keys else key, choices)) is None:
        raise settings.refusal(key, "only layers with an activation")
    for other in keys[1:]:
        settings.activation(other, [first])
    return first


def _network(run: Run, weights: Weights, role: str, has_head: bool = True) -> Mlp:
    settings, network = run.config, f"models.{role}.network"
    if settings.get(f"{network}.1") is not None:
        raise settings.refusal(network, "only one stack of linear layers")
    reads = settings.choice(f"{network}.0.input", [_OBSERVATIONS, _STATES])
    # Before skrl 2, "states" were the observations. Now they are what only the critic sees.
    is_old = "observation_preprocessor" not in settings.get("agent", {})
    actor_reads_states = settings.get("models.policy.network.0.input") == _STATES
    has_states = reads == _STATES and not (is_old and actor_reads_states)
    if is_old and not has_states:
        norm = _preprocessor(run, "state", "observation_preprocessor", "state_preprocessor")
    else:
        kind = "state" if reads == _STATES else "observation"
        norm = _preprocessor(run, kind, f"{kind}_preprocessor")
    name = str(settings.choice(f"{network}.0.name", _containers(run, role)))
    mlp = Mlp(
        ("critic" if has_states else "policy",),
        weights.take_layers(f"{role}.{name}_container"),
        norm,
    )
    sizes = hidden_sizes(mlp.layers) if has_head else [len(layer.bias) for layer in mlp.layers]
    settings.require_sizes(f"{network}.0.layers", sizes, mlp.inputs)
    return mlp


def _containers(run: Run, role: str) -> set[str]:
    owners = (key.split(".")[1] for key in run.tensors(role))
    return {owner.removesuffix("_container") for owner in owners if owner.endswith("_container")}


def _preprocessor(run: Run, kind: str, *saved_as: str) -> ObsNorm | None:
    key = f"agent.{kind}_preprocessor"
    eps, clip = (run.config.number(f"{key}_kwargs.{n}") for n in ("epsilon", "clip_threshold"))
    norm = run.normalizer(*saved_as, settings=Unsaved(eps, clip))
    if (norm is None) != (run.config.get(key) is None):
        raise ValueError(f"its statistics do not fit its config's {key}. Is that from another run?")
    return norm
