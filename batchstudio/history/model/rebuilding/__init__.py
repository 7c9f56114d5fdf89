"""Makes an `MjModel` from the arrays that `model_arrays.pack` stored, in any version of MuJoCo."""
