"""Tasks and policies: the built-in ones, and how to find the user's."""

import batchstudio.steppers  # noqa: F401  (imports MJX quietly before the tasks do)
