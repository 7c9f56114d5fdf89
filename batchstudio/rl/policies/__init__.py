"""The built-in policies, checkpoints, and how the user's policy is found."""

import batchstudio.steppers  # noqa: F401  (imports MJX quietly before the policies do)
