"""Stable-Baselines3's models and `VecNormalize`."""
