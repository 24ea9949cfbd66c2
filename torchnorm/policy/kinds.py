"""The kinds of `Policy`: for a module, an agent, an ONNX file, an SB3 model and a function."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from torchnorm.agents.base import Agent
from torchnorm.agents.stepping import without_past
from torchnorm.envs.simulators import device_of
from torchnorm.envs.source import action_array
from torchnorm.envs.stack import attribute
from torchnorm.features import ACTOR_GROUPS
from torchnorm.generators import own_randomness
from torchnorm.importers.sb3.live import LivePolicy
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.normalizers.roles import (
    actor_norms,
    calls_so_far,
    change_the_outputs,
    never_called,
    trained_for,
)
from torchnorm.normalizers.stats import magnifies_rounding
from torchnorm.policy.base import Decision, Norms, Policy, lone_normalizer, norms_that_fit
from torchnorm.policy.onnx_policy import OnnxPolicy
from torchnorm.policy.passed_state import PassedState, find_passed_state, remembers
from torchnorm.policy.users_code import Act, UsersPolicy
from torchnorm.spaces import Spec, assemble, is_finite, map_entries, pick

Form = Callable[[Tensor], Tensor | np.ndarray]


def actor_group(spec: Spec, function: object) -> Spec:
    """Keeps the entry that an export's input is named after, or else Isaac Lab's or mjlab's."""
    own = [port.name for port in function._entries] if isinstance(function, OnnxPolicy) else []
    names = own if dict(spec.entries).keys() & own else ACTOR_GROUPS
    entries = tuple(entry for entry in spec.entries if entry[0] in names)
    return Spec("Dict", entries=entries) if len(entries) == 1 else spec


def takes_one_tensor(function: object) -> bool:
    """Tells whether an exported policy has a single input for the observation."""
    if isinstance(function, OnnxPolicy):
        return not function._obs_spec.is_nested
    method = getattr(function, "forward", function)
    arguments = method.schema.arguments if isinstance(method, torch.ScriptMethod) else []
    return [argument.type.kind() for argument in arguments[1:]] == ["TensorType"]


class ModulePolicy(UsersPolicy):
    """`function` is the part of the module that acts. It gets batches of tensors."""

    def __init__(
        self, module: nn.Module | None, function: Act, info: PolicyInfo, deterministic: bool
    ) -> None:
        self._takes_one_tensor = takes_one_tensor(function)
        if self._takes_one_tensor:
            info = info.with_spaces(actor_group(info.obs_spec, function), info.action_spec)
        super().__init__(module, function, info, deterministic)
        self._form: Form = self._rounded  # of Box entries
        self._passed_state: PassedState | None = None
        self._is_checked = False

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        super().require_fit(
            actor_group(obs_spec, self._function) if self._takes_one_tensor else obs_spec,
            action_spec,
        )

    def _act_at_once(self, obs: Observation, state: Any, starts: Tensor | None) -> Decision:
        decision = (self._decide if self._is_checked else self._decide_with_checks)(
            obs, state, starts
        )
        self._is_checked = True
        if isinstance(obs, list):
            return decision._replace(
                actions=[action_array(decision.actions, self.info.action_spec)[0]]
            )
        return decision

    def _decide(self, obs: Observation, state: Any, starts: Tensor | None) -> Decision:
        self._memory.reset(starts, self.device)
        batch, rows = self._as_the_module_takes(obs, self._form)
        if (passed := self._passed_state) is None:
            output = self._function(batch)
        else:
            state = state or passed.zeros(rows, dtype=self.dtype, device=self.device)
            if starts is not None:
                state = [x.index_fill(0, starts.nonzero()[:, 0].to(x.device), 0) for x in state]
            output, *state = passed((batch, state))
        decision = _decision(output, rows, self.info.action_spec, self._deterministic)
        return decision._replace(state=state) if state else decision

    def _as_the_module_takes(self, obs: Any, form: Form) -> tuple[Any, int]:
        """Gives the batch on the module's device, and the number of rows."""
        spec = self.info.obs_spec
        entries, is_one = [], isinstance(obs, list)
        for path, leaf in spec.leaves():
            entry = as_tensor(pick(obs[0], path), CPU)[None] if is_one else pick(obs, path)
            entries.append(
                form(entry) if leaf.kind == "Box" else entry.to(self.device, torch.int64)
            )
        is_bare = self._takes_one_tensor and len(entries) == 1
        return entries[0] if is_bare else assemble(spec, iter(entries)), len(entries[0])

    def _rounded(self, entry: Tensor) -> Tensor:
        return entry.to(self.device, self.dtype)

    def _exact(self, entry: Tensor) -> Tensor:
        is_finer = entry.element_size() > 2 and entry.dtype != torch.float32
        return entry.to(self.device, torch.float64) if is_finer else self._rounded(entry)

    def _exact_array(self, entry: Tensor) -> Tensor | np.ndarray:
        """An `ObsNorm` gives float32 for an array, where a tensor would stay float64."""
        exact = self._exact(entry)
        return exact.cpu().numpy() if exact.dtype == torch.float64 else exact

    def _decide_with_checks(self, obs: Observation, state: Any, starts: Tensor | None) -> Decision:
        """Finds how it takes a state and exact values. Refuses it if it skips its statistics."""
        trial = (
            self._function,
            self.module,
            self._memory,
            self._as_the_module_takes(obs, self._rounded)[0],
        )
        self._passed_state = find_passed_state(*trial)
        self.has_memory = self._memory.has_reset or self._passed_state is not None
        self.has_memory_without_reset = not self.has_memory and remembers(*trial)
        norms = {} if self.module is None else actor_norms(self.module)
        norms, self._form = trained_for(norms, self.info.obs_spec), self._rounded

        def outputs() -> list[Tensor]:
            actions, scores, _ = self._decide(obs, state, starts)
            return [actions] if scores is None else [actions, scores]

        if any(magnifies_rounding(norm, self.dtype) for norm in norms):
            with own_randomness():
                self._take_first_form_that_works(outputs)
        calls, decision = calls_so_far(norms), self._decide(obs, state, starts)
        is_called, is_behind_wrapper = calls_so_far(norms) > calls, self.info.is_behind_wrapper
        if is_called and is_behind_wrapper:
            raise ValueError(
                "The environment's wrapper applies the policy's ObsNorm, and the policy calls it "
                "too. Name the part behind it with policy=, or give the wrapper collect_only=True."
            )
        if is_called or is_behind_wrapper or not norms:
            return decision
        if not change_the_outputs(norms, outputs):
            raise never_called(norms)
        return self._decide(obs, state, starts)  # which resets a memory again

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
        self._memory.reset(starts, self.device)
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
        own = self.module._actor_spec
        if len(own.entries) == 1 and not obs_spec.is_nested:
            obs_spec = Spec(own.kind, entries=((own.entries[0][0], obs_spec),))
        self.module._require_fit(obs_spec, action_spec, actor_only=True)

    def entry_norms(self) -> Norms:
        own, norms = self.module._actor_spec, lone_normalizer(self.module)
        if own.is_nested and not self.info.obs_spec.is_nested:
            return dict(zip([()], norms_that_fit(norms, own).values(), strict=False))
        return super().entry_norms()


class SteppingPolicy(ModulePolicy):
    """For a module with `step`, whose own state it leaves alone."""

    module: Any

    def __init__(
        self, module: nn.Module | None, function: Act, info: PolicyInfo, deterministic: bool
    ) -> None:
        super().__init__(module, function, info, deterministic)
        if isinstance(module, OnnxPolicy):  # which has a reset() even if it has no state
            self.has_memory = bool(module._states)

    def act(self, obs: Observation, state: Any = None, starts: Tensor | None = None) -> Decision:
        is_one = isinstance(obs, list)
        if state is not None and starts is not None:
            state = None if is_one else without_past(state, starts)
        given = obs[0] if isinstance(obs, list) else obs
        if self._takes_one_tensor and len(leaves := self.info.obs_spec.leaves()) == 1:
            given = pick(given, leaves[0][0])
        actions, state = self.module.step(given, state, self._deterministic)
        rows = 1 if is_one else len(state)
        output = torch.as_tensor(np.asarray(actions)[None] if is_one else actions)
        actions, scores, _ = _decision(output, rows, spec := self.info.action_spec, True)
        if np.isnan(state).any():  # which an argmax would hide
            scores = torch.from_numpy(state).reshape(rows, -1)
        actions = [action_array(actions, spec)[0]] if is_one else actions.to(self.device)
        return Decision(actions, scores, state)


class RecurrentAgentPolicy(SteppingPolicy, AgentPolicy):
    outputs_for = Policy.outputs_for


class SB3Policy(ModulePolicy):
    """Acts through `predict`, with a recurrent model's memory, and the masks of `env` if given."""

    module: LivePolicy

    def __init__(
        self, live: LivePolicy, info: PolicyInfo, deterministic: bool, env: object
    ) -> None:
        super().__init__(live, live, info, deterministic)
        self._env, self._form, self.missing_statistics = env, self._exact, live.missing_statistics
        self.has_memory, self._is_checked, self._takes_batches = live.is_recurrent, True, True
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


class FunctionPolicy(UsersPolicy):
    """A function gets what the environment gives."""

    def __init__(self, function: Act, info: PolicyInfo, deterministic: bool, env: object) -> None:
        super().__init__(None, function, info, deterministic)
        self._takes_tensors, self.device = device_of(env) is not None, device_of(env) or CPU

    def _act_at_once(self, obs: Observation, state: None, starts: Tensor | None) -> Decision:
        self._memory.reset(starts, self.device)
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
