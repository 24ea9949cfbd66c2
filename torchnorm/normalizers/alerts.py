"""The warnings of one normalizer. Each is given once, and none makes a GPU wait."""

import math
import warnings
import weakref

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels.interface import Buffers, Values
from torchnorm.kernels.memory import check_buffers, check_memory
from torchnorm.kernels.torch_backend import is_learning
from torchnorm.kernels.torch_internals import is_readable, is_unwritten
from torchnorm.normalizers.inputs import CPU, as_tensor, is_compiling
from torchnorm.normalizers.readings import Readings
from torchnorm.normalizers.state import decode_setting

MANY_USES = 20_000  # well past a first rollout, which an on-policy agent collects without data
SHORTEST_EPISODE = 10
PASSED_OVER = (
    "A load with strict=False has passed over this normalizer, so it has no statistics, and the "
    "weights would get raw values. Load a state that has them. To learn new ones, call update(), "
    "or reset() to go on without."
)


class WarnedOnce(set[str]):
    """The topics that have had their warning."""

    def warn(
        self,
        topic: str,
        message: str,
        category: type[Warning] = RuntimeWarning,
        stacklevel: int = 1,
    ) -> None:
        if topic not in self:
            self.add(topic)
            warnings.warn(message, category, stacklevel=stacklevel + 1)


class Alerts:
    def __init__(self, owner: str) -> None:
        self.owner = owner  # the normalizer's class name
        self.given = WarnedOnce()
        self.readings = Readings(owner)
        self.skips_loaded = 0.0  # those came with a file, and were reported where they happened
        self.wrappers: tuple[weakref.ref[object], ...] = ()  # those that hand out the output
        self.uses = 0  # calls that normalized without learning
        self.has_run_compiled = False  # where uses cannot be counted
        self.may_be_blank = True  # until a call finds that it is not
        self.was_passed_over = False  # by a load, while it was blank
        self.chosen: set[str] = set()  # which of gamma and clear the user gave
        self._blank_batches = 0

    def start_over(self, skipped: Tensor) -> None:
        self.given.clear()
        self.was_passed_over = self.has_run_compiled = False
        self.readings = Readings(self.owner)  # a load may have replaced the buffers
        self.uses, self.may_be_blank, self._blank_batches = 0, True, 0
        self.skips_loaded = float(skipped.sum()) if is_readable(skipped) else 0.0

    def set_applied_by(self, wrapper: object, applying: bool) -> None:
        others = tuple(ref for ref in self.wrappers if ref() not in (None, wrapper))
        self.wrappers = (*others, weakref.ref(wrapper)) if applying else others

    def check_at_save(self, buffers: Buffers) -> None:
        """The checks that read a GPU's values. Saving waits for the GPU anyway."""
        check_buffers(buffers)
        self.warn_about_skips(buffers["skipped_count"])
        if "running_var" in buffers:
            self.warn_if_impossible(buffers)
            self._warn_if_never_updated(buffers)

    def warn_about_skips(self, skipped: Tensor) -> None:
        if not is_readable(skipped) or "skips" in self.given:
            return
        if (skips := float(skipped.sum()) - self.skips_loaded) > 0:
            self.given.warn(
                "skips",
                f"{self.owner} kept {skips:.0f} NaN, infinite or too large value(s) out "
                "of its statistics. Check the environment; `skipped` counts further ones.",
                stacklevel=4,
            )

    def warn_if_impossible(self, buffers: Buffers) -> None:
        """For statistics that no data can give. `numba_moments.is_impossible` has the same rule."""
        if is_readable(buffers["running_var"]) and "impossible" not in self.given:
            mean, var, count = _moments(buffers)
            is_finite = np.isfinite(mean) & np.isfinite(var) & np.isfinite(count)
            if not (is_finite & (var >= 0) & (count >= 0) & ((var > 0) | (count > 0))).all():
                self.warn_about_impossible_state()

    def warn_about_impossible_state(self) -> None:
        self.given.warn(
            "impossible",
            f"This {self.owner} holds statistics that no data gives, such as a count and a "
            "variance of 0, so its output is wrong. Something has overwritten its buffers. A "
            "target network's update does so to a normalizer that both networks share: blend "
            "only parameters.",
            stacklevel=5,
        )

    def count_use(self, buffers: Buffers) -> None:
        self.uses += 1
        if self.uses == MANY_USES:
            count = buffers["running_count"]
            if count.is_cpu or is_unwritten(count):  # as in `warn_if_blank`
                self._warn_if_never_updated(buffers)

    def note_compiled_use(self) -> None:
        """Sets a flag, which Dynamo does again at each call. A count would make it recompile."""
        from torchnorm.kernels import while_compiling

        if while_compiling.may_set_attributes():
            self.has_run_compiled = True

    def _warn_if_never_updated(self, buffers: Buffers) -> None:
        is_used = self.uses >= MANY_USES or self.has_run_compiled
        if not is_used or "unfed" in self.given or not is_readable(buffers["settings"]):
            return
        mean, var, count = _moments(buffers)
        is_frozen = decode_setting(buffers["settings"].tolist(), "frozen")
        if not (count.any() or mean.any() or (var != 1).any() or is_frozen):
            use = "in compiled code" if self.has_run_compiled else f"{self.uses} times"
            self.given.warn(
                "unfed",
                f"This {self.owner} has been called {use} and has never had data, so it does not "
                "normalize. A call never learns: use update() or observe(), or load its state. In "
                "a target network, use torchnorm.tie(online, target).",
                stacklevel=5,
            )

    def note_use_while_blank(self, buffers: Buffers, may_be_training: bool) -> None:
        """One batch with gradients on may only be finding out a network's shapes. Two train it."""
        count = buffers["running_count"]
        if not (count.is_cpu or is_unwritten(count)) or (count.is_cpu and count.numpy().any()):
            self.may_be_blank = False
        elif may_be_training and _is_known_to_learn(buffers):
            self._blank_batches += 1
            if self._blank_batches == 2:
                self.may_be_blank = False
                self.given.warn(
                    "blind",
                    f"This {self.owner} has no data yet, so it only clips, and a network that is "
                    "trained on its output may see nothing but the limits. Call update() on the "
                    "first observations before the first gradient step.",
                    stacklevel=7,
                )

    def warn_about_stacked_copies(self) -> None:
        self.given.warn(
            "stacked",
            f"This {self.owner} is being trained under vmap with stacked copies of its statistics, "
            "as tensordict.from_modules makes them. update() does not reach those, so they go "
            "stale. Keep one normalizer outside the stacked networks, and give them its output.",
            stacklevel=7,
        )

    def warn_if_blank(self, count: Tensor) -> None:
        # Reading a GPU's count is a host sync, so it is done only if nothing ever wrote to it.
        if is_readable(count) and "blank" not in self.given:
            check_memory(count, "The normalizer's running_count")
            if (count.is_cpu or is_unwritten(count)) and not count.any():
                self.given.warn(
                    "blank",
                    f"{self.owner}.observe() is in eval mode and has seen no data, so it "
                    "does not normalize. Load its state, or call train().",
                    UserWarning,
                    stacklevel=3,
                )
            self.given.add("blank")  # one look is enough

    def warn_if_an_episode(self, *ends: Values | None) -> None:
        """For a first step in which the last of many environments ends, and no other."""
        if is_compiling():
            return
        flags = [
            as_tensor(x, CPU).flatten().bool() for x in ends if x is not None and _is_on_host(x)
        ]
        ended = torch.stack(flags).any(0) if flags else torch.zeros(0)
        if len(ended) >= SHORTEST_EPISODE and ended[-1] and ended.sum() == 1:
            self.given.warn(
                "episode",
                f"{self.owner} takes these {len(ended)} rewards for one step of as many "
                "environments, but they look like an episode. For recorded steps, call "
                "reset(), and then update_from_trajectory().",
                stacklevel=6,
            )

    def warn_if_replacing(self, settings: Tensor, loaded: Tensor) -> None:
        """Warns of a rule that the user chose, and that the rest of the script may still use."""
        for name in sorted(self.chosen) if is_readable(settings) and is_readable(loaded) else ():
            own, saved = (decode_setting(values.tolist(), name) for values in (settings, loaded))
            # A cast of the whole state_dict may have rounded gamma.
            if not (math.isclose(own, saved, rel_tol=1e-6) if name == "gamma" else own == saved):
                warnings.warn(
                    f"This {self.owner} was given {name}={own!r}, but now has {saved!r}, with "
                    "which the loaded statistics were learned. Use that in the rest of your "
                    "script too, or learn the rewards' scale anew with another RewardNorm.",
                    stacklevel=2,
                )

    def warn_if_applied_by_wrapper(self) -> None:
        if any(wrapper() for wrapper in self.wrappers):
            self.given.warn(
                "twice",
                f"This {self.owner} is applied by an environment wrapper and is called "
                "here too, so values may be normalized twice. Call it in one place, or give the "
                "wrapper collect_only=True.",
                UserWarning,
                stacklevel=3,
            )


def _is_known_to_learn(buffers: Buffers) -> bool:
    """A GPU's values are not read: that is a host sync, which breaks a CUDA graph's capture."""
    switches = buffers["settings"], buffers["pause_depth"]
    if buffers["settings"].is_cpu:
        return bool(is_learning(buffers["running_count"], *switches))
    return all(map(is_unwritten, switches))


def _moments(buffers: Buffers) -> list[np.ndarray]:
    names = "running_mean", "running_var", "running_count"
    return [buffers[name].detach().cpu().double().numpy() for name in names]


def _is_on_host(values: Values) -> bool:
    return not isinstance(values, Tensor) or (values.is_cpu and is_readable(values))
