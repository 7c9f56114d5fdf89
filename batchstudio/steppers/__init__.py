"""Steps a batch of envs on the device, and paces it against the wall clock."""

import contextlib
import io
import os

from batchstudio.cores import usable_cores

# On a CPU, a batched Cholesky runs in XLA's thread pool and waits for other threads of that pool.
# A step runs up to three at once, which deadlocks a pool of three threads or fewer. The size must
# be set here, because the pool is created when JAX first computes.
_MIN_THREADS = 4
if usable_cores() < _MIN_THREADS:
    os.environ.setdefault("PJRT_NPROC", str(_MIN_THREADS))

# Without Warp installed, importing MJX prints two "Failed to import" lines on stdout. They
# describe no fault, and would spoil JSON output.
with contextlib.redirect_stdout(io.StringIO()):
    import mujoco.mjx  # noqa: F401
