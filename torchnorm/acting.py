"""One way to get actions from a torchnorm agent, a module of the user's, or a plain function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from torchnorm.agents._base import Agent
from torchnorm.agents._compiled import uncompiled
from torchnorm.agents._networks import in_eval_mode
from torchnorm.envs import making, protocols
from torchnorm.envs.source import action_array, take_over
from torchnorm.inputs import as_tensor
from torchnorm.nested import pick
from torchnorm.normalizer import frozen, normalizers_in
from torchnorm.obs import ObsNorm
from torchnorm.spaces import Spec, assemble

Act = Callable[[Any], Any]
_CPU = torch.device("cpu")


class Decision(NamedTuple):
    """For a batch of observations."""

    actions: Tensor
    scores: Tensor | None
    """What the actions were made from. Logits show a change that their argmax hides."""


class Actor:
    """Gets actions from a module, in batches of tensors. `function` is the part of it that acts."""

    def __init__(self, module: nn.Module, function: Act, obs_spec: Spec, action_spec: Spec) -> None:
        self.module, self._function = module, function
        self.obs_spec, self.action_spec = obs_spec, action_spec
        weight = next((p for p in module.parameters() if p.is_floating_point()), None)
        self.dtype = torch.float32 if weight is None else weight.dtype
        self.device = (
            next(module.buffers(), torch.empty(0)).device if weight is None else weight.device
        )

    def obs_norms(self) -> list[ObsNorm]:
        return [norm for norm in normalizers_in(self.module) if isinstance(norm, ObsNorm)]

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
        rows = (as_tensor(pick(obs, path), _CPU)[None] for path, _ in self.obs_spec.leaves())
        actions = self.act_on_batch(assemble(self.obs_spec, rows), deterministic)
        return action_array(actions, self.action_spec)[0]

    def act_on_batch(self, obs: Any, deterministic: bool) -> Tensor:
        return self.decide(obs, deterministic).actions

    def is_usable(self, obs: Any, action: Any) -> bool:
        return bool(np.isfinite(action).all())

    @torch.no_grad()
    def decide(self, obs: Any, deterministic: bool = True) -> Decision:
        entries = [
            pick(obs, path).to(self.device, self.dtype if leaf.kind == "Box" else torch.int64)
            for path, leaf in self.obs_spec.leaves()
        ]
        output = self._function(assemble(self.obs_spec, iter(entries)))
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
        actions: Tensor = self.module(obs) if deterministic else torch.tensor(self.act(obs, False))
        return actions

    @torch.no_grad()
    def is_usable(self, obs: Any, action: Any) -> bool:
        """A discrete action is an argmax, which looks fine even if the network's input was NaN."""
        if self.action_spec.kind == "Box":
            return super().is_usable(obs, action)
        entries = (as_tensor(pick(obs, path), _CPU) for path, _ in self.obs_spec.leaves())
        is_finite = all(entry.isfinite().all() for entry in entries)
        return is_finite or not self.module.actor_output(obs).isnan().any()

    @torch.no_grad()
    def decide(self, obs: Any, deterministic: bool = True) -> Decision:
        entries = (pick(obs, path).to(self.device) for path, _ in self.obs_spec.leaves())
        obs = assemble(self.obs_spec, entries)
        return Decision(self.act_on_batch(obs, deterministic), self.module.actor_output(obs))


class _FunctionActor(Actor):
    """A function gets what the environment gives."""

    def __init__(self, function: Act, env: Any) -> None:
        super().__init__(nn.Module(), function, *protocols.spaces_of(env))
        self._takes_tensors = protocols.device_of(env) is not None
        self.device = protocols.device_of(env) or _CPU

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        pass

    @torch.no_grad()
    def act(self, obs: Any, deterministic: bool) -> Any:
        output = self._function(obs)
        if isinstance(output, Distribution):
            output = _chosen(output, deterministic)
        elif not deterministic:
            raise ValueError(_CANNOT_SAMPLE)
        return action_array(output, self.action_spec)[()] if torch.is_tensor(output) else output

    @torch.no_grad()
    def act_on_batch(self, obs: Any, deterministic: bool) -> Tensor:
        entries = [pick(obs, path) for path, _ in self.obs_spec.leaves()]
        given = entries if self._takes_tensors else [entry.numpy() for entry in entries]
        output = self._function(assemble(self.obs_spec, iter(given)))
        return _decision(output, len(entries[0]), self.action_spec, deterministic).actions

    def is_usable(self, obs: Any, action: Any) -> bool:
        return self.action_spec.kind != "Box" or super().is_usable(obs, action)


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


def actor_in(env: Any, agent: Any, policy: Act | None) -> Actor:
    """For an agent, a module, a module's method or a function, if it can act in `env`."""
    if policy is None and isinstance(owner := getattr(agent, "__self__", None), nn.Module):
        is_agents_own = isinstance(owner, Agent) and agent == owner.act
        agent, policy = owner, None if is_agents_own else agent
    protocols.require_known(env)
    if isinstance(agent, nn.Module):
        actor = actor_for(agent, policy, lambda: protocols.spaces_of(env))
    elif callable(agent) and policy is None:
        actor = _FunctionActor(agent, env)
    else:
        raise TypeError(
            f"Expected an agent, a module, or a function without policy=; "
            f"got {type(agent).__name__}."
        )
    if isinstance(actor.module, Agent) or actor.obs_norms():
        making.require_raw(env)
    actor.require_fit(*protocols.spaces_of(env))
    take_over(env)
    return actor


@contextlib.contextmanager
def opened(env: Any) -> Iterator[Any]:
    """Yields `env`. An id or a function is first made into one, which is closed afterwards."""
    if not is_env_maker(env):
        yield env
        return
    made = making.make_registered(env) if isinstance(env, str) else env()
    with contextlib.closing(made) if hasattr(made, "close") else contextlib.nullcontext():
        yield made


@contextlib.contextmanager
def new_or_same_env(recipe: Any, env: Any) -> Iterator[Any]:
    """Yields a new environment from `recipe`, or `env` if that fails, as with a real robot."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(Exception):
            env = cleanup.enter_context(opened(env if recipe is None else recipe))
        yield env


def is_env_maker(env: Any) -> bool:
    """Whether `env` is an id or a function that makes an environment, and not one itself."""
    return isinstance(env, str | type) or (callable(env) and not hasattr(env, "step"))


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
    output = output if isinstance(output, Tensor) else as_tensor(output, _CPU)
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
