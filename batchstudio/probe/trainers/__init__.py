"""Puts a probe into the training libraries that batchstudio knows: mjlab, RSL-RL and Brax."""
