"""A run: the folder of curves and clips that a probe keeps from start to end of training."""
