"""What a trainer needs of its environments, whatever kind they are."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.stack import core_of
from torchnorm.normalizers.state import MAX_ABS
from torchnorm.spaces import Spec

PLACEHOLDER_RADIUS = 20  # half the range of an action; real ranges are rarely wider
BAD_VALUES = (
    "The environment gave NaN, infinity or a huge value. Such steps are left out, and counted in "
    "the trainer's `skipped_steps`."
)
LOSSY_CAST = (
    "The environment's space has an integer dtype, but its observations hold other values, which "
    "the cast cuts off. Correct the space's dtype, or the observations."
)
_CLAIM = "_torchnorm_claim"
DIVERGED = "Training diverged; the last checkpoint is unchanged. Lower learning_rate."


class Transition(NamedTuple):
    """One step of all environments: raw tensors on the training device, with a row for each."""

    obs: Any
    """The observations before the step."""
    action: Tensor
    """The actions, as the environments take them."""
    reward: Tensor
    """The rewards, unscaled."""
    next_obs: Any
    """The observations after the step. Where an episode ended this is its last observation, or
    `obs` if the simulator does not give that.
    """
    terminated: Tensor
    """Whether the episode ended by itself, and not by a time limit."""
    ended: Tensor
    """Terminated, truncated or not valid: the next step does not follow from this one."""
    valid: Tensor
    """False after a NaN or a huge value, and for a step in which an environment only resets."""


class Episode(NamedTuple):
    """A finished episode."""

    total_reward: float
    """The sum of its rewards, neither scaled nor discounted."""
    length: int
    """Its number of steps."""
    env: int
    """The index of its environment."""
    steps_ago: int
    """How many steps that environment has taken since."""


class CutEpisode(Episode):
    """An episode up to a bad value, such as a reward of NaN."""


Listener = Callable[[Transition], None]


class Seeded(Protocol):
    """What a probe's recorder needs of a source."""

    has_seeds: bool  # whether each episode follows from a seed, which a batch's do not

    def seed_of(self, step: Transition) -> int:
        """Gives the seed of the first environment's episode in the step just taken."""


class Playable(Seeded, Protocol):
    """What `play` needs of a source."""

    num_envs: int

    def observation(self) -> Any:
        """Gives a batch of tensors, or a list with one observation as its environment gave it."""

    def starts(self) -> Tensor | None:
        """Flags the environments whose next action is an episode's first. None means none."""

    def step(self, action: Any, *, is_sound: Any) -> Transition:
        """Where `is_sound` is false, the episode is cut off."""

    def finished_episodes(self) -> list[Episode]: ...


class Source(Seeded, Protocol):
    """Steps environments as one batch for a trainer.

    It hides how they reset, marks steps with bad values, and adds up each episode's return.
    """

    num_envs: int
    skipped_steps: int  # those with a bad value, as of the last `finished_episodes`

    def observation(self) -> Any: ...

    def step(self, action: Tensor, record: Listener | None = None) -> Transition:
        """`record` is given the transition, inside the source's own graph if it has one."""

    def info(self) -> Any:
        """What the environments gave with the last step."""

    def figures(self) -> dict[str, float]:
        """The means of the simulator's own log since the last call."""

    def is_on_host(self) -> bool:
        """Whether `finished_episodes` is cheap enough for every step."""

    def finished_episodes(self) -> list[Episode]:
        """Those since the last call, oldest first. Like `figures`, it reads from the device."""

    def restart(self, steps: int) -> None:
        """Abandon the running episodes, for ones that a run of `steps` has not played."""

    def state_dict(self) -> dict[str, object]:
        """Call `finished_episodes` first."""

    def load_state_dict(self, state: dict[str, object]) -> list[int]:
        """Returns the environments that did not come back to their saved state."""

    def doubt_after_restoring(self) -> str | None:
        """Why environments that show their saved observations may still be in another state."""

    def why_not_restored(self) -> str: ...

    def close(self) -> None: ...


def claim(envs: Sequence[object]) -> types.SimpleNamespace:
    """Marks environments as a trainer's. `is_disturbed` turns true when another plays in one.

    The mark lives on each environment, and is of a built-in class so that they pickle as before.
    """
    mark = types.SimpleNamespace(is_disturbed=False)
    for env in envs:
        take_over(env)
        vars(core_of(env))[_CLAIM] = mark
    return mark


def take_over(env: object) -> None:
    """Call before stepping `env`. A trainer that was using it then starts its episodes anew."""
    if (mark := getattr(core_of(env), "__dict__", {}).get(_CLAIM)) is not None:
        mark.is_disturbed = True


def indexable_dtype(leaf: Spec) -> str:
    """torch can neither index with the wider unsigned types nor mix them with others."""
    return {"uint16": "int32", "uint32": "int64", "uint64": "int64"}.get(leaf.dtype, leaf.dtype)


def tensor_dtype(leaf: Spec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, indexable_dtype(leaf))
    return dtype


def largest_value(leaf: Spec) -> float:
    """Past this a value is bad: huge, or infinite once it has the space's dtype."""
    return 65504.0 if leaf.dtype == "float16" else MAX_ABS


def seed_for(*key: int) -> int:
    """Below 2**31, where evaluation's seeds begin."""
    return int(np.random.SeedSequence(key).generate_state(1)[0] >> 1)


def action_array(action: Tensor | np.ndarray, spec: Spec) -> np.ndarray:
    """In the space's dtype, on the host."""
    if isinstance(action, Tensor):
        action = action.float() if action.dtype == torch.bfloat16 else action
        action = action.numpy() if action.is_cpu else action.cpu().numpy()
    if action.dtype == spec.dtype:
        return action
    # Bounds rounded to another precision may lie outside the space's own.
    return np.clip(action.astype(float), *spec.bounds()).astype(spec.dtype)


def require_shape(name: str, shape: Sequence[int], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"The environment's {name} has shape {tuple(shape)}, not {expected}.")
