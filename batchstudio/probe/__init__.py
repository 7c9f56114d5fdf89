"""The code that runs inside the user's trainer. It loads no library that the trainer lacks.

Every row goes through the `Recorder`. `inputs` checks the trainer's arrays, and `tape` turns them
into rows on the device. A `Session` shares the ring with viewers, and `answers` serves them from
it. `clips` saves incidents, and the clips that `run_log` chooses. The files named `jax_*` and
`torch_*` are for those libraries' arrays.
"""
