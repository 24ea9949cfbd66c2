"""A run's random numbers. No generator's state is saved: each is seeded anew at every step."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

_AS_IT_IS = contextlib.nullcontext()


class Randomness:
    """`generator` is for the algorithm's noise. Users' code draws from torch's own generators.

    For a batch those are seeded at every step. A single environment may seed them itself, in its
    reset, so there they are swapped in only while a user's network runs.
    """

    def __init__(self, key: tuple[int, ...], device: torch.device, is_batch: bool) -> None:
        self.generator = torch.Generator(device)
        self._own_seed, self._global_seed = np.random.SeedSequence(key).generate_state(2).tolist()
        self._gpus = [torch.empty(0, device=device).get_device()] if device.type == "cuda" else []
        self._is_batch, self._step = is_batch, 0

    def forked(self) -> contextlib.AbstractContextManager[None]:
        """Around all steps: leaves torch's generators as they were before."""
        return torch.random.fork_rng(devices=self._gpus) if self._is_batch else _AS_IT_IS

    def seed(self, step: int) -> None:
        self._step = step
        self.generator.manual_seed(self._own_seed + step)
        if self._is_batch:
            self._seed_torch()

    def for_networks(self, are_stock: bool) -> contextlib.AbstractContextManager[None]:
        return _AS_IT_IS if self._is_batch or are_stock else self._swapped_in()

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=self._gpus):
            self._seed_torch()
            yield

    def _seed_torch(self) -> None:
        torch.default_generator.manual_seed(self._global_seed + self._step)
        for gpu in self._gpus:
            torch.cuda.default_generators[gpu].manual_seed(self._global_seed + self._step)
