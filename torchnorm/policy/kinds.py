"""The kinds of `Policy`: for a module, an agent, an SB3 model and a plain function."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from torchnorm.agents.base import Agent
from torchnorm.envs.simulators import device_of
from torchnorm.envs.source import action_array
from torchnorm.envs.stack import attribute
from torchnorm.generators import own_randomness
from torchnorm.importers.sb3.live import LivePolicy
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.normalizers.roles import actor_norms, affect, calls_so_far, never_called, trained_for
from torchnorm.normalizers.stats import magnifies_rounding
from torchnorm.policy.base import Decision, Norms, Policy, lone_normalizer, norms_that_fit
from torchnorm.policy.resets import MemoryReset
from torchnorm.spaces import Spec, assemble, is_finite, map_entries, pick

Act = Callable[[Any], object]
Form = Callable[[Tensor], Tensor | np.ndarray]


class ModulePolicy(Policy):
    """`function` is the part of the module that acts. It gets batches of tensors."""

    def __init__(
        self, module: nn.Module | None, function: Act, info: PolicyInfo, deterministic: bool
    ) -> None:
        super().__init__(module, info)
        self._function, self._deterministic = function, deterministic
        self._reset = MemoryReset(function, module)
        self._form: Form | None = None  # of Box entries, once a call has shown it

    @torch.no_grad()
    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        decision = (self._decide if self._form else self._decide_with_checks)(obs, starts)
        if isinstance(obs, list):
            return Decision(
                [action_array(decision.actions, self.info.action_spec)[0]], decision.scores
            )
        return decision

    def _decide(self, obs: Observation, starts: Tensor | None) -> Decision:
        self._reset(starts, self.device)
        batch, rows = self._as_the_module_takes(obs, self._form or self._rounded)
        return _decision(self._function(batch), rows, self.info.action_spec, self._deterministic)

    def _as_the_module_takes(self, obs: Any, form: Form) -> tuple[Any, int]:
        """Gives the batch on the module's device, and the number of rows."""
        spec = self.info.obs_spec
        entries, is_one = [], isinstance(obs, list)
        for path, leaf in spec.leaves():
            entry = as_tensor(pick(obs[0], path), CPU)[None] if is_one else pick(obs, path)
            entries.append(
                form(entry) if leaf.kind == "Box" else entry.to(self.device, torch.int64)
            )
        return assemble(spec, iter(entries)), len(entries[0])

    def _rounded(self, entry: Tensor) -> Tensor:
        return entry.to(self.device, self.dtype)

    def _exact(self, entry: Tensor) -> Tensor:
        is_finer = entry.element_size() > 2 and entry.dtype != torch.float32
        return entry.to(self.device, torch.float64) if is_finer else self._rounded(entry)

    def _exact_array(self, entry: Tensor) -> Tensor | np.ndarray:
        """An `ObsNorm` gives float32 for an array, where a tensor would stay float64."""
        exact = self._exact(entry)
        return exact.cpu().numpy() if exact.dtype == torch.float64 else exact

    def _decide_with_checks(self, obs: Observation, starts: Tensor | None) -> Decision:
        """Finds how the module takes exact values, and refuses one that skips its statistics."""
        norms = {} if self.module is None else actor_norms(self.module)
        norms, self._form = trained_for(norms, self.info.obs_spec), self._rounded

        def outputs() -> list[Tensor]:
            actions, scores, _ = self._decide(obs, starts)
            return [actions] if scores is None else [actions, scores]

        if any(magnifies_rounding(norm, self.dtype) for norm in norms):
            with own_randomness():
                self._take_first_form_that_works(outputs)
        calls, decision = calls_so_far(norms), self._decide(obs, starts)
        is_called, is_behind_wrapper = calls_so_far(norms) > calls, self.info.is_behind_wrapper
        if is_called and is_behind_wrapper:
            raise ValueError(
                "The environment's wrapper applies the policy's ObsNorm, and the policy calls it "
                "too. Name the part behind it with policy=, or give the wrapper collect_only=True."
            )
        if is_called or is_behind_wrapper or not norms:
            return decision
        if not affect(norms, outputs):
            raise never_called(norms)
        return self._decide(obs, starts)  # which resets a memory again

    def _take_first_form_that_works(self, call: Callable[[], object]) -> None:
        """A module that takes neither exact form can only have been trained on rounded values."""
        for form in self._exact, self._exact_array:
            self._form = form
            with contextlib.suppress(Exception):
                call()
                return
        self._form = self._rounded

    def entry_norms(self) -> Norms:
        if self.info.is_behind_wrapper:
            return {}
        norms = lone_normalizer(self._function) or lone_normalizer(self.module)
        return norms_that_fit(norms, self.info.obs_spec)


class AgentPolicy(ModulePolicy):
    module: Agent
    takes_raw_values = True

    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        self._reset(starts, self.device)
        agent, deterministic = self.module, self._deterministic
        actions: object
        if isinstance(obs, list):
            (obs,) = obs
            actions = [agent.act(obs) if deterministic else agent.act(obs, False)]
        else:
            with torch.no_grad():
                actions = (
                    agent._quick_action(obs)
                    if deterministic
                    else torch.tensor(agent.act(obs, False))
                )
        # A discrete action is an argmax, which looks fine even if the network's input was NaN.
        if self.info.action_spec.kind == "Box" or is_finite(obs, self.info.obs_spec):
            return Decision(actions)
        with torch.no_grad():
            return Decision(actions, agent._actor_output(obs))

    @torch.no_grad()
    def outputs_for(self, obs: Observation) -> Decision:
        obs = map_entries(lambda entry: entry.to(self.device), obs, self.info.obs_spec)
        return Decision(self.module._quick_action(obs), self.module._actor_output(obs))

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        self.module._require_fit(obs_spec, action_spec, actor_only=True)


class SB3Policy(ModulePolicy):
    """Acts through `predict`, with a recurrent model's memory, and the masks of `env` if given."""

    module: LivePolicy

    def __init__(
        self, live: LivePolicy, info: PolicyInfo, deterministic: bool, env: object
    ) -> None:
        super().__init__(live, live, info, deterministic)
        self._env, self._form, self.missing_statistics = env, self._exact, live.missing_statistics
        is_maskable = "action_masks" in inspect.signature(live.policy.predict).parameters
        self._takes_masks = is_maskable and env is not None

    @torch.no_grad()
    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        batch, rows = self._as_the_module_takes(obs, self._exact)
        masks = {"action_masks": self._masks()} if self._takes_masks else {}
        actions, state = self.module.predict(batch, state, starts, self._deterministic, **masks)
        return Decision(_shaped(actions, rows, self.info.action_spec), None, state)

    def outputs_for(self, obs: Observation) -> Decision:
        return super().act(obs)

    def _masks(self) -> np.ndarray:
        if (masks := attribute(self._env, "action_masks")) is None:
            raise TypeError("A maskable model needs an environment with action_masks().")
        return np.asarray(masks())


class AbsentPolicy(Policy):
    """Stands for a policy that its file describes, but that cannot be built."""

    can_act = False

    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        raise TypeError("The file's policy cannot be built. Give into= or policy=.")


class FunctionPolicy(Policy):
    """A function gets what the environment gives."""

    def __init__(self, function: Act, info: PolicyInfo, deterministic: bool, env: object) -> None:
        super().__init__(None, info)
        self._function, self._deterministic = function, deterministic
        self._reset = MemoryReset(function, None)
        self._takes_tensors, self.device = device_of(env) is not None, device_of(env) or CPU

    @torch.no_grad()
    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        self._reset(starts, self.device)
        if isinstance(obs, list):
            return Decision([self._action_for(obs[0])])
        spec = self.info.obs_spec
        entries = [pick(obs, path) for path, _ in spec.leaves()]
        given = entries if self._takes_tensors else [entry.numpy() for entry in entries]
        output = self._function(assemble(spec, iter(given)))
        return _decision(output, len(entries[0]), self.info.action_spec, self._deterministic)

    def _action_for(self, obs: object) -> object:
        output, spec = self._function(obs), self.info.action_spec
        first = output[0] if type(output) is tuple and not spec.is_nested else None
        if getattr(first, "shape", None) == spec.shape:  # as from SB3's `predict`
            output = first
        if isinstance(output, Distribution):
            output = _chosen(output, self._deterministic)
        elif not self._deterministic:
            raise ValueError(_CANNOT_SAMPLE)
        return action_array(output, spec)[()] if isinstance(output, Tensor) else output


_CANNOT_SAMPLE = "To sample, the policy must return a torch Distribution, or a Discrete's logits."


def _decision(output: object, rows: int, spec: Spec, deterministic: bool) -> Decision:
    """Reads actions, logits or a Distribution, as a user's policy may return them."""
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
