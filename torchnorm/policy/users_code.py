"""What a user's module and function share: either may keep a memory, or take only one row."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.generators import own_randomness
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.normalizers.inputs import Observation
from torchnorm.policy.base import Decision, Policy, joined_decisions, rows_of
from torchnorm.policy.kept_memory import KeptMemory, copied
from torchnorm.spaces import pick

Act = Callable[[Any], object]


class UsersPolicy(Policy):
    """Code that was made for a single robot gets one row at a time, each with its own memory."""

    def __init__(
        self, module: nn.Module | None, function: Act, info: PolicyInfo, deterministic: bool
    ) -> None:
        super().__init__(module, info)
        self._function, self._deterministic = function, deterministic
        self._memory = KeptMemory(function, module)
        self.has_memory = self._memory.has_reset
        self._takes_batches: bool | None = None  # until the first has shown it

    @abc.abstractmethod
    def _act_at_once(self, obs: Observation, state: Any, starts: Tensor | None) -> Decision:
        """Calls the user's code on all rows."""

    @torch.no_grad()
    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        if isinstance(obs, list) or self._takes_batches or self._count_rows(obs) == 1:
            return self._act_at_once(obs, state, starts)
        if self._takes_batches is None:
            return self._act_on_first_batch(obs, starts)
        return self._act_row_by_row(obs, state, starts)

    def _count_rows(self, obs: Observation) -> int:
        return len(pick(obs, self.info.obs_spec.leaves()[0][0]))

    def _act_on_first_batch(self, obs: Observation, starts: Tensor | None) -> Decision:
        if not self._memory.resets_all_rows_at_once:
            try:
                decision = self._act_at_once(obs, None, starts)
            except Exception as failure:
                try:
                    self._require_separate_memories(obs)
                except Exception:  # so the batch was not the cause
                    raise failure from failure.__cause__
            else:
                self._takes_batches = True
                return decision
        else:
            self._require_separate_memories(obs)
        self._takes_batches = False
        return self._act_row_by_row(obs, None, starts)

    def _require_separate_memories(self, obs: Observation) -> None:
        """Refuses a policy whose action depends on more than what `KeptMemory` can set aside."""
        row, own, actions = rows_of(obs, slice(1), self.info.obs_spec), self._memory.values(), []
        try:
            self._memory.assign(copied(own))
            self._act_at_once(row, None, torch.ones(1, dtype=torch.bool))
            started = self._memory.values()
            for _ in range(2):
                self._memory.assign(copied(started))
                with own_randomness(0):
                    actions.append(self._act_at_once(row, None, None).actions.double())
        finally:
            self._memory.assign(own)
        if not torch.allclose(actions[0], actions[1], equal_nan=True):
            raise TypeError(
                "The policy has one memory for all environments of a batch. Let its reset() take "
                "`dones`, a flag for each environment, or give it a single environment."
            )

    def _act_row_by_row(self, obs: Observation, state: Any, starts: Tensor | None) -> Decision:
        """The state has a pair for each row: what the policy keeps, and what it passes on."""
        own, decisions = self._memory.values(), []
        state = state or [(copied(own), None) for _ in range(self._count_rows(obs))]
        try:
            for i, (kept, passed) in enumerate(state):
                self._memory.assign(kept)
                row = rows_of(obs, slice(i, i + 1), self.info.obs_spec)
                start = starts[i : i + 1] if starts is not None and starts[i] else None
                actions, scores, passed = self._act_at_once(row, passed, start)
                decisions.append(Decision(actions.clone(), scores, (self._memory.values(), passed)))
        finally:
            self._memory.assign(own)
        return joined_decisions(decisions)

    @contextlib.contextmanager
    def without_learning(self) -> Iterator[None]:
        memory = self._memory.restoring() if self._memory.has_reset else contextlib.nullcontext()
        with super().without_learning(), memory:
            yield
