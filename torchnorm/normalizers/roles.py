"""Tells by its name whose normalizer one is, and whether a policy uses the actor's."""

import enum
import re
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from torchnorm.generators import own_randomness
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import centre_and_divisor
from torchnorm.normalizers.tying import outermost_normalizers
from torchnorm.spaces import Spec

_OTHER_NETWORKS = {"amp", "rnd", "disc", "discriminator"}
_NO_OBSERVATIONS = {"value", "val", "reward", "return", "returns", "advantage"}
_NO_OBSERVATIONS |= {"action", "actions"}
_CRITICS = {"critic", "value", "vf", "privileged", "teacher", "assymetric", "asymmetric", "central"}
_TRIAL_SHIFTS = 1, 1, 1, 3, 3, 3, 9, 9  # of the mean, in standard deviations


class Role(enum.IntEnum):
    """Whose normalizer it is, judged by its name. The lower, the likelier a user wants it."""

    ACTOR = 0
    CRITIC = 1
    OTHER = 2

    def __str__(self) -> str:
        return (
            "the actor's observations",
            "a critic's or teacher's observations",
            "values, rewards or another network's inputs",
        )[self]


def role_of(name: str, all_names: Collection[str]) -> Role:
    owner, _, own_name = name.rpartition(".")
    words = _words(name.lower().replace("actor_critic", ""))
    if _words(own_name) & _NO_OBSERVATIONS or words & _OTHER_NETWORKS:
        return Role.OTHER
    # In skrl 1 the policy took "states". Since skrl 2 they are what only the critic sees.
    has_sibling = f"{owner}.observation_preprocessor".lstrip(".") in all_names
    is_state = own_name == "state_preprocessor" and has_sibling
    if words & _CRITICS or is_state or own_name == "shared_state_preprocessor":
        return Role.CRITIC
    return Role.ACTOR


def _words(name: str) -> set[str]:
    return set(re.split("[._]", name))


def actor_norms(module: nn.Module) -> dict[ObsNorm, str]:
    """Gives the normalizers that, by their names, may be for the actor's observations."""
    named = dict(module.named_modules(remove_duplicate=False))
    return {
        norm: name
        for name, norm in named.items()
        if isinstance(norm, ObsNorm) and norm._buffers and role_of(name, named) is Role.ACTOR
    }


def observation_norms(module: nn.Module) -> dict[ObsNorm, str]:
    """Gives the outermost `ObsNorm`s, except those that are named as for actions or values."""
    return {
        norm: name
        for name, norm in outermost_normalizers(module).items()
        if isinstance(norm, ObsNorm) and role_of(name, ()) is not Role.OTHER
    }


def trained_for(norms: dict[ObsNorm, str], spec: Spec) -> dict[ObsNorm, str]:
    """Keeps those that have seen data, and fit the observation, an entry, or one's frames."""
    shapes = {leaf.shape[i:] for _, leaf in spec.leaves() for i in range(len(leaf.shape) or 1)}
    shapes.add((spec.total_size,))
    return {n: name for n, name in norms.items() if n._sample().shape in shapes and not is_blank(n)}


def calls_so_far(norms: Collection[ObsNorm]) -> int:
    return sum(norm._alerts.uses for norm in norms)


def change_the_outputs(norms: Collection[ObsNorm], outputs: Callable[[], list[Tensor]]) -> bool:
    """Tells whether other means change the outputs, which shows a use that is no plain call."""

    def outputs_now() -> list[Tensor]:
        with own_randomness(0):
            return [output.double().nan_to_num() for output in outputs()]

    usual, generator = outputs_now(), torch.Generator().manual_seed(0)
    statistics = {norm: centre_and_divisor(norm) for norm in norms}
    try:
        for size in _TRIAL_SHIFTS:
            for norm, (mean, divisor) in statistics.items():
                shift = torch.randn(mean.shape, generator=generator, device="cpu").to(mean)
                norm._overwrite_learned({"running_mean": mean + size * shift * divisor})
            if not all(map(torch.equal, outputs_now(), usual)):
                return True
    finally:
        for norm, (mean, _) in statistics.items():
            norm._overwrite_learned({"running_mean": mean})
    return False


def never_called(norms: dict[ObsNorm, str]) -> ValueError:
    """Gives the refusal of a policy that would run without these statistics."""
    name = next(iter(norms.values()))
    return ValueError(
        f"The part that acts never calls the module's ObsNorm {name!r}, so it would get raw "
        "observations. Give nn.Sequential(normalizer, actor), or as policy= a method that calls "
        "both. If a wrapper with norm= applies it, evaluate, save and verify also take the "
        "environment in that wrapper."
    )
