"""Makes an `MjModel` from the arrays that `model_arrays.pack` stored, in any version of MuJoCo."""

from batchstudio.history.model.rebuilding.rebuilder import Rebuilt, rebuild

__all__ = ["Rebuilt", "rebuild"]
