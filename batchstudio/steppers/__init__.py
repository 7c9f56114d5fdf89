"""Steps a batch of envs on the device, and paces it against the wall clock."""

import contextlib
import io

# Without Warp installed, importing MJX prints two "Failed to import" lines on stdout. They
# describe no fault, and would spoil JSON output.
with contextlib.redirect_stdout(io.StringIO()):
    import mujoco.mjx  # noqa: F401
