"""`act` and `reset`, for a policy whose `step` takes its state and gives the next."""

from typing import Any

import numpy as np

from torchnorm.normalizers.inputs import CPU, Numbers, Observation, as_tensor, read_flags


class Stepping:
    """Keeps the state between calls of `act`. `save` leaves it out, so a loaded one begins anew."""

    def step(
        self, obs: Observation, state: object = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray]:
        raise NotImplementedError

    def act(self, obs: Observation, deterministic: bool = True) -> Any:
        """The action to pass to `env.step`, as NumPy. The policy remembers `obs` until `reset`.

        Args:
            obs: One raw observation, or a batch.
            deterministic: If false, the action is sampled.
        """
        own = self.__dict__  # a module's `__setattr__` would take as long as the kernel
        action, own["_state"] = self.step(obs, own.get("_state"), deterministic)
        return action

    def reset(self, dones: Numbers | None = None) -> None:
        """Forget the past, as is needed whenever an episode starts.

        Args:
            dones: For a batch, one flag for each row that starts anew. By default all do, and the
                next batch may have another size.
        """
        if dones is None or (state := vars(self).get("_state")) is None:
            vars(self).pop("_state", None)
        else:
            vars(self)["_state"] = without_past(state, dones)


def without_past(state: np.ndarray, dones: Numbers) -> np.ndarray:
    """Gives the state with zeros in the flagged rows."""
    rows = state.shape[:-1]
    return np.where(read_flags(dones, rows, CPU, "dones", True).reshape(*rows, 1), 0, state)


def state_array(state: object) -> np.ndarray:
    """Gives a caller's state as a contiguous array of float32."""
    if isinstance(state, tuple):
        raise TypeError("The state is one array, as step() has returned it, and not a tuple.")
    if not isinstance(state, np.ndarray):
        state = as_tensor(state, CPU).float().numpy(force=True)
    return np.ascontiguousarray(state, np.float32)
