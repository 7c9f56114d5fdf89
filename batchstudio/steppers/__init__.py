"""Steps a batch of envs on the device, and paces it against the wall clock."""

import contextlib
import io
import os

from batchstudio.cores import usable_cores

# On a CPU, a batched Cholesky waits in XLA's pool for helpers from that same pool. A step runs up
# to three at once, which hangs a pool of that size for good. It is sized when JAX first computes.
_MIN_THREADS = 4
if usable_cores() < _MIN_THREADS:
    os.environ.setdefault("PJRT_NPROC", str(_MIN_THREADS))

# Without Warp installed, importing MJX prints two "Failed to import" lines on stdout. They
# describe no fault, and would spoil JSON output.
with contextlib.redirect_stdout(io.StringIO()):
    import mujoco.mjx  # noqa: F401
