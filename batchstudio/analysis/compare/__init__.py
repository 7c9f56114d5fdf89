"""Compares two histories of the same envs: two checkpoints, two engines or two models."""
