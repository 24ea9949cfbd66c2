"""How other libraries normalize, and what they call their statistics.

The importers and the adapters both read this table.
"""

import dataclasses
from typing import Literal

from torchnorm.importers.statistics import finite_or_none
from torchnorm.normalizers.obs import ObsNorm


@dataclasses.dataclass(frozen=True)
class Formula:
    """`mean`, `spread` and `count` are names in the library's state; `eps` and `clip`, defaults."""

    mean: str
    spread: str
    count: str
    # `eps` gives sqrt(var + e), `std_offset` sqrt(var) + e, and `std_floor` max(sqrt(var), e).
    eps_setting: Literal["eps", "std_offset", "std_floor"]
    eps: float
    clip: float | None
    has_variance: bool = True  # if not, `spread` is the standard deviation

    @property
    def state_names(self) -> tuple[str, str, str]:
        return self.mean, self.spread, self.count

    def settings(self, eps: float | None, clip: float | None) -> dict[str, float | None]:
        """In `ObsNorm`'s terms. None is the library's default, and an infinite clip is no clip."""
        return {
            "eps": 0.0,
            self.eps_setting: self.eps if eps is None else eps,
            "clip": finite_or_none(self.clip if clip is None else clip),
        }

    def obs_norm(
        self, shape: tuple[int, ...], eps: float | None = None, clip: float | None = None
    ) -> ObsNorm:
        """A blank normalizer with this formula."""
        norm = ObsNorm(shape)
        norm._write_settings(**self.settings(eps, clip))
        return norm


FORMULAS = {
    "rsl_rl": Formula(
        mean="_mean",
        spread="_std",
        count="count",
        eps_setting="std_offset",
        eps=1e-2,
        clip=None,
        has_variance=False,
    ),
    "rl_games": Formula(
        mean="running_mean",
        spread="running_var",
        count="count",
        eps_setting="eps",
        eps=1e-5,
        clip=5.0,
    ),
    "skrl": Formula(
        mean="running_mean",
        spread="running_variance",
        count="current_count",
        eps_setting="std_offset",
        eps=1e-8,
        clip=5.0,
    ),
    "TorchRL": Formula(
        mean="loc", spread="var", count="count", eps_setting="std_floor", eps=1e-4, clip=None
    ),
}
