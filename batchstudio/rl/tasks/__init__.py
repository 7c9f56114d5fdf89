"""The built-in tasks, and how the user's task is found and built."""

import batchstudio.steppers  # noqa: F401  (imports MJX quietly before the tasks do)
