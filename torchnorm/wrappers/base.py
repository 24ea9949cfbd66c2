"""What all wrappers have in common: a module that they own or borrow, and that can be found."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch

from torchnorm import options
from torchnorm.envs.simulators import simulator_of
from torchnorm.envs.stack import core_of, is_from, normalized_by
from torchnorm.normalizers.base import normalizers_in
from torchnorm.normalizers.inputs import Numbers
from torchnorm.normalizers.stats import Moments
from torchnorm.options import Default
from torchnorm.wrappers.rms import RmsSlot

GYMNASIUM_PRIOR = 1e-4
# Before gymnasium 1.0 a batch is an `Env`, which the plain wrappers take.
_BATCH_WRAPPERS = "torchnorm.wrappers" + ".vector" * (not issubclass(gym.vector.VectorEnv, gym.Env))
WRAP_THE_BATCH = f"Wrap the vector environment with {_BATCH_WRAPPERS} instead."
EPSILON = Default(1e-8)


class Borrowed:
    """Carries `norm=` through the deep copies that `env.spec` makes of a wrapper's arguments."""

    def __init__(self, norm: Moments) -> None:
        self.norm = norm

    def __deepcopy__(self, memo: dict[int, Any]) -> "Borrowed":
        # The module is in the memo only if the whole environment is being copied.
        return Borrowed(memo[id(self.norm)]) if id(self.norm) in memo else self


def check_epsilon(epsilon: float) -> None:
    if epsilon <= 0:
        raise gym.error.InvalidBound(f"`epsilon` should be strictly positive. Received {epsilon}")


def _require_gymnasiums_interface() -> None:
    """Refuses a gym whose `reset` gives no info, and whose `step` has one flag."""
    version = sys.modules["gym"].__version__
    if not version.startswith("0.26"):
        raise TypeError(f"The wrappers need gymnasium or gym 0.26, but this is gym {version}.")


class Normalizing(gym.utils.RecordConstructorArgs):
    """Users pickle wrappers, so their attributes keep the names of release 1."""

    env: Any

    def _wrap(self, base: Any, env: object) -> None:
        """gymnasium's constructors insist on its own classes, which a simulator need not be."""
        simulator, is_vector = simulator_of(env), isinstance(env, gym.vector.VectorEnv)
        if is_from(env, "gym"):
            _require_gymnasiums_interface()
        if (simulator or is_from(env, "gym")) and not (isinstance(env, gym.Env) or is_vector):
            if simulator and not simulator.takes_wrappers:
                raise TypeError(
                    "Wrap the simulator first, and give the result to rsl_rl's wrapper."
                )
            base.__init__(self, gym.Env() if base is gym.Wrapper else gym.vector.VectorEnv())
            self.env = env
        elif base is gym.Wrapper and is_vector and not isinstance(env, gym.Env):
            raise TypeError(
                f"This {type(env).__name__} is a vector environment. Import "
                f"{type(self).__name__} from torchnorm.wrappers.vector instead."
            )
        else:
            base.__init__(self, env)

    def _take_module(
        self,
        kind: Any,
        norm: object,
        what: str,
        collect_only: bool,
        arguments: Mapping[str, object],
    ) -> Any:
        """Check a borrowed module, or return None if the wrapper must make its own."""
        self._update_running_mean = True
        self._collect_only = collect_only = options.flag("collect_only", collect_only)
        self._is_borrowed = norm is not None
        if not collect_only and (other := normalized_by(self.env, what)):
            warnings.warn(
                f"The {what} are normalized twice: {other} already does it. Remove one wrapper.",
                stacklevel=4,
            )
        if norm is None:
            return None
        norm = norm.norm if isinstance(norm, Borrowed) else norm
        if not isinstance(norm, kind):
            raise TypeError(f"norm= must be a {kind.__name__}, got {type(norm).__name__}.")
        for name, value in arguments.items():
            if (
                value is not None
                and not isinstance(value, Default)
                and value != getattr(norm, name)
            ):
                raise ValueError(
                    f"The wrapper got {name}={value}, but norm= has {getattr(norm, name)}. "
                    "Set it on the module alone."
                )
        return norm

    def _install(self, norm: Moments, arguments: dict[str, Any]) -> None:
        self._module = norm
        self._statistics = RmsSlot(norm, self._is_borrowed)
        if self._is_borrowed:
            recorded: dict[str, Any] = {"norm": Borrowed(norm)}
        else:
            recorded = {k: float(v) for k, v in arguments.items() if v is not None}
            for leaf in normalizers_in(norm):
                leaf.running_count.fill_(GYMNASIUM_PRIOR)
                leaf._sync_history.mark()
            if isinstance(device := getattr(core_of(self.env), "device", None), str | torch.device):
                norm.to(device)
        if self._collect_only:
            recorded["collect_only"] = True
        gym.utils.RecordConstructorArgs.__init__(self, **recorded)

    def _reset_env(self, seed: object, reset_options: object, env_ids: Numbers | None) -> Any:
        chosen = {} if env_ids is None else {"env_ids": env_ids}  # as in mjlab and Isaac Lab
        return self.env.reset(seed=seed, options=reset_options, **chosen)

    def _start_using(self) -> None:
        """Called from `reset`: an error in a worker's constructor would not reach the user."""
        norm, process = self._module, multiprocessing.current_process()
        in_worker = process.daemon or process.name.startswith("Worker<")
        if in_worker and self._is_borrowed and norm._home_pid != os.getpid() and not norm.is_frozen:
            raise RuntimeError(
                "norm= was copied into a worker process, where it would drift away from the "
                f"agent's. {WRAP_THE_BATCH}"
            )
        self._set_applying(not self._collect_only)

    def _set_applying(self, applying: bool) -> None:
        """Tell the module, so that it can warn if a network calls it too."""
        for norm in {self._module, *normalizers_in(self._module)}:
            norm._alerts.set_applied_by(self, applying)

    def close(self, **kwargs: object) -> Any:
        """Close the environment, passing `kwargs` on to it."""
        self._set_applying(False)
        return self.env.close(**kwargs)

    @property
    def update_running_mean(self) -> bool:
        """Set it to False to stop learning. `freeze()` on the module has the same effect."""
        return self._update_running_mean

    @update_running_mean.setter
    def update_running_mean(self, setting: bool) -> None:
        self._update_running_mean = options.flag("update_running_mean", setting)
