"""A class of a user's own, which stored pickles name by this path."""

import torch
from torch import nn

import torchnorm


class EveryNormalizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.flat = torchnorm.ObsNorm(3, clip=2, until=1000)
        self.nested = torchnorm.ObsNorm({"pixels": (2, 4, 4), "speed": 3}, channel_dim=0)
        self.concat = torchnorm.ConcatObs({"pixels": (2, 4, 4), "speed": 3})
        self.moments = torchnorm.RunningMeanStd(3)
        self.reward = torchnorm.RewardNorm(0.9)
        self.value = torchnorm.ValueNorm()
        self.popart = torchnorm.PopArt(nn.Linear(3, 1))
        self.percentiles = torchnorm.PercentileScale()

    def forward(self, x):
        """Learns from `x`, shaped (4, 3), and gives all that depends on the statistics."""
        pixels = torch.arange(128.0).view(4, 2, 4, 4) * x.mean()
        self.moments.update(x)
        outputs = [
            self.flat.observe(x),
            self.concat(self.nested.observe({"speed": x, "pixels": pixels})),
            self.moments.running_var,
            self.reward.observe(x[:, 0], x[:, 1] > 5),
            self.value.observe(x),
            self.popart.observe(x),
            self.popart.inverse(self.popart.layer(x)),
            self.percentiles.observe(x),
        ]
        return torch.cat([output.flatten().float() for output in outputs]).detach()
