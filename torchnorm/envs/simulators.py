"""One class for each kind of batched environment: how to recognize, reset and step it."""

import contextlib
import enum
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm import options
from torchnorm.envs.stack import attribute, core_of, has_attribute, is_a, is_from
from torchnorm.normalizers.inputs import Numbers
from torchnorm.spaces import Spec, to_spec

FINAL_OBS_KEYS = ("final_obs", "final_observation")
STEP_COUNTER = "common_step_counter"  # which drives the curricula of Isaac Lab and mjlab
_OLD_VEC_ENV = (
    "This looks like a VecEnv of rsl_rl 2 or older, and torchnorm takes those of rsl_rl 3 to 6. "
    "Pass the simulator without that wrapper."
)


class Autoreset(enum.Enum):
    """With the values of gymnasium's `AutoresetMode`."""

    NEXT_STEP = "NextStep"  # the step after an episode's last one only resets: a filler step
    SAME_STEP = "SameStep"  # the last step gives the next episode's first observation
    DISABLED = "Disabled"


class RawStep(NamedTuple):
    """As the simulator gave it. Where an episode is both, `terminated` wins."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


class Simulator:
    """A batch with gymnasium's `reset` and `step`, as most are. Other kinds say what differs.

    `env` is the outermost wrapper, and `core` is what lies inside all wrappers.
    """

    takes_wrappers = True  # whether a gymnasium wrapper can go around it
    likely_autoreset = Autoreset.SAME_STEP
    has_workers = False
    ends_on_success = False  # so that a learner must not take the end for a loss of all reward

    def __init__(self, env: Any) -> None:
        self.env, self.core = env, core_of(env)

    def is_of_this_kind(self) -> bool:
        env, core = self.env, self.core
        if is_a(env, "VectorEnv") or is_a(core, "VectorEnv"):
            return True
        if not (hasattr(core, "num_envs") and hasattr(core, "single_observation_space")):
            return False
        shown = getattr(env, "observation_space", None)
        single, batched = core.single_observation_space, getattr(core, "observation_space", None)
        is_unbatched = env is not core and batched is not None and shown == single != batched
        return not is_unbatched  # by a wrapper, as ManiSkill has one

    def require_usable(self) -> None:
        if attribute(self.env, "single_action_space") is None:
            name = type(self.env).__name__
            raise TypeError(f"{name} is a batch, so it needs a single_action_space.")

    @property
    def num_envs(self) -> int:
        return int(attribute(self.env, "num_envs"))

    def spaces(self) -> tuple[Spec, Spec]:
        """The observations and actions of one of its environments."""
        observations = attribute(self.env, "single_observation_space")
        return to_spec(observations), to_spec(attribute(self.env, "single_action_space"))

    @contextlib.contextmanager
    def member(self) -> Iterator[object]:
        """One of its environments, to look at, or None if it is not made of single ones."""
        yield None

    def autoreset(self) -> Autoreset:
        return self.known_autoreset() or self.likely_autoreset

    def known_autoreset(self) -> Autoreset | None:
        """None where it can only be assumed, and must be checked against the steps."""
        if attribute(self.env, "auto_reset") is False:  # a switch, which the metadata ignores
            return Autoreset.DISABLED
        # The attribute comes first: gymnasium writes the metadata into a dict that instances share.
        stated = getattr(self.core, "autoreset_mode", None)
        stated = stated or (getattr(self.env, "metadata", None) or {}).get("autoreset_mode")
        return None if stated is None else Autoreset(getattr(stated, "value", stated))

    def recover(self) -> None:
        """After a step has raised an error, make `reset` possible."""

    def reset(self, seed: int) -> Any:
        """Gives the observations."""
        return self.env.reset(seed=seed)[0]

    def reset_some(self, mask: Numbers | None) -> Any:
        """For a batch that does not reset its environments itself."""
        return self.env.reset(options={"reset_mask": mask})[0]

    def _episode_clock(self) -> Tensor | None:
        """How many steps each episode has had, in the simulator's own tensor."""
        elapsed = attribute(self.env, "episode_length_buf")
        return elapsed if isinstance(elapsed, Tensor) else None

    def stagger(self, seed: int) -> None:
        """Let the episodes that have just begun time out at different steps."""
        elapsed, limit = self._episode_clock(), attribute(self.env, "max_episode_length")
        if elapsed is not None and options.is_number(limit) and limit > 1 and self.num_envs > 1:
            starts = np.random.default_rng(seed).integers(int(limit), size=elapsed.shape)
            elapsed.copy_(elapsed.where(elapsed > 0, torch.from_numpy(starts).to(elapsed)))

    def in_mid_episode(self) -> np.ndarray | bool:
        """After `reset`: the environments whose episodes will be shorter than a whole one."""
        elapsed = self._episode_clock()
        return False if elapsed is None else elapsed.cpu().numpy() > 0

    def has_finite_horizon(self) -> bool:
        """Whether the time limit is a part of the task, so that nothing follows a time-out."""
        return getattr(getattr(self.core, "cfg", None), "is_finite_horizon", False) is True

    def lasting_state(self) -> dict[str, int]:
        """What outlasts episodes, and does not depend on the number of environments."""
        count = getattr(self.core, STEP_COUNTER, None)
        return {STEP_COUNTER: count} if isinstance(count, int) else {}

    def restore_lasting_state(self, state: Mapping[str, int]) -> None:
        if STEP_COUNTER in state and self.lasting_state():
            setattr(self.core, STEP_COUNTER, options.count_or_zero("counter", state[STEP_COUNTER]))

    def log(self, step: RawStep) -> Mapping[Any, Any]:
        """The simulator's own figures, such as each term of the reward. NaN stands for none."""
        log = step.info.get("log") if isinstance(step.info, Mapping) else None
        return log if isinstance(log, Mapping) else {}

    def step(self, action: object) -> RawStep:
        if len(result := self.env.step(action)) != 5:
            raise TypeError("env.step must return (obs, reward, terminated, truncated, info).")
        return RawStep(*result)

    def final_obs(self, info: Any) -> Any:
        """The last observations of the episodes that a step has ended, or None."""
        return next((info[key] for key in FINAL_OBS_KEYS if key in info), None)


class GymnasiumVector(Simulator):
    likely_autoreset = Autoreset.NEXT_STEP

    def is_of_this_kind(self) -> bool:
        return is_a(self.core, "VectorEnv")

    def known_autoreset(self) -> Autoreset | None:
        import gymnasium

        is_old = gymnasium.__version__.startswith("0.")
        return super().known_autoreset() or (Autoreset.SAME_STEP if is_old else None)


class SyncVector(GymnasiumVector):
    def is_of_this_kind(self) -> bool:
        return is_a(self.core, "SyncVectorEnv")

    @contextlib.contextmanager
    def member(self) -> Iterator[object]:
        yield self.core.envs[0]


class AsyncVector(GymnasiumVector):
    has_workers = True

    def is_of_this_kind(self) -> bool:
        return is_a(self.core, "AsyncVectorEnv")

    @contextlib.contextmanager
    def member(self) -> Iterator[object]:
        with contextlib.closing(self.core.env_fns[0]()) as env:
            yield env

    def recover(self) -> None:
        """A worker that has raised is gone, so all are started again."""
        from gymnasium.vector import AsyncVectorEnv

        core, own = self.core, vars(self.core)
        for process in core.processes:
            process.kill()
            process.join()
        names = inspect.signature(AsyncVectorEnv).parameters
        AsyncVectorEnv.__init__(core, **{name: own[name] for name in names if name in own})


class EnvPool(Simulator):
    def is_of_this_kind(self) -> bool:
        is_pool = is_from(self.core, "envpool") or self._is_asynchronous()
        return is_pool and super().is_of_this_kind()

    def _is_asynchronous(self) -> bool:
        return getattr(self.core, "is_async", False) is True

    def require_usable(self) -> None:
        if self._is_asynchronous():
            raise TypeError(
                "This envpool is asynchronous. Make it with batch_size equal to num_envs."
            )
        super().require_usable()

    def known_autoreset(self) -> Autoreset:
        return super().known_autoreset() or Autoreset.NEXT_STEP

    def reset(self, seed: int) -> Any:
        return self.env.reset()[0]  # it is seeded when it is made, and warns about a seed here


class Mjlab(Simulator):
    def is_of_this_kind(self) -> bool:
        return hasattr(getattr(self.core, "cfg", None), "auto_reset") and super().is_of_this_kind()

    def known_autoreset(self) -> Autoreset:
        if not self.core.cfg.auto_reset:
            return Autoreset.DISABLED
        return super().known_autoreset() or Autoreset.SAME_STEP

    def reset_some(self, mask: Any) -> Any:
        return self.env.reset(env_ids=mask.nonzero().flatten())[0]


class IsaacLab(Simulator):
    def is_of_this_kind(self) -> bool:
        return is_from(self.core, "isaaclab") and super().is_of_this_kind()

    def step(self, action: Any) -> RawStep:
        return super().step(action[:, None] if action.ndim == 1 else action)  # Discrete ones


class ManiSkill(Simulator):
    """Only its vector wrapper resets environments."""

    ends_on_success = True

    def is_of_this_kind(self) -> bool:
        is_maniskill = is_from(self.core, "mani_skill") or hasattr(
            self.core, "reconfiguration_freq"
        )
        return is_maniskill and super().is_of_this_kind()

    def require_usable(self) -> None:
        if not is_a(self.env, "VectorEnv"):
            raise TypeError(
                "A ManiSkill environment never resets itself. Pass ManiSkillVectorEnv(env) instead."
            )
        super().require_usable()

    def known_autoreset(self) -> Autoreset:
        if not is_a(self.env, "VectorEnv"):
            return Autoreset.DISABLED
        return super().known_autoreset() or Autoreset.SAME_STEP

    def reset_some(self, mask: Any) -> Any:
        return self.env.reset(options={"env_idx": mask.nonzero().flatten()})[0]

    def log(self, step: RawStep) -> Mapping[Any, Any]:
        if (success := step.info.get("final_info", step.info).get("success")) is None:
            return {}
        ended = step.terminated | step.truncated
        return {"charts/success_rate": success.float().where(ended, torch.nan)}


class RslRl(Simulator):
    """rsl_rl's `VecEnv`, as the simulators' wrappers for that library give one."""

    takes_wrappers = False

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self.can_reset = has_attribute(env, "reset")  # the simulators' wrappers add one

    def is_of_this_kind(self) -> bool:
        names = "get_observations", "num_actions", "num_envs"
        return all(has_attribute(self.env, name) for name in names)

    def require_usable(self) -> None:
        if isinstance(self.env.get_observations(), tuple):
            raise TypeError(_OLD_VEC_ENV)

    def spaces(self) -> tuple[Spec, Spec]:
        return _spec_of_batch(self.env.get_observations()), to_spec(int(self.env.num_actions))

    def known_autoreset(self) -> Autoreset:
        return Autoreset.SAME_STEP

    def recover(self) -> None:
        if not self.can_reset:
            raise RuntimeError(
                "The environment failed in a step and has no reset(). Make a new one, and resume."
            )

    def reset(self, seed: int) -> Any:
        if self.can_reset:
            self.env.reset()
        return self.env.get_observations()

    def step(self, action: object) -> RawStep:
        if len(result := self.env.step(action)) != 4:
            raise TypeError(f"env.step must return (obs, reward, dones, info). {_OLD_VEC_ENV}")
        obs, reward, dones, info = result
        terminated = dones = torch.as_tensor(dones)
        if "time_outs" in info:
            time_outs = torch.as_tensor(info["time_outs"], device=dones.device)
            terminated = dones.flatten().logical_and(time_outs.flatten() == 0)
        return RawStep(obs, reward, terminated, dones, info)


def _spec_of_batch(batch: object) -> Spec:
    if isinstance(batch, Tensor):
        return Spec("Box", tuple(batch.shape[1:]), str(batch.dtype).removeprefix("torch."))
    if not hasattr(batch, "items"):
        raise TypeError(f"get_observations() must give a TensorDict, not {type(batch).__name__}.")
    return to_spec({key: _spec_of_batch(entry) for key, entry in batch.items()})


# The first that fits is taken.
KINDS: list[type[Simulator]] = [RslRl, ManiSkill, IsaacLab, Mjlab, EnvPool]
KINDS += [SyncVector, AsyncVector, GymnasiumVector, Simulator]


def simulator_of(env: object) -> Simulator | None:
    """None for a single environment."""
    candidates = (kind(env) for kind in KINDS)
    return next((simulator for simulator in candidates if simulator.is_of_this_kind()), None)


def is_batched(env: object) -> bool:
    return simulator_of(env) is not None


def require_known(env: object) -> None:
    """Refuse what is neither one gymnasium environment nor a batch that can be stepped."""
    name = type(env).__name__
    if has_attribute(env, "step_async") and has_attribute(env, "env_method"):
        raise TypeError(
            f"{name} is SB3's kind of batch. Pass a gymnasium environment or gym.make_vec(...), "
            "or stay in SB3 with torchnorm.adapters.sb3."
        )
    if simulator := simulator_of(env):
        simulator.require_usable()
    elif not is_a(env, "Env") or _looks_batched(env):
        raise TypeError(
            f"{name} is not a kind of environment that torchnorm knows. Pass a gymnasium.Env, "
            "a gymnasium VectorEnv, rsl_rl's VecEnv, or a simulator with num_envs, "
            "single_observation_space and single_action_space."
        )


def _looks_batched(env: object) -> bool:
    count = getattr(core_of(env), "num_envs", 1)
    sizes = {leaf.shape[:1] for spec in spaces_of(env) for _, leaf in spec.leaves()}
    return bool(count != 1 and sizes == {(count,)})


def spaces_of(env: Any) -> tuple[Spec, Spec]:
    """The observations and actions of one environment, also in a batch."""
    if simulator := simulator_of(env):
        return simulator.spaces()
    return to_spec(env.observation_space), to_spec(env.action_space)


def device_of(env: object) -> torch.device | None:
    device = attribute(env, "device")
    return torch.device(device) if isinstance(device, str | torch.device) else None


def reset_mask(envs: int, given: Mapping[str, object] | None, env_ids: Numbers | None) -> Any:
    """Which environments a reset touches, or None for all. Read it first: `reset` removes it."""
    given = given or {}
    indices = given.get("env_idx") if env_ids is None else env_ids
    if indices is None:
        return given.get("reset_mask")
    indices = torch.as_tensor(indices).long()
    return torch.zeros(envs, dtype=torch.bool, device=indices.device).index_fill(0, indices, 1)
