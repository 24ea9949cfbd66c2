"""The warnings of one normalizer. Each is given once, and none makes a GPU wait."""

import warnings
import weakref
from typing import Any

from torch import Tensor

from torchnorm.kernels.dispatch import is_readable


class Alerts:
    def __init__(self, owner: str) -> None:
        self.owner = owner  # the normalizer's class name
        self.given: set[str] = set()
        self.skips_loaded = 0.0  # those came with a file, and were reported where they happened
        self.wrappers: tuple[weakref.ref[Any], ...] = ()  # those that hand out the output

    def start_over(self, skipped: Tensor) -> None:
        self.given.clear()
        self.skips_loaded = float(skipped.sum()) if is_readable(skipped) else 0.0

    def set_applied_by(self, wrapper: Any, applying: bool) -> None:
        others = tuple(ref for ref in self.wrappers if ref() not in (None, wrapper))
        self.wrappers = (*others, weakref.ref(wrapper)) if applying else others

    def about_skips(self, skipped: Tensor) -> None:
        if not is_readable(skipped) or "skips" in self.given:
            return
        if (skips := float(skipped.sum()) - self.skips_loaded) > 0:
            self.given.add("skips")
            warnings.warn(
                f"{self.owner} kept {skips:.0f} NaN, infinite or too large value(s) out "
                "of its statistics. Check the environment; `skipped` counts further ones.",
                RuntimeWarning,
                stacklevel=4,
            )

    def if_blank(self, count: Tensor) -> None:
        # Reading a GPU's count is a host sync, so it is done only if nothing ever wrote to it.
        if is_readable(count) and "blank" not in self.given:
            self.given.add("blank")
            if (count.is_cpu or count._version == 0) and not count.any():
                warnings.warn(
                    f"{self.owner}.observe() is in eval mode and has seen no data, so it "
                    "does not normalize. Load its state, or call train().",
                    stacklevel=3,
                )

    def if_applied_by_wrapper(self) -> None:
        if "twice" not in self.given and any(wrapper() for wrapper in self.wrappers):
            self.given.add("twice")
            warnings.warn(
                f"This {self.owner} is applied by an environment wrapper and is called "
                "here too, so values may be normalized twice. Call it in one place, or give the "
                "wrapper collect_only=True.",
                stacklevel=3,
            )
