"""The code that runs inside the user's trainer. It loads no library that the trainer lacks.

`probe` is what the user calls, and `recorder` has what all of its forms share. `inputs` checks the
user's arrays, and `tape` turns them into rows on the device. A `Session` is the Python side of a
tape, and `answers` serves viewers from it. The files named `jax_*` are for JAX's arrays.
"""
