"""One way to get actions from a torchnorm agent, a module of the user's, or a plain function."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from torchnorm._compat.torch_internals import uncompiled
from torchnorm.agents.base import Agent
from torchnorm.envs import making
from torchnorm.envs.simulators import device_of, require_known, spaces_of
from torchnorm.envs.source import PLACEHOLDER_RADIUS, action_array, take_over
from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.base import frozen, in_eval_mode, learned_buffers, normalizers_in
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Path, Spec, assemble, map_entries, pick

Act = Callable[[Any], Any]


class Decision(NamedTuple):
    """For a batch of observations."""

    actions: Tensor
    scores: Tensor | None
    """What the actions were made from. Logits show a change that their argmax hides."""


class Actor:
    """Gets actions from a module, in batches of tensors. `function` is the part of it that acts."""

    def __init__(self, module: nn.Module, function: Act, obs_spec: Spec, action_spec: Spec) -> None:
        self.module, self.function = module, function
        self.obs_spec, self.action_spec = obs_spec, action_spec
        self.names = module.names if isinstance(module, Agent) else None
        self._scores: Tensor | None = None  # of the last actions, whose argmax hides a NaN
        weight = next((p for p in module.parameters() if p.is_floating_point()), None)
        self.dtype = torch.float32 if weight is None else weight.dtype
        self.device = (
            next(module.buffers(), torch.empty(0)).device if weight is None else weight.device
        )

    def obs_norms(self) -> list[ObsNorm]:
        return [norm for norm in normalizers_in(self.module) if isinstance(norm, ObsNorm)]

    def entry_norms(self) -> dict[Path, ObsNorm]:
        """The normalizer of each entry. Empty if it is not certain which is the policy's."""
        acting = self.function if isinstance(self.function, nn.Module) else self.module
        return lone_normalizer(acting) or lone_normalizer(self.module)

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        for name, own, given in (
            ("observation", self.obs_spec, obs_spec),
            ("action", self.action_spec, action_spec),
        ):
            if not own.fits(given, bounds=name == "action"):
                raise ValueError(f"The policy's {name} space is {own}, which does not fit {given}.")

    @contextlib.contextmanager
    def without_learning(self) -> Iterator[None]:
        """Eval mode, in which nothing learns, even if a wrapper shares one of the normalizers."""
        with frozen(self.module), contextlib.ExitStack() as stack:
            with contextlib.suppress(NotImplementedError):  # torch.export's modules have no modes
                stack.enter_context(in_eval_mode(self.module))
            yield

    def act(self, obs: Any, deterministic: bool) -> Any:
        """For one observation, as a single environment takes it."""
        batch = map_entries(lambda entry: as_tensor(entry, CPU)[None], obs, self.obs_spec)
        actions = self.act_on_batch(batch, deterministic)
        return action_array(actions, self.action_spec)[0]

    def act_on_batch(self, obs: Any, deterministic: bool) -> Tensor:
        actions, self._scores = self.decide(obs, deterministic)
        return actions

    def is_usable(self, obs: Any, action: Any) -> bool:
        """For the action that it has just given."""
        is_hidden = self._scores is not None and self._scores.isnan().any()
        return bool(np.isfinite(action).all() and not is_hidden)

    def usable_rows(self, obs: Any, actions: Tensor) -> Tensor:
        """`is_usable` for each row of a batch."""
        if self._scores is not None:
            return ~self._scores.reshape(len(actions), -1).isnan().any(1)
        return actions.reshape(len(actions), -1).isfinite().all(1)

    @torch.no_grad()
    def decide(self, obs: Any, deterministic: bool = True) -> Decision:
        entries = [
            pick(obs, path).to(self.device, self.dtype if leaf.kind == "Box" else torch.int64)
            for path, leaf in self.obs_spec.leaves()
        ]
        output = self.function(assemble(self.obs_spec, iter(entries)))
        return _decision(output, len(entries[0]), self.action_spec, deterministic)


class AgentActor(Actor):
    module: Agent

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent, agent, agent.actor_spec, agent.action_spec)

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        self.module.require_fit(obs_spec, action_spec, actor_only=True)

    def act(self, obs: Any, deterministic: bool) -> Any:
        return self.module.act(obs) if deterministic else self.module.act(obs, False)

    @torch.no_grad()
    def act_on_batch(self, obs: Any, deterministic: bool) -> Tensor:
        if deterministic:
            return self.module.quick_action(obs)
        return torch.tensor(self.act(obs, False))

    @torch.no_grad()
    def is_usable(self, obs: Any, action: Any) -> bool:
        """A discrete action is an argmax, which looks fine even if the network's input was NaN."""
        if self.action_spec.kind == "Box":
            return super().is_usable(obs, action)
        entries = (as_tensor(pick(obs, path), CPU) for path, _ in self.obs_spec.leaves())
        is_finite = all(entry.isfinite().all() for entry in entries)
        return is_finite or not self.module.actor_output(obs).isnan().any()

    @torch.no_grad()
    def usable_rows(self, obs: Any, actions: Tensor) -> Tensor:
        entries = (pick(obs, path) for path, _ in self.obs_spec.leaves())
        if self.action_spec.kind == "Box" or all(entry.isfinite().all() for entry in entries):
            return super().usable_rows(obs, actions)
        return ~self.module.actor_output(obs).isnan().any(1)

    @torch.no_grad()
    def decide(self, obs: Any, deterministic: bool = True) -> Decision:
        obs = map_entries(lambda entry: entry.to(self.device), obs, self.obs_spec)
        return Decision(self.act_on_batch(obs, deterministic), self.module.actor_output(obs))


class _FunctionActor(Actor):
    """A function gets what the environment gives."""

    def __init__(self, function: Act, env: Any) -> None:
        super().__init__(nn.Module(), function, *spaces_of(env))
        self._takes_tensors = device_of(env) is not None
        self.device = device_of(env) or CPU

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        pass

    @torch.no_grad()
    def act(self, obs: Any, deterministic: bool) -> Any:
        output = self.function(obs)
        if type(output) is tuple and self._is_action(output[0]):
            output = output[0]  # as from SB3's `predict`
        if isinstance(output, Distribution):
            output = _chosen(output, deterministic)
        elif not deterministic:
            raise ValueError(_CANNOT_SAMPLE)
        return action_array(output, self.action_spec)[()] if torch.is_tensor(output) else output

    @torch.no_grad()
    def act_on_batch(self, obs: Any, deterministic: bool) -> Tensor:
        entries = [pick(obs, path) for path, _ in self.obs_spec.leaves()]
        given = entries if self._takes_tensors else [entry.numpy() for entry in entries]
        output = self.function(assemble(self.obs_spec, iter(given)))
        actions, self._scores = _decision(output, len(entries[0]), self.action_spec, deterministic)
        return actions

    def _is_action(self, first: Any) -> bool:
        """Whether a tuple begins with a whole action, and is not one itself."""
        spec = self.action_spec
        return not spec.is_nested and getattr(first, "shape", None) == spec.shape

    def is_usable(self, obs: Any, action: Any) -> bool:
        return self.action_spec.kind != "Box" or super().is_usable(obs, action)


class Performance:
    """An actor as a `Player`. A policy that has `reset()` gets it called when an episode starts."""

    def __init__(self, actor: Actor, deterministic: bool = True) -> None:
        self._actor, self._deterministic = actor, deterministic
        self.obs_spec, self.action_spec = actor.obs_spec, actor.action_spec
        self.device = actor.device
        owners = actor.function, getattr(actor.function, "__self__", None), actor.module
        methods = (getattr(owner, "reset", None) for owner in owners)
        self._reset: Callable[..., object] | None = next(filter(callable, methods), None)
        self._arguments = {} if self._reset is None else _parameters_of(self._reset)
        self._has_started, self._warned = False, WarnedOnce()

    def act(self, obs: Any) -> tuple[Any, bool]:
        action = self._actor.act(obs, self._deterministic)
        return action, self._actor.is_usable(obs, action)

    def act_on_batch(self, obs: Any) -> tuple[Tensor, Tensor]:
        actions = self._actor.act_on_batch(obs, self._deterministic)
        return actions, self._actor.usable_rows(obs, actions)

    def start_episodes(self, starting: Tensor) -> None:
        if self._reset is None:
            return
        learned = [] if self._has_started else _learned_tensors(self._actor.module)
        before, self._has_started = [tensor.clone() for tensor in learned], True
        self._call_reset(self._reset, starting)
        if not all(map(_are_equal, learned, before)):  # as a normalizer's own `reset` does
            for tensor, values in zip(learned, before, strict=True):
                tensor.copy_(values)
            self._reset = None
            warnings.warn(
                "The policy's reset() changes its weights or statistics. That has been undone, and "
                "it is not called when an episode starts.",
                stacklevel=2,
            )

    def _call_reset(self, reset: Callable[..., object], starting: Tensor) -> None:
        if starting.all() and not any(self._arguments.values()):
            reset()
        elif "dones" in self._arguments:  # as in rsl_rl's models
            reset(dones=starting.to(self.device))
        else:
            self._warned.warn(
                "reset",
                "The policy's reset() is left out where it needs an argument, or where only some "
                "episodes of a batch start. Let it take `dones`, a flag for each environment.",
                UserWarning,
            )


class NoisyPerformance(Performance):
    """A step model needs actions that do not follow from the observation, and some stumbles."""

    def __init__(self, actor: Actor, levels: Iterator[float]) -> None:
        """`levels` has one for each step, as a share of half an action's range."""
        super().__init__(actor)
        self._levels, self._random = levels, np.random.default_rng(0)
        self._low, self._high = self.action_spec.bounds()
        radius = (self._high - self._low) / 2
        self._radius = np.where(radius < PLACEHOLDER_RADIUS, radius, 1)

    def _disturbed(self, actions: np.ndarray) -> np.ndarray:
        level = next(self._levels)
        if self.action_spec.kind == "Box":
            noisy = self._random.normal(actions, level * self._radius).clip(self._low, self._high)
        else:
            drawn = self._random.integers(self._low, self._high + 1, np.shape(actions))
            noisy = np.where(self._random.random(np.shape(actions)) < level, drawn, actions)
        return np.asarray(noisy, self.action_spec.dtype)

    def act(self, obs: Any) -> tuple[Any, bool]:
        action, is_sound = super().act(obs)
        return self._disturbed(action)[()] if is_sound else action, is_sound

    def act_on_batch(self, obs: Any) -> tuple[Tensor, Tensor]:
        actions, is_sound = super().act_on_batch(obs)
        noisy = self._disturbed(action_array(actions, self.action_spec))
        return torch.from_numpy(noisy).to(actions), is_sound


def lone_normalizer(module: nn.Module) -> dict[Path, ObsNorm]:
    """By entry, if the module holds exactly one `ObsNorm`."""
    norms = [part for part in module.modules() if isinstance(part, ObsNorm)]
    return dict(norms[0].leaves()) if norms and norms == list(norms[0].modules()) else {}


def _parameters_of(function: Callable[..., object]) -> dict[str, bool]:
    """Whether each is required."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # TorchScript's methods have no signature
        return {}
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {parameter.name: parameter.default is parameter.empty for parameter in named}


def _learned_tensors(module: nn.Module) -> list[Tensor]:
    moments = [b for norm in normalizers_in(module) for b in learned_buffers(norm).values()]
    return [tensor.detach() for tensor in (*module.parameters(), *moments)]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, 0, 0, equal_nan=True)


def actor_for(
    module: nn.Module, policy: Act | None, specs: Callable[[], tuple[Spec, Spec]]
) -> Actor:
    """An agent knows its own spaces. For any other module, `specs()` gives them."""
    module = uncompiled(module)
    if policy is not None and not callable(policy):
        raise TypeError(f"policy= takes a function or a module, got {type(policy).__name__}.")
    if isinstance(module, Agent):
        if policy is None:
            return AgentActor(module)
        return Actor(module, policy, module.actor_spec, module.action_spec)
    if policy is None and getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(
            f"{type(module).__name__} has no forward. Name the part that acts, as in "
            "policy=agent.actor_mean."
        )
    obs_spec, action_spec = specs()
    if action_spec.is_nested:
        raise TypeError(f"A module's action is one tensor, but the space is {action_spec}.")
    return Actor(module, module if policy is None else policy, obs_spec, action_spec)


def actor_in(env: Any, agent: object, policy: Act | None) -> Actor:
    """For an agent, a module, a module's method or a function, if it can act in `env`."""
    if policy is None and isinstance(owner := getattr(agent, "__self__", None), nn.Module):
        is_agents_own = isinstance(owner, Agent) and agent == owner.act
        agent, policy = owner, None if is_agents_own else agent
    require_known(env)
    if isinstance(agent, nn.Module):
        actor = actor_for(agent, policy, lambda: spaces_of(env))
    elif callable(agent) and policy is None:
        actor = _FunctionActor(agent, env)
    else:
        raise TypeError(
            f"Expected an agent, a module, or a function without policy=; "
            f"got {type(agent).__name__}."
        )
    if isinstance(actor.module, Agent) or actor.obs_norms():
        making.require_raw(env)
    actor.require_fit(*spaces_of(env))
    take_over(env)
    return actor


@contextlib.contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restores torch's random generators afterwards. With `seed`, it seeds them first."""
    gpus = [torch.empty(0, device=device).get_device()] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        if seed is not None:
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                generator.manual_seed(seed)
        yield


_CANNOT_SAMPLE = "To sample, the policy must return a torch Distribution, or a Discrete's logits."


def _decision(output: Any, rows: int, spec: Spec, deterministic: bool) -> Decision:
    if isinstance(output, tuple):  # the action, and then its log-probability or the like
        output = output[0]
    if isinstance(output, Distribution):
        scores = output.probs if isinstance(output, Categorical) else None
        return Decision(_shaped(_chosen(output, deterministic), rows, spec), scores)
    if not isinstance(output, Tensor | np.ndarray):
        raise TypeError(
            f"The policy must return actions or a Distribution, got {type(output).__name__}."
        )
    output = output if isinstance(output, Tensor) else as_tensor(output, CPU)
    are_logits = spec.kind == "Discrete" and output.shape == (rows, *spec.choices())
    if are_logits and output.is_floating_point():
        index = _chosen(Categorical(logits=output, validate_args=False), deterministic)
        return Decision(index + int(spec.low[0]), output)
    if not deterministic:
        raise ValueError(_CANNOT_SAMPLE)
    return Decision(_shaped(output, rows, spec), None)


def _chosen(distribution: Distribution, deterministic: bool) -> Tensor:
    try:
        return distribution.mode if deterministic else distribution.sample()
    except NotImplementedError:
        raise TypeError(
            f"A {type(distribution).__name__} has no mode. Let the policy return the action."
        ) from None


def _shaped(actions: Tensor, rows: int, spec: Spec) -> Tensor:
    expected = (rows, *spec.shape)
    if actions.shape != expected and not (spec.size == 1 and actions.numel() == rows):
        raise ValueError(
            f"For {rows} observation(s) the policy gave shape {tuple(actions.shape)}, but actions "
            f"in {spec} need {expected}."
        )
    if spec.kind != "Box" and actions.is_floating_point() and (actions != actions.round()).any():
        raise ValueError(f"Actions in {spec} are integers, but the policy gave other numbers.")
    return actions.detach().reshape(expected)
