"""The code that runs inside the user's trainer. It loads no library that the trainer lacks.

Every row goes through the `Recorder`. The other files help it with these jobs:

- Making rows: `inputs` checks the trainer's arrays, `planner` and `step_clock` size the ring,
  `row_maker` completes each row, and `tape` writes it on the device. `env_models` follows the
  randomised models.
- Serving viewers: a `Session` shares the ring with them, and `answers` replies to their questions.
  `loop_session` is the session of a Python loop.
- Choosing what to keep: `events` finds what has gone wrong, and `incidents` decides which of that
  is saved. `run_log` makes a run's curves, and `worst_stretches` chooses its clips.
- Describing it: `tags` knows the trainer's progress and settings. It gets them from `configs` and
  `invocation`, without the secrets that `redaction` hides.
- Saving it: `clips` copies rows out of the ring, and only a `disk_queue` touches a disk.
  `run_writer` writes a run, in the place that `run_start` finds and within `run_space`'s limit.
- Guarding training: `faults` contains exceptions, and `sigterm` saves what is pending at the end.

`settings` has the options and the rank. The files named `jax_*` and `torch_*` are for those
libraries' arrays.
"""
