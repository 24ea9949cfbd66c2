"""A run's random numbers. No generator's state is saved: each is seeded anew at every step."""

import contextlib

import numpy as np
import torch


class Randomness:
    """`generator` is for the algorithm's noise. Users' code, such as Dropout, gets torch's own."""

    def __init__(self, key: tuple[int, ...], device: torch.device) -> None:
        self.generator = torch.Generator(device)
        self._own_seed, self._global_seed = np.random.SeedSequence(key).generate_state(2).tolist()
        self._gpus = [torch.empty(0, device=device).get_device()] if device.type == "cuda" else []

    def forked(self) -> contextlib.AbstractContextManager[None]:
        """Leaves torch's generators as they were before the run."""
        return torch.random.fork_rng(devices=self._gpus)

    def seed(self, step: int) -> None:
        self.generator.manual_seed(self._own_seed + step)
        torch.default_generator.manual_seed(self._global_seed + step)
        for gpu in self._gpus:
            torch.cuda.default_generators[gpu].manual_seed(self._global_seed + step)
